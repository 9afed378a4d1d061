//! A network port, with its RDMA device, adapter and virtual functions.

use outboard_config::Name;
use outboard_config::fabric::{Medium, VfId};

const MLX4_DRIVER: &str = "mlx4_core";

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    pub index: u32,
    /// The 1-based port number on the adapter.
    pub number: u32,
    pub medium: Medium,
    /// The MAC address or port GUID.
    pub id: Option<VfId>,
    pub up: bool,
    pub carrier: bool,
    /// 0 if unknown.
    pub speed_mbps: u32,
    pub mtu: u32,
    /// The name of the bond that the port is a member of.
    pub bond: Option<String>,
    /// Whether the port, or a bond, VLAN or bridge above it, has a non-fabric address.
    pub managed: bool,
    pub rdma: Option<RdmaPort>,
    pub adapter: Option<Adapter>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RdmaPort {
    pub device: String,
    pub is_software: bool,
    /// The kernel's port state: `DOWN`, `INIT`, `ARMED` or `ACTIVE`.
    pub state: String,
    /// The first key in the port's partition table, which IPoIB uses.
    pub pkey: Option<u32>,
}

/// A PCI network device, excluding the VFs that this machine created.
#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    pub pci: String,
    pub driver: String,
    pub connectx: bool,
    pub numa_node: Option<u32>,
    pub iommu: bool,
    /// 0 without SR-IOV.
    pub max_vfs: usize,
    pub vfs: Vec<VirtualFunction>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VirtualFunction {
    pub number: u32,
    pub pci: String,
    pub driver: Option<String>,
    /// The VM that has claimed the VF.
    pub vm: Option<Name>,
    /// Whether a process has the VF open through VFIO, or the host or a container uses its interface.
    pub busy: bool,
}

impl Port {
    /// Returns whether the port can carry traffic. An InfiniBand port needs a subnet manager as well as a link.
    pub fn is_active(&self) -> bool {
        match (&self.rdma, self.medium) {
            (Some(rdma), Medium::Infiniband) => rdma.state == "ACTIVE",
            _ => self.carrier,
        }
    }

    pub fn has_link(&self) -> bool {
        let is_trained =
            |rdma: &RdmaPort| self.medium == Medium::Infiniband && ["INIT", "ARMED"].contains(&&*rdma.state);
        self.is_active() || self.rdma.as_ref().is_some_and(is_trained)
    }
}

impl VirtualFunction {
    pub fn is_in_use(&self) -> bool {
        self.busy || self.vm.is_some()
    }
}

impl Adapter {
    pub(crate) fn is_mlx4(&self) -> bool {
        self.driver == MLX4_DRIVER
    }
}
