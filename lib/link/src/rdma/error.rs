//! Why a connection cannot use RDMA.

use std::net::IpAddr;

use crate::error::LinkError;

#[derive(Debug, thiserror::Error)]
pub enum RdmaUnavailable {
    #[error(transparent)]
    Verbs(#[from] outboard_verbs::Error),
    #[error("no RDMA port is active; check the cable and, on InfiniBand, the subnet manager")]
    PortsDown,
    #[error("the connection's address {0} is not on a RoCE adapter; use the server's address on the fabric")]
    AddressNotOnFabric(IpAddr),
    #[error(
        "{client} shares no subnet and partition with the server's {server}; check the subnet manager's partitions"
    )]
    NoRoute { client: String, server: String },
    #[error("on the server, {0}")]
    Server(String),
    #[error("the server's adapter does not answer; check that the fabric passes RDMA, which on RoCE is UDP port 4791")]
    ProbeFailed,
    #[error(transparent)]
    Link(#[from] LinkError),
}
