//! Errors of fabric ports and virtual functions. Each message includes a remedy.

use std::io;

use outboard_config::Name;

use crate::port::Port;

#[derive(Debug, thiserror::Error)]
pub enum FabricError {
    #[error("fabric.ports names {0}, which is not a port of this machine; correct the cluster file")]
    NoSuchPort(String),
    #[error("{0} has no link; check its cable, and its port on the switch")]
    NoLink(String),
    #[error(
        "{0} has a link, but no subnet manager has activated it; start one on a switch or a node. For the virtual \
         functions of ConnectX-4 and later it must be NVIDIA's, with `virt_enabled 2`: OpenSM cannot activate them"
    )]
    NoSubnetManager(String),
    #[error(
        "the first partition key of {port} is {actual:#06x}, expected {expected:#06x}; give the subnet manager the entries from \
         `outboard fabric --partitions`"
    )]
    WrongPartition { port: String, actual: u32, expected: u16 },
    #[error(
        "{0} has no IOMMU, so its virtual functions cannot be assigned to VMs; enable VT-d or AMD-Vi in the machine's \
         firmware, and boot with intel_iommu=on"
    )]
    NoIommu(String),
    #[error(
        "the firmware of {port} allows {allowed} virtual functions; set fabric.configure_firmware, or run \
         `mstconfig -d {pci} set SRIOV_EN=1 NUM_OF_VFS={desired}`, then power-cycle the machine"
    )]
    Firmware { port: String, pci: String, allowed: usize, desired: usize },
    #[error(
        "the firmware of {0} is now set for SR-IOV; power-cycle the machine. If this message returns, enable \
         SR-IOV in the machine's own firmware"
    )]
    PowerCycle(String),
    #[error("{port} allows {allowed} virtual functions, not {desired}; lower fabric.vfs")]
    TooMany { port: String, allowed: usize, desired: usize },
    #[error(
        "{port} keeps its {present} virtual functions, because creating {desired} would destroy {pci}, which {user} uses; \
         stop that user, or reboot"
    )]
    InUse { port: String, present: usize, desired: usize, pci: String, user: String },
    #[error(
        "{port} needs its driver reloaded for {desired} virtual functions, which would disconnect {managed}, where this \
         machine has an address; boot with mlx4_core.num_vfs={desired}, in image.kernel_args"
    )]
    WouldDisconnect { port: String, desired: usize, managed: String },
    #[error(
        "mlx4_core was loaded with {desired} virtual functions, but {port} has {present}; enable SR-IOV in the machine's \
         firmware, and see the kernel's log"
    )]
    NotCreated { port: String, present: usize, desired: usize },
    #[error(
        "virtual function {pci} shares its IOMMU group with {other}, which is in use; enable ACS in the machine's \
         firmware, or move the adapter to a slot on the processor"
    )]
    SharedGroup { pci: String, other: String },
    #[error("no virtual function is free for {0}; raise fabric.vfs, or stop another VM")]
    Exhausted(Name),
    #[error("virtual function {pci} of {vm} is still open; stop the VM first")]
    StillOpen { pci: String, vm: Name },
    #[error("cannot {action}")]
    System { action: String, source: io::Error },
}

impl FabricError {
    pub(crate) fn from_io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |source| Self::System { action: action.into(), source }
    }

    /// Returns the reason why `port` carries no traffic, or `None` if it is active.
    pub fn for_inactive_port(port: &Port) -> Option<Self> {
        let variant = if port.has_link() { Self::NoSubnetManager } else { Self::NoLink };
        (!port.is_active()).then(|| variant(port.name.clone()))
    }

    /// Formats the error together with its I/O source, if any.
    pub fn to_string_with_source(&self) -> String {
        match self {
            Self::System { source, .. } => format!("{self}: {source}"),
            _ => self.to_string(),
        }
    }
}
