//! The rules for the fabric's keys.

use std::collections::{HashMap, HashSet};

use super::checker::Checker;
use crate::fabric::{Medium, VfId};
use crate::schema::{Config, Node};

pub(super) fn validate_fabric(checker: &mut Checker, config: &Config) {
    match config.fabric.pkey {
        Some(pkey @ 0x8001..0xffff) => {
            checker.report("fabric.pkey", format!("{pkey:#06x} has the membership bit; write {:#06x}", pkey & 0x7fff));
        }
        Some(0x7fff | 0xffff) => checker.report("fabric.pkey", "this is the default partition; remove the key"),
        Some(pkey) => checker.check_range("fabric.pkey", pkey, 1..=0x7ffe),
        None => {}
    }
    if let Some(vlan) = config.fabric.vlan {
        checker.check_range("fabric.vlan", vlan, 1..=4094);
    }
    checker.check_range("fabric.service_level", config.fabric.service_level, 0..=15);
    // A VM's GUID starts with its MAC, so distinct MACs imply distinct GUIDs.
    let mut vms_by_mac = HashMap::new();
    for (index, vm) in config.vms.iter().enumerate() {
        let mac = VfId::for_vm(&config.cluster.name, &vm.name, Medium::Ethernet);
        if let Some(other) = vms_by_mac.insert(mac, &vm.name).filter(|&other| *other != vm.name) {
            let message = format!("this name hashes to the same MAC as {other}; rename the VM");
            checker.report(&format!("vm.{index}.name"), message);
        }
    }
    for (index, node) in config.nodes.iter().enumerate() {
        validate_node_fabric(checker, &format!("node.{index}.fabric"), node);
    }
}

fn validate_node_fabric(checker: &mut Checker, path: &str, node: &Node) {
    let (ports_path, vfs_path) = (format!("{path}.ports"), format!("{path}.vfs"));
    let virtual_links: HashSet<_> =
        node.links.iter().filter(|link| link.bond.is_some() || link.vlan.is_some()).map(|link| &link.name).collect();
    for port in &node.fabric.ports {
        checker.check_unique(&ports_path, format!("among the fabric ports of {}, {port}", node.name));
        if virtual_links.contains(port) {
            checker.report(&ports_path, format!("{port} is a bond or VLAN; list its physical ports"));
        }
    }
    match node.fabric.vfs {
        Some(1..) if !node.role.hosts_vms() => {
            checker.report(&vfs_path, "only VMs use virtual functions; remove the key, or set the role to \"both\"");
        }
        Some(count) => checker.check_range(&vfs_path, count, 0..=256),
        None => {}
    }
}
