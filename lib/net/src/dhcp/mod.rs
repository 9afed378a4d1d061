//! DHCP for IPv4, on Ethernet (RFC 2131) and on InfiniBand (RFC 4390).

mod client;
mod lease;

pub(crate) use client::Client;
pub use lease::{Lease, Leases, uptime};
