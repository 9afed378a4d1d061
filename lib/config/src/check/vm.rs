//! The rules for virtual machines.

use std::collections::HashMap;
use std::net::IpAddr;

use outboard_types::limits::{MAX_DEVICES, MAX_PARTIAL_DEVICES, MAX_PRIORITY, MAX_WEIGHT, MIN_SHARE};
use outboard_types::{Name, Size};

use super::checker::Checker;
use super::network::is_host_address;
use crate::schema::{Config, Node};
use crate::vm::Vm;

const MAX_MEMORY: Size = Size { mib: 8 << 20 };
const MAX_DISK: Size = Size { mib: 256 << 20 };

/// The facts about the cluster's nodes that VM rules refer to.
struct NodeIndex<'a> {
    by_name: HashMap<&'a Name, &'a Node>,
    by_address: HashMap<IpAddr, &'a Name>,
    vm_host_names: Vec<&'a str>,
    has_gpu_server: bool,
}

impl<'a> NodeIndex<'a> {
    fn new(config: &'a Config) -> Self {
        let list_addresses = |node: &'a Node| {
            let link_addresses = node.links.iter().flat_map(|link| &link.addresses).map(|cidr| cidr.0.addr());
            link_addresses.chain(node.host().ip()).map(|address| (address, &node.name))
        };
        let vm_hosts = config.nodes.iter().filter(|node| node.role.hosts_vms());
        Self {
            by_name: config.nodes.iter().rev().map(|node| (&node.name, node)).collect(),
            by_address: config.nodes.iter().flat_map(list_addresses).collect(),
            vm_host_names: vm_hosts.map(|node| node.name.as_str()).collect(),
            has_gpu_server: config.gpu_servers().next().is_some(),
        }
    }
}

pub(super) fn validate_vms(checker: &mut Checker, config: &Config) {
    let nodes = NodeIndex::new(config);
    for (index, vm) in config.vms.iter().enumerate() {
        let path = format!("vm.{index}");
        validate_settings(checker, &path, vm);
        validate_gpus(checker, &format!("{path}.gpus"), vm, &nodes);
        validate_network(checker, &path, vm, &nodes);
        validate_host(checker, &path, vm, &nodes);
    }
}

fn validate_settings(checker: &mut Checker, path: &str, vm: &Vm) {
    let key_path = |key: &str| format!("{path}.{key}");
    checker.check_unique(&key_path("name"), format!("the VM name {}", vm.name));
    checker.check_range(&key_path("cpus"), vm.cpus, 1..=255);
    checker.check_range(&key_path("memory"), vm.memory, Size { mib: 64 }..=MAX_MEMORY);
    if vm.huge_pages && !vm.memory.mib.is_multiple_of(2) {
        checker.report(&key_path("memory"), "huge pages have 2 MiB each; write an even number of MiB");
    }
    checker.check_range(&key_path("disk"), vm.disk, Size { mib: 1 }..=MAX_DISK);
    if vm.image.url.is_some() && vm.checksum.is_none() {
        checker.report_missing(&key_path("image"), "an HTTP download can be modified in transit; add `checksum`");
    }
    for (index, text) in vm.ssh_keys.iter().map(|text| text.trim()).enumerate() {
        if text.contains("PRIVATE KEY") || text.contains(char::is_control) || !text.contains(' ') {
            let message = "not a public key; write the one line of a .pub file";
            checker.report(&format!("{path}.ssh_keys.{index}"), message);
        }
    }
}

fn validate_gpus(checker: &mut Checker, path: &str, vm: &Vm, nodes: &NodeIndex<'_>) {
    if !vm.gpus.is_empty() && !nodes.has_gpu_server {
        checker.report_missing(path, "no node serves GPUs; add one with the role \"gpu-server\" or \"both\"");
    }
    let partial_count = vm.gpus.iter().filter(|gpu| gpu.memory.is_some() || gpu.mig.is_some()).count();
    if vm.gpus.len() > MAX_DEVICES as usize || partial_count > MAX_PARTIAL_DEVICES {
        let message = format!(
            "too many devices; list up to {MAX_DEVICES}, of which {MAX_PARTIAL_DEVICES} shares or MIG instances"
        );
        checker.report(path, message);
    }
    for (index, gpu) in vm.gpus.iter().enumerate() {
        checker.check_range(&format!("{path}.{index}.weight"), gpu.weight, 1..=MAX_WEIGHT);
        checker.check_range(&format!("{path}.{index}.priority"), gpu.priority, 0..=MAX_PRIORITY);
        if gpu.swappable && vm.gpus.iter().any(|other| !other.swappable || other.memory.is_none()) {
            let message = "a VM's devices are swapped together; give each one `memory` and `swappable = true`";
            checker.report(&format!("{path}.{index}.swappable"), message);
        }
        let memory_path = format!("{path}.{index}.memory");
        match gpu.memory {
            Some(_) if gpu.mig.is_some() => checker.report(&memory_path, "`mig` determines the memory; keep only one"),
            Some(memory) => checker.check_range(&memory_path, memory, MIN_SHARE..=MAX_MEMORY),
            None => {}
        }
    }
}

fn validate_network(checker: &mut Checker, path: &str, vm: &Vm, nodes: &NodeIndex<'_>) {
    if let Some(address) = vm.address {
        let (path, ip) = (format!("{path}.address"), address.0.addr());
        checker.check_unique(&path, format!("the VM address {ip}"));
        if vm.link.is_none() {
            checker.report_missing(&path, "behind NAT a guest has no address of its own; add `link`");
        } else if let Some(node) = nodes.by_address.get(&ip) {
            checker.report_advisory(&path, format!("{ip} already belongs to node {node}; give the VM its own address"));
        } else if !is_host_address(address) {
            checker.report_advisory(&path, format!("{address} cannot be a guest's address; pick a host address"));
        } else if vm.gateway == Some(ip) {
            checker.report_advisory(&path, format!("{ip} is also the VM's gateway; give the VM its own address"));
        }
    }
    if vm.gateway.is_some_and(|gateway| !vm.address.is_some_and(|address| address.0.contains(&gateway))) {
        let message = "the guest cannot reach this gateway; give the VM an `address` in the same network";
        checker.report_missing(&format!("{path}.gateway"), message);
    }
    if let Some(port) = vm.ssh_port {
        let path = format!("{path}.ssh_port");
        checker.check_range(&path, port, 1..=u16::MAX);
        checker.check_unique(&path, format!("port {port} of {}", vm.host));
        if vm.link.is_some() {
            checker.report(&path, "a guest on a `link` is reached at its own address; remove the key");
        }
    }
}

fn validate_host(checker: &mut Checker, path: &str, vm: &Vm, nodes: &NodeIndex<'_>) {
    let host_path = format!("{path}.host");
    match nodes.by_name.get(&vm.host) {
        None if nodes.vm_host_names.is_empty() => {
            checker.report_missing(&host_path, "no node hosts VMs; add one with the role \"vm-host\"");
        }
        None => checker.report_unknown_node(&host_path, &vm.host, &nodes.vm_host_names),
        Some(host) if !host.role.hosts_vms() => {
            checker.report(&host_path, format!("{} hosts no VMs; set its role to \"vm-host\" or \"both\"", host.name));
        }
        Some(host) => {
            let host_ports = [Some(host.gpu_port), Some(host.control_port), host.metrics_port, host.node_metrics_port];
            if vm.ssh_port.is_some() && host_ports.contains(&vm.ssh_port) {
                let message = format!("{} uses this port itself; choose another", host.name);
                checker.report(&format!("{path}.ssh_port"), message);
            }
        }
    }
}
