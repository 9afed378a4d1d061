//! The ports of the machine's RDMA devices.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::nvswitch::is_management_adapter;
use crate::pci::PciDevice;
use crate::sysfs::{get_device_directory, list_directory, read_link_name, read_text, read_value};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RdmaPort {
    pub device: String,
    pub number: u8,
    /// The Ethernet or IPoIB interface on the port.
    pub interface: Option<String>,
    pub is_infiniband: bool,
    pub is_software: bool,
    pub is_active: bool,
    pub gigabits_per_second: f64,
    /// The width of the link to the switch: 1, 2, 4, 8 or 12.
    pub lanes: u32,
    pub pci: Option<PciDevice>,
}

impl RdmaPort {
    pub fn get_directory(&self, root: &Path) -> PathBuf {
        get_device_directory(root, &self.device).join(format!("ports/{}", self.number))
    }
}

/// Lists every port except those that manage NVSwitches.
pub fn list_rdma_ports(root: &Path) -> Vec<RdmaPort> {
    let mut ports = Vec::new();
    for device in list_directory(get_device_directory(root, "")) {
        let directory = get_device_directory(root, &device);
        // A software device uses the adapter of its parent interface.
        let parent = read_text(directory.join("parent")).map(|name| root.join("sys/class/net").join(name));
        let address = read_link_name(parent.as_ref().unwrap_or(&directory).join("device"));
        let pci = address.and_then(|address| PciDevice::read(root, &address));
        if pci.as_ref().is_some_and(|pci| is_management_adapter(root, &pci.address)) {
            continue;
        }
        let numbers = list_directory(directory.join("ports")).into_iter().filter_map(|name| name.parse().ok());
        ports.extend(numbers.map(|number| RdmaPort { pci: pci.clone(), ..read_port(&directory, &device, number) }));
    }
    ports
}

fn read_port(device_directory: &Path, device: &str, number: u8) -> RdmaPort {
    let read_attribute = |name| read_text(device_directory.join(format!("ports/{number}/{name}"))).unwrap_or_default();
    // The format is "200 Gb/sec (4X HDR)".
    let rate = read_attribute("rate");
    let lanes = rate.split_once('(').and_then(|(_, rest)| rest.split('X').next()?.parse().ok());
    // Only a software device has this attribute.
    let parent = read_text(device_directory.join("parent"));
    let interfaces = device_directory.join("device/net");
    let is_on_port = |name: &String| read_value(interfaces.join(name).join("dev_port")) == number.checked_sub(1);
    RdmaPort {
        device: device.to_owned(),
        number,
        is_software: parent.is_some(),
        interface: parent.or_else(|| list_directory(interfaces.clone()).into_iter().find(is_on_port)),
        is_infiniband: read_attribute("link_layer") == "InfiniBand",
        is_active: read_attribute("state").ends_with("ACTIVE"),
        gigabits_per_second: rate.split(' ').next().and_then(|number| number.parse().ok()).unwrap_or(0.0),
        lanes: lanes.unwrap_or(0),
        pci: None,
    }
}

#[cfg(test)]
mod tests {
    use outboard_test_support::SysfsModel;

    use super::*;

    #[test]
    fn ports_exclude_nvswitch_adapter() {
        let model = SysfsModel::with_eight_gpus();
        model.set_pci_attribute(&SysfsModel::format_adapter_address(0), "vpd", "SMDL=SW_MNG");
        let ports = list_rdma_ports(model.root());
        let RdmaPort { device, interface, is_active, gigabits_per_second, lanes, .. } = &ports[0];
        assert_eq!((ports.len(), device.as_str(), interface.as_deref()), (7, "mlx5_1", Some("ib1")));
        assert_eq!((*is_active, *gigabits_per_second, *lanes), (true, 400.0, 4));
    }
}
