//! Identifies a process to a server, and finds an identified process on this machine.

use std::{fs, hash::BuildHasher, os::unix::fs::MetadataExt};

use outboard_calls::types::ClientProcess;
use procfs::process::{Process, all_processes};
use rustc_hash::FxBuildHasher;

/// Returns the inode number of the PID namespace of `/proc/{name}`, or 0 if it is not readable.
fn read_pid_namespace(name: &str) -> u32 {
    fs::metadata(format!("/proc/{name}/ns/pid")).map_or(0, |metadata| metadata.ino().try_into().unwrap_or(0))
}

pub fn identify_current_process() -> ClientProcess {
    let boot_id = procfs::sys::kernel::random::boot_id().unwrap_or_default();
    let [machine, _] = zerocopy::transmute!(FxBuildHasher.hash_one(boot_id));
    ClientProcess { machine, pid_namespace: read_pid_namespace("self"), pid: std::process::id() }
}

/// Returns the ID under which the current process sees `process`, or `None` if it cannot see it.
pub fn find_local_pid(process: ClientProcess) -> Option<u32> {
    let current = identify_current_process();
    if process.pid == 0 || process.machine != current.machine {
        return None;
    }
    if process.pid_namespace == current.pid_namespace {
        return Some(process.pid);
    }
    // The last of a process's IDs is the one in its own namespace.
    let get_inner_pid = |candidate: &Process| candidate.status().ok()?.nspid?.pop();
    let is_match = |candidate: &Process| {
        read_pid_namespace(&candidate.pid.to_string()) == process.pid_namespace
            && get_inner_pid(candidate) == Some(process.pid.cast_signed())
    };
    all_processes().ok()?.flatten().find(is_match).map(|found| found.pid.cast_unsigned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_visible_processes_are_found() {
        let current = identify_current_process();
        assert_eq!(find_local_pid(current), Some(std::process::id()));
        assert_eq!(find_local_pid(ClientProcess { machine: !current.machine, ..current }), None);
        assert_eq!(find_local_pid(ClientProcess { pid_namespace: 1, ..current }), None);
    }
}
