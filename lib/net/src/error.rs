//! The errors that stop a reconciliation.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open a netlink socket")]
    Open(#[source] std::io::Error),
    #[error("cannot list the network interfaces")]
    Observe(#[source] rtnetlink::Error),
}
