//! The paths and names that this crate uses in sysfs and `/run`.

use std::path::{Path, PathBuf};

pub use outboard_topology::sysfs::*;

pub const VFIO_DRIVER: &str = "vfio-pci";

/// Returns the directory of VF claims. Each file is named after a VF's PCI address and holds the name of the VM that
/// claimed it. Like the VFs themselves, claims last for one boot.
pub fn claims_directory(root: &Path) -> PathBuf {
    root.join("run/outboard-fabric")
}
