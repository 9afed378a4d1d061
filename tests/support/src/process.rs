//! Process lookup through `/proc`.

use std::{collections::BTreeSet, process::Child};

use nix::unistd::Pid;
use procfs::process::{Process, all_processes};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessInfo {
    /// The command name, truncated by the kernel to 15 bytes.
    pub name: String,
    pub parent: Pid,
}

pub fn get_child_pid(child: &Child) -> Pid {
    Pid::from_raw(child.id().cast_signed())
}

/// Returns `None` once the last thread of process `pid` has exited, even if the process has not been reaped. By then
/// its memory has been released and its descriptors are closed.
pub fn find_live_process(pid: Pid) -> Option<ProcessInfo> {
    let stat = Process::new(pid.as_raw()).ok()?.stat().ok()?;
    (stat.state != 'Z' || stat.num_threads > 1)
        .then(|| ProcessInfo { name: stat.comm, parent: Pid::from_raw(stat.ppid) })
}

/// Returns the live processes in this PID namespace whose command name is `name`.
pub fn find_processes_by_name(name: &str) -> BTreeSet<Pid> {
    let pids = all_processes().unwrap().flatten().map(|process| Pid::from_raw(process.pid));
    pids.filter(|&pid| find_live_process(pid).is_some_and(|process| process.name == name)).collect()
}

/// Returns 0 if process `pid` has exited or cannot be inspected.
pub fn count_open_descriptors(pid: Pid) -> usize {
    Process::new(pid.as_raw()).and_then(|process| process.fd_count()).unwrap_or(0)
}

/// Returns 0 if process `pid` has exited.
pub fn count_threads(pid: Pid) -> usize {
    Process::new(pid.as_raw()).and_then(|process| process.tasks()).map_or(0, Iterator::count)
}
