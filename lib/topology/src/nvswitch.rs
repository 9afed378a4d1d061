//! Detects the NVSwitches of an HGX board. Up to H200 they are PCI devices. From B200 they are managed through the
//! InfiniBand ports of a ConnectX adapter on the board.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::sysfs::{get_device_directory, list_directory, pci_directory, read_hex, read_text};

/// The bit of a port's capability mask that forbids a subnet manager on it.
const SUBNET_MANAGER_DISABLED: u32 = 0x400;

#[derive(Debug, PartialEq, Eq)]
pub enum NvSwitches {
    PciDevices,
    /// The GUID of the management port, with the prefix `0x`.
    BehindPort(String),
}

/// Returns `None` on a machine without NVSwitches. The NVIDIA and InfiniBand drivers must be loaded.
pub fn detect_nvswitches(root: &Path) -> Option<NvSwitches> {
    let devices = list_directory(get_device_directory(root, "")).into_iter();
    let management_devices = devices
        .map(|device| get_device_directory(root, &device))
        .filter(|directory| has_management_marker(directory.join("device/vpd")));
    let mut ports = management_devices.flat_map(|directory| {
        list_directory(directory.join("ports")).into_iter().map(move |number| directory.join("ports").join(number))
    });
    let port_guid = ports.find_map(|port| {
        let is_allowed = read_hex(port.join("cap_mask"))? & SUBNET_MANAGER_DISABLED == 0;
        let gid: std::net::Ipv6Addr = read_text(port.join("gids/0"))?.parse().ok()?;
        Some(gid.to_bits() & u128::from(u64::MAX)).filter(|&guid| is_allowed && guid != 0)
    });
    let has_pci_devices = !list_directory(root.join("proc/driver/nvidia-nvswitch/devices")).is_empty();
    port_guid
        .map(|guid| NvSwitches::BehindPort(format!("{guid:#018x}")))
        .or(has_pci_devices.then_some(NvSwitches::PciDevices))
}

/// Returns whether any PCI function of the adapter at `pci_address` manages an NVSwitch.
pub fn is_management_adapter(root: &Path, pci_address: &str) -> bool {
    let slot = pci_address.trim_end_matches(|character: char| character.is_ascii_digit());
    (0..8).any(|function| has_management_marker(pci_directory(root, &format!("{slot}{function}")).join("vpd")))
}

/// Vital product data is slow to read and constant, so the result is cached.
fn has_management_marker(vpd_path: PathBuf) -> bool {
    const MARKER: &[u8] = b"SMDL=SW_MNG";
    static CACHE: Mutex<BTreeMap<PathBuf, bool>> = Mutex::new(BTreeMap::new());
    let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    *cache.entry(vpd_path).or_insert_with_key(|path| {
        fs::read(path).unwrap_or_default().windows(MARKER.len()).any(|window| window == MARKER)
    })
}

#[cfg(test)]
mod tests {
    use outboard_test_support::SysfsModel;

    use super::*;

    #[test]
    fn only_driver_entry_shows_pci_switch() {
        let model = SysfsModel::with_eight_gpus();
        fs::create_dir_all(model.root().join("proc/driver/nvidia-nvswitch/devices")).unwrap();
        assert_eq!(detect_nvswitches(model.root()), None);
        model.write_file("proc/driver/nvidia-nvswitch/devices/0000:07:00.0/information", "");
        assert_eq!(detect_nvswitches(model.root()), Some(NvSwitches::PciDevices));
    }

    #[test]
    fn management_port_allows_subnet_manager() {
        let model = SysfsModel::with_eight_gpus();
        for index in [2, 3] {
            model.set_pci_attribute(&SysfsModel::format_adapter_address(index), "vpd", "VA SMDL=SW_MNG");
        }
        model.set_port_attribute("mlx5_2", "cap_mask", "0xa751ec48");
        assert_eq!(detect_nvswitches(model.root()), Some(NvSwitches::BehindPort("0x0002c90300000033".into())));
    }
}
