//! Booting over the network.
//!
//! The firmware sends a DHCP request, and [`dnsmasq`] serves it iPXE over TFTP. iPXE's own DHCP request is directed to
//! [`http`], which serves the role's [`files`] with the cluster file appended. The running node then enrolls there,
//! subject to [`approvals`].

pub mod approvals;
pub mod dnsmasq;
pub mod files;
pub mod http;
pub mod listener;
