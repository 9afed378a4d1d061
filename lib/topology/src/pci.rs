//! A PCI device's position in the machine, and the state of its link.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::sysfs::{pci_directory, read_text, read_value};

const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
const ACS_CAPABILITY_ID: u16 = 0x000d;
/// The bits of the ACS control register that send peer-to-peer requests and completions to the root complex.
const ACS_REDIRECT_BITS: u16 = 0x4 | 0x8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PciDevice {
    /// As in sysfs, such as `0000:3b:00.0`.
    pub address: String,
    pub numa_node: Option<u32>,
    /// The bridges above the device, starting at its root port.
    pub bridges: Vec<String>,
    /// Those of `bridges` whose ACS redirects peer-to-peer traffic. Only root can read this.
    pub redirecting_bridges: Vec<String>,
    pub link: Option<PcieLink>,
    pub max_link: Option<PcieLink>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PcieLink {
    pub lanes: u32,
    pub gigatransfers_per_second: f64,
}

impl PciDevice {
    /// Returns `None` if the machine has no device at `address`.
    pub fn read(root: &Path, address: &str) -> Option<Self> {
        let directory = pci_directory(root, address).canonicalize().ok()?;
        let bridge_directories: Vec<_> =
            directory.ancestors().skip(1).take_while(|path| path.join("vendor").exists()).collect();
        let list_names = |predicate: fn(&Path) -> bool| {
            let matching = bridge_directories.iter().rev().filter(|path| predicate(path));
            matching.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect()
        };
        let read_link = |prefix| {
            // The format is "16.0 GT/s PCIe". A virtual function reports 0 lanes.
            let speed = read_text(directory.join(format!("{prefix}_link_speed")))?;
            let lanes = read_value(directory.join(format!("{prefix}_link_width"))).filter(|&lanes| lanes > 0)?;
            Some(PcieLink { lanes, gigatransfers_per_second: speed.split(' ').next()?.parse().ok()? })
        };
        Some(Self {
            address: address.to_owned(),
            numa_node: read_value(directory.join("numa_node")),
            bridges: list_names(|_| true),
            redirecting_bridges: list_names(|path| {
                has_acs_redirect(&fs::read(path.join("config")).unwrap_or_default())
            }),
            link: read_link("current"),
            max_link: read_link("max"),
        })
    }

    /// Returns the number of bridges that are above both devices. It is 0 unless they are below one root port.
    pub fn count_shared_bridges(&self, other: &Self) -> usize {
        self.bridges.iter().zip(&other.bridges).take_while(|(first, second)| first == second).count()
    }

    /// Returns a sort key that grows with the cost of reaching `other`: first across sockets, then bridge by bridge.
    pub fn get_distance(&self, other: &Self) -> (bool, bool, usize) {
        let shared_count = self.count_shared_bridges(other);
        let hop_count = self.bridges.len() + other.bridges.len() - 2 * shared_count;
        (self.numa_node != other.numa_node, shared_count == 0, hop_count)
    }
}

/// Follows the list of extended capabilities in the configuration space `config`.
fn has_acs_redirect(config: &[u8]) -> bool {
    let read_word = |offset: usize| Some(u16::from_le_bytes(*config.get(offset..)?.first_chunk()?));
    let get_next = |&offset: &usize| Some(usize::from(read_word(offset + 2)? >> 4)).filter(|&next| next >= 0x100);
    // The limit ends a list that has a cycle.
    let mut offsets = std::iter::successors(Some(FIRST_EXTENDED_CAPABILITY), get_next).take(config.len() / 4);
    let acs_offset = offsets.find(|&offset| read_word(offset) == Some(ACS_CAPABILITY_ID));
    acs_offset.and_then(|offset| read_word(offset + 6)).is_some_and(|control| control & ACS_REDIRECT_BITS != 0)
}

/// Returns the CPUs on the NUMA node of the device at `address`.
pub fn list_local_cpus(root: &Path, address: &str) -> Vec<usize> {
    let parse_range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let list = read_text(pci_directory(root, address).join("local_cpulist")).unwrap_or_default();
    list.split(',').filter_map(parse_range).flatten().collect()
}

#[cfg(test)]
mod tests {
    use outboard_test_support::SysfsModel;

    use super::*;

    #[test]
    fn adapter_on_gpu_switch_is_nearest() {
        let model = SysfsModel::with_eight_gpus();
        let read = |address: String| PciDevice::read(model.root(), &address).unwrap();
        for index in 0..8 {
            let gpu = read(SysfsModel::format_gpu_address(index));
            let get_distance = |&adapter: &u8| gpu.get_distance(&read(SysfsModel::format_adapter_address(adapter)));
            let mut adapters: Vec<_> = (0..8).collect();
            adapters.sort_by_key(get_distance);
            assert_eq!(adapters[..2], [index & !1, index | 1]);
            assert!(adapters[..4].iter().all(|adapter| adapter / 4 == index / 4));
        }
    }

    #[test]
    fn redirecting_bridge_is_listed() {
        let (model, address) = (SysfsModel::with_eight_gpus(), SysfsModel::format_gpu_address(0));
        let gpu = PciDevice::read(model.root(), &address).unwrap();
        assert_eq!((gpu.bridges.len(), gpu.redirecting_bridges.len()), (3, 0));
        model.enable_acs_redirect(&gpu.bridges[2]);
        assert_eq!(PciDevice::read(model.root(), &address).unwrap().redirecting_bridges, gpu.bridges[2..]);
    }

    #[test]
    fn cyclic_capability_list_ends() {
        assert!(!has_acs_redirect(&[1, 0, 1, 0x10].repeat(1024)));
    }

    #[test]
    fn cpu_list_has_ranges() {
        let (model, address) = (SysfsModel::with_eight_gpus(), SysfsModel::format_gpu_address(0));
        model.set_pci_attribute(&address, "local_cpulist", "0-2,8,10-11");
        assert_eq!(list_local_cpus(model.root(), &address), [0, 1, 2, 8, 10, 11]);
    }
}
