//! A machine's hardware identifiers, and the entries of the cluster file that they match.

use std::fs;
use std::path::{Path, PathBuf};

use outboard_types::{Guid, Mac};

use crate::schema::{Config, Node};

/// A machine's identifiers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MachineIds {
    pub macs: Vec<Mac>,
    pub guids: Vec<Guid>,
    pub serial: Option<String>,
    pub hostname: Option<String>,
}

impl MachineIds {
    /// Reads the identifiers of the machine that this process runs on.
    pub fn read_local() -> Self {
        Self::read(Path::new("/"))
    }

    /// Reads `sys` and `proc` under `root`. Missing and unreadable files are skipped.
    pub fn read(root: &Path) -> Self {
        let read_text =
            |path: PathBuf| Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty());
        let list_entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut machine = Self {
            serial: read_text(root.join("sys/class/dmi/id/product_serial")),
            hostname: read_text(root.join("proc/sys/kernel/hostname")),
            ..Self::default()
        };
        for link in list_entries(root.join("sys/class/net")) {
            // A bond assigns one address to all its ports, and shows each port's permanent address here.
            let address = read_text(link.join("bonding_slave/perm_hwaddr")).or_else(|| read_text(link.join("address")));
            let Some(address) = address else { continue };
            machine.macs.extend(address.parse::<Mac>());
            // An IPoIB address has 20 bytes, of which the last 8 are the port GUID.
            machine.guids.extend(address.get(12 * 3..).and_then(|tail| tail.parse::<Guid>().ok()));
        }
        for adapter in list_entries(root.join("sys/class/infiniband")) {
            machine.guids.extend(read_text(adapter.join("node_guid")).and_then(|guid| guid.parse::<Guid>().ok()));
        }
        machine.macs.sort();
        machine.macs.dedup();
        machine.guids.sort();
        machine.guids.dedup();
        machine
    }

    /// Whether the MAC, GUID or serial number of `node` is this machine's.
    pub fn matches_node(&self, node: &Node) -> bool {
        let serials = node.serial.as_deref().zip(self.serial.as_deref());
        node.mac.is_some_and(|mac| self.macs.contains(&mac))
            || node.guid.is_some_and(|guid| self.guids.contains(&guid))
            || serials.is_some_and(|(expected, actual)| expected.trim().eq_ignore_ascii_case(actual))
    }
}

impl Config {
    /// Returns the entries that match `machine`'s hardware, or else the one with its host name. More than one indicates
    /// an error in the file.
    pub fn find_matching_nodes(&self, machine: &MachineIds) -> Vec<&Node> {
        let by_hardware: Vec<&Node> = self.nodes.iter().filter(|node| machine.matches_node(node)).collect();
        if !by_hardware.is_empty() {
            return by_hardware;
        }
        let short_name = machine.hostname.as_deref().and_then(|name| name.split('.').next());
        short_name.and_then(|name| self.find_node(&name.to_lowercase())).into_iter().collect()
    }
}
