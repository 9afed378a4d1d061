//! Diagnoses a host's VMs and their disks.

use outboard_config::{Config, Name};
use outboard_dbus::vm::{DISK_FULL_DETAIL, VmStatus, state};
use outboard_dbus::vm_storage::{DiskInfo, FileSystemInfo};

use super::findings::Findings;
use crate::vm::unlisted::UnlistedHost;

/// A file system with less space than this is reported before its guests are paused.
const LOW_SPACE_BYTES: u64 = 64 << 20;

/// What a host reports about its VMs. A host that runs release 0.1.0 reports no disks or file systems.
pub struct VmReport {
    pub statuses: Vec<VmStatus>,
    pub disks: Vec<DiskInfo>,
    pub file_systems: Vec<FileSystemInfo>,
}

pub fn diagnose_vms(config: &Config, host: &Name, report: &VmReport) -> Vec<String> {
    let mut problems = Vec::new();
    for VmStatus { name, state, detail, .. } in &report.statuses {
        if state == state::WAITING {
            problems.push(format!("the VM {name} is waiting: {detail}"));
        } else if detail == DISK_FULL_DETAIL {
            problems.push(format!("the VM {name} is {detail}; `outboard vm disks` shows what can be deleted"));
        } else if state == state::RUNNING && config.find_vm(name).is_none_or(|vm| vm.host != *host) {
            problems.push(format!(
                "the VM {name} is running here, but the cluster file does not place it here; run `outboard config apply`"
            ));
        }
    }
    for vm in config.vms.iter().filter(|vm| vm.host == *host) {
        if !report.statuses.iter().any(|status| status.name == vm.name.as_str()) {
            problems.push(format!("the node's config lacks the VM {}; run `outboard config apply`", vm.name));
        }
    }
    let is_waiting =
        |vm: &str| report.statuses.iter().any(|status| status.name == vm && status.state == state::WAITING);
    for disk in report.disks.iter().filter(|disk| !disk.problem.is_empty() && !is_waiting(&disk.vm)) {
        problems.push(format!("the VM {}: {}", disk.vm, disk.problem));
    }
    for FileSystemInfo { name, available_bytes, .. } in &report.file_systems {
        if *available_bytes < LOW_SPACE_BYTES && report.disks.iter().any(|disk| disk.file_system == *name) {
            problems.push(format!(
                "the {name} has only {} MiB left for VMs; use `outboard vm delete` or `outboard image delete`",
                available_bytes >> 20
            ));
        }
    }
    problems
}

/// Returns `None` if `host` is known to run no VM.
pub fn diagnose_unlisted_host(host: UnlistedHost) -> Option<Findings> {
    let activity = match &host.active_vms {
        None => "may still run VMs".to_owned(),
        Some(vms) if vms.is_empty() => return None,
        Some(vms) => format!("still runs {}", vms.iter().map(|vm| vm.name.as_str()).collect::<Vec<_>>().join(", ")),
    };
    let problem = format!(
        "the node is not in the cluster file, but is online and {activity}; run `outboard config apply`, or power it off"
    );
    Some(Findings::from_problems(host.name, vec![problem]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn diagnose(statuses: &[(&str, &str, &str)]) -> Vec<String> {
        let text = "cluster.name = 'lab'\nnode = [{ name = 'h', role = 'vm-host' }]\n\
                    vm = [{ name = 'a', host = 'h', image = 'i' }]";
        let to_status = |&(name, state, detail): &(&str, &str, &str)| VmStatus {
            name: name.into(),
            state: state.into(),
            detail: detail.into(),
            ..VmStatus::default()
        };
        let report = VmReport {
            statuses: statuses.iter().map(to_status).collect(),
            disks: Vec::new(),
            file_systems: Vec::new(),
        };
        diagnose_vms(&Config::parse(text).unwrap(), &"h".parse().unwrap(), &report)
    }

    #[test]
    fn waiting_vm_is_a_problem() {
        assert_eq!(diagnose(&[("a", state::WAITING, "no image")]), ["the VM a is waiting: no image"]);
        assert_eq!(diagnose(&[("a", state::STOPPED, "")]), [""; 0]);
    }

    #[test]
    fn vm_on_the_wrong_host_is_a_problem() {
        let problems = diagnose(&[("b", state::RUNNING, "")]);
        let [stray, missing] = &problems[..] else { panic!("{problems:?}") };
        assert!(stray.contains("b is running here") && missing.contains("lacks the VM a"), "{problems:?}");
    }
}
