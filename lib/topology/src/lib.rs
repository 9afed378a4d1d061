//! Reads from sysfs how a machine's GPUs and RDMA adapters are attached: PCIe paths, NUMA nodes and port states.
//!
//! Each reader takes the directory that contains `sys`, so that tests can pass a model.

pub mod neighbor;
pub mod nvswitch;
mod pci;
mod rdma;
pub mod sysfs;

pub use pci::{PciDevice, PcieLink, list_local_cpus};
pub use rdma::{RdmaPort, list_rdma_ports};
use serde::{Deserialize, Serialize};

/// A machine's GPUs and RDMA ports. A server sends it to `outboard verify`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    pub gpus: Vec<Gpu>,
    pub ports: Vec<RdmaPort>,
}

/// A GPU or a MIG instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    pub uuid: String,
    pub name: String,
    pub pci: Option<PciDevice>,
}
