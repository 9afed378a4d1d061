//! The rules for a node's identifiers, ports and data disk.

use outboard_types::Host;

use super::checker::Checker;
use crate::schema::Node;

pub(super) fn validate_node(checker: &mut Checker, path: &str, node: &Node) {
    checker.check_unique(&format!("{path}.name"), format!("the node name {}", node.name));
    validate_hardware_ids(checker, path, node);
    validate_ports(checker, path, node);
    validate_address(checker, path, node);
    if node.gpu_swap.is_some() && !node.role.serves_gpus() {
        checker.report(&format!("{path}.gpu_swap"), "only a GPU server swaps GPU memory; remove the key");
    }
    let disk_path = format!("{path}.data_disk");
    match &node.data_disk {
        Some(_) if !node.role.hosts_vms() => {
            checker.report(&disk_path, "only a VM host has a data disk; remove the key")
        }
        Some(disk) if disk.trim().is_empty() => checker.report(&disk_path, "empty; write the disk's serial number"),
        _ => {}
    }
    let install_path = format!("{path}.install_disk");
    match &node.install_disk {
        Some(disk) if disk.trim().is_empty() => checker.report(&install_path, "empty; write the disk's serial number"),
        Some(_) if node.install_disk == node.data_disk => {
            checker.report(&install_path, "this is also the `data_disk`; remove that key to store VMs on this disk");
        }
        Some(_) if node.mac.is_none() => checker.report_missing(&install_path, "a node needs a `mac` to netboot"),
        _ => {}
    }
}

fn validate_hardware_ids(checker: &mut Checker, path: &str, node: &Node) {
    if let Some(mac) = node.mac {
        checker.check_single_owner(&format!("{path}.mac"), format!("the MAC {mac}"), node);
    }
    if let Some(guid) = node.guid {
        checker.check_single_owner(&format!("{path}.guid"), format!("the GUID {guid}"), node);
    }
    let serial_path = format!("{path}.serial");
    match node.serial.as_deref().map(|serial| serial.trim().to_uppercase()).as_deref() {
        Some("") => checker.report(&serial_path, "empty; write the serial number or remove the key"),
        Some(serial) => checker.check_single_owner(&serial_path, format!("the serial number {serial:?}"), node),
        None => {}
    }
}

fn validate_ports(checker: &mut Checker, path: &str, node: &Node) {
    checker.check_range(&format!("{path}.control_port"), node.control_port, 1..=u16::MAX);
    if node.gpu_port == 0 && !node.host().is_loopback() {
        checker.report_missing(&format!("{path}.gpu_port"), "clients cannot connect to port 0; use 1 to 65535");
    }
    if node.gpu_port == node.control_port {
        checker.report(path, format!("gpu_port and control_port are both {}; make them differ", node.gpu_port));
    }
    if let Some(port) = node.node_metrics_port {
        let path = format!("{path}.node_metrics_port");
        checker.check_range(&path, port, 1..=u16::MAX);
        if [Some(node.gpu_port), Some(node.control_port), node.metrics_port].contains(&Some(port)) {
            checker
                .report(&path, format!("{port} is the node's gpu_port, control_port or metrics_port; choose another"));
        }
    }
    if let Some(port) = node.metrics_port {
        let path = format!("{path}.metrics_port");
        checker.check_range(&path, port, 1..=u16::MAX);
        if !node.role.serves_gpus() {
            checker.report(&path, "only a GPU server has GPU metrics; use node_metrics_port");
        } else if [node.gpu_port, node.control_port].contains(&port) {
            checker.report(&path, format!("{port} is the node's gpu_port or control_port; choose another"));
        }
    }
}

fn validate_address(checker: &mut Checker, path: &str, node: &Node) {
    if node.host().as_str().parse::<Host>().is_err() {
        let message = "a numeric name cannot be resolved; add `address`, or choose another name";
        checker.report(&format!("{path}.name"), message);
    }
    let Some(address) = &node.address else { return };
    let path = format!("{path}.address");
    if address.ip().is_some_and(|ip| ip.is_unspecified() || ip.is_multicast()) {
        checker.report(&path, format!("{address} is not a unicast address; write the node's own address"));
    }
    // Nodes behind one port-forwarding address differ in their ports.
    if node.role.serves_gpus() && node.gpu_port != 0 {
        checker.check_single_owner(&path, format!("the address {}", node.gpu_endpoint()), node);
    }
    if !address.is_loopback() {
        checker.check_single_owner(&path, format!("the address {}", node.control_endpoint()), node);
    }
}
