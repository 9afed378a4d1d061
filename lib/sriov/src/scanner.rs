//! Reads ports, adapters and virtual functions from sysfs.

use std::path::{Path, PathBuf};

use outboard_config::fabric::{Medium, VfId};
use outboard_topology::nvswitch::is_management_adapter;

use crate::port::{Adapter, Port, RdmaPort, VirtualFunction};
use crate::sysfs::{VFIO_DRIVER, claims_directory, list_directory, read_hex, read_link_name, read_text, read_value};

const MELLANOX_VENDOR_ID: u32 = 0x15b3;
const ARPHRD_ETHER: u32 = 1;
const ARPHRD_INFINIBAND: u32 = 32;
const IFF_UP: u32 = 1;

/// Lists the ports in the sysfs tree under `root`, for a machine that is not a node, such as a guest.
pub fn list_local_ports(root: &Path) -> Vec<Port> {
    PortScanner { root, addressed_interfaces: Vec::new() }.scan_ports(|_| false).0
}

/// Avoids attributes that take the adapter's lock, such as `sriov_numvfs`. The kernel holds that lock while it creates
/// VFs, which can take minutes.
pub(crate) struct PortScanner<'a> {
    pub root: &'a Path,
    /// The names of the interfaces that have a non-fabric address.
    pub addressed_interfaces: Vec<String>,
}

impl PortScanner<'_> {
    fn interface_directory(&self, name: &str) -> PathBuf {
        self.root.join("sys/class/net").join(name)
    }

    /// Returns the ports and, separately, the interface indices of NVSwitch management ports. An interface without a
    /// device is included only if `is_listed` accepts its name.
    pub fn scan_ports(&self, is_listed: impl Fn(&str) -> bool) -> (Vec<Port>, Vec<u32>) {
        let names = list_directory(self.interface_directory(""))
            .into_iter()
            .filter(|name| is_listed(name) || self.interface_directory(name).join("device").exists());
        let mut ports: Vec<_> = names.filter_map(|name| self.read_port(name)).collect();
        let connectx_address =
            |port: &Port| port.adapter.as_ref().filter(|adapter| adapter.connectx).map(|adapter| adapter.pci.clone());
        let manages_nvswitch =
            |port: &mut Port| connectx_address(port).is_some_and(|pci| is_management_adapter(self.root, &pci));
        let nvswitch_indices = ports.extract_if(.., manages_nvswitch).map(|port| port.index).collect();
        (ports, nvswitch_indices)
    }

    fn read_port(&self, name: String) -> Option<Port> {
        let directory = self.interface_directory(&name);
        let index = read_value(directory.join("ifindex"))?;
        let address = read_text(directory.join("address"))?;
        let (medium, id) = match read_value(directory.join("type"))? {
            ARPHRD_ETHER => (Medium::Ethernet, address.parse().ok().map(VfId::Mac)),
            // An interface with a parent link is a partition's child. The GUID is the last 8 of the 20 address bytes.
            ARPHRD_INFINIBAND if read_value(directory.join("iflink")) == Some(index) => {
                (Medium::Infiniband, address.get(12 * 3..)?.parse().ok().map(VfId::Guid))
            }
            _ => return None,
        };
        // In switchdev mode, each VF has a representor interface on the adapter.
        let is_representor = read_text(directory.join("phys_port_name")).is_some_and(|name| name.contains("pf"));
        if is_representor || directory.join("device/physfn").exists() {
            return None;
        }
        let number = read_value(directory.join("dev_port")).unwrap_or(0) + 1;
        let bond = read_link_name(directory.join("master")).filter(|_| directory.join("bonding_slave").exists());
        Some(Port {
            index,
            number,
            medium,
            id,
            up: read_hex(directory.join("flags"))? & IFF_UP != 0,
            carrier: read_value(directory.join("carrier")) == Some(1),
            speed_mbps: read_value(directory.join("speed")).unwrap_or(0),
            mtu: read_value(directory.join("mtu"))?,
            managed: self.is_managed(&name),
            rdma: self.read_rdma(&name, number, bond.as_deref()),
            adapter: self.read_adapter(&directory.join("device")),
            bond,
            name,
        })
    }

    fn is_managed(&self, name: &str) -> bool {
        self.addressed_interfaces.iter().any(|interface| interface == name)
            || list_directory(self.interface_directory(name))
                .iter()
                .filter_map(|entry| entry.strip_prefix("upper_"))
                .any(|upper| self.is_managed(upper))
    }

    fn read_rdma(&self, name: &str, number: u32, bond: Option<&str>) -> Option<RdmaPort> {
        let class = self.root.join("sys/class/infiniband");
        // Only a software device has this attribute.
        let read_parent = |device: &String| read_text(class.join(device).join("parent"));
        let hardware_device = list_directory(self.interface_directory(name).join("device/infiniband"))
            .into_iter()
            .find(|device| read_parent(device).is_none());
        let is_software = hardware_device.is_none();
        let is_stacked_on_port =
            |device: &String| read_parent(device).is_some_and(|parent| parent == bond.unwrap_or(name));
        let device = hardware_device.or_else(|| list_directory(class.clone()).into_iter().find(is_stacked_on_port))?;
        let port = class.join(&device).join("ports").join(if is_software { 1 } else { number }.to_string());
        // The format is "4: ACTIVE".
        let state = read_text(port.join("state")).and_then(|state| Some(state.split_once(' ')?.1.to_owned()));
        Some(RdmaPort { device, is_software, state: state.unwrap_or_default(), pkey: read_hex(port.join("pkeys/0")) })
    }

    fn read_adapter(&self, directory: &Path) -> Option<Adapter> {
        (read_link_name(directory.join("subsystem"))? == "pci").then_some(())?;
        Some(Adapter {
            pci: read_link_name(directory.to_owned())?,
            driver: read_link_name(directory.join("driver"))?,
            connectx: read_hex(directory.join("vendor")) == Some(MELLANOX_VENDOR_ID),
            numa_node: read_value(directory.join("numa_node")),
            iommu: directory.join("iommu_group").exists(),
            max_vfs: read_value(directory.join("sriov_totalvfs")).unwrap_or(0),
            vfs: (0..).map_while(|number| self.read_vf(number, directory.join(format!("virtfn{number}")))).collect(),
        })
    }

    fn read_vf(&self, number: u32, directory: PathBuf) -> Option<VirtualFunction> {
        let (pci, driver) = (read_link_name(directory.clone())?, read_link_name(directory.join("driver")));
        let busy = match driver.as_deref() {
            None => false,
            // VFIO enables a device for as long as it is open.
            Some(VFIO_DRIVER) => read_value(directory.join("enable")) != Some(0),
            Some(_) => {
                // A bound VF without a visible interface has been moved to another network namespace.
                let interfaces = list_directory(directory.join("net"));
                interfaces.is_empty() || interfaces.iter().any(|name| self.is_managed(name))
            }
        };
        // A claim is stale if the VF has been recreated, which unbinds it from VFIO.
        let vm = read_value(claims_directory(self.root).join(&pci)).filter(|_| driver.as_deref() == Some(VFIO_DRIVER));
        Some(VirtualFunction { number, vm, pci, driver, busy })
    }
}
