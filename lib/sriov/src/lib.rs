//! A machine's fabric ports and their SR-IOV virtual functions (VFs).
//!
//! [`PortInventory`] reads the ports from sysfs and selects those that carry the fabric. [`VfPool`] creates VFs on the
//! selected ports and assigns them to VMs.

mod config;
mod error;
mod inventory;
mod netlink;
mod plan;
mod pool;
mod port;
mod scanner;
mod sysfs;
mod system;
#[cfg(test)]
mod tests;
mod vf_handle;

pub use config::NodeFabricConfig;
pub use error::FabricError;
pub use inventory::PortInventory;
pub use pool::{Vf, VfPool};
pub use port::{Adapter, Port, RdmaPort, VirtualFunction};
pub use scanner::list_local_ports;
