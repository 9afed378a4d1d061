//! Identifies a process by PID and start time, so that a reused PID is not mistaken for it.

use std::{fmt, io};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

/// Processes are ordered by start time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Process {
    /// Clock ticks since boot.
    #[serde(rename = "started")]
    start_ticks: u64,
    pub pid: u32,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.pid, self.start_ticks)
    }
}

impl Process {
    /// Fails once every thread of the process has exited and released its resources, even before it is reaped.
    pub fn from_pid(pid: u32) -> io::Result<Self> {
        let stat = procfs::process::Process::new(pid.cast_signed()).and_then(|process| process.stat());
        let stat = stat.map_err(io::Error::other)?;
        if stat.state == 'Z' && stat.num_threads == 1 {
            return Err(io::Error::new(io::ErrorKind::NotFound, format!("process {pid} has exited")));
        }
        Ok(Self { start_ticks: stat.starttime, pid })
    }

    /// Returns a Unix timestamp in seconds, which may be up to 2 s too early.
    pub fn get_start_time(self) -> u64 {
        procfs::boot_time_secs().unwrap_or(0) + self.start_ticks / procfs::ticks_per_second()
    }

    pub fn is_alive(self) -> bool {
        Self::from_pid(self.pid).is_ok_and(|current| current == self)
    }

    /// Whether the process was started as `gpu-serverd worker`.
    pub fn is_worker(self) -> bool {
        let arguments = procfs::process::Process::new(self.pid.cast_signed()).and_then(|process| process.cmdline());
        arguments.is_ok_and(|arguments| arguments.starts_with(&["gpu-serverd".into(), "worker".into()]))
    }

    pub fn kill(self) {
        if self.is_alive() {
            let _ = kill(Pid::from_raw(self.pid.cast_signed()), Signal::SIGKILL);
        }
    }

    /// Returns the bytes of anonymous, shared and swapped memory that the process holds, or 0 if it has exited.
    pub fn read_host_memory(self) -> u64 {
        // A worker can give itself a name that is not UTF-8, which must not hide its usage.
        let bytes = std::fs::read(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let status: Result<procfs::process::Status, _> =
            procfs::FromRead::from_read(String::from_utf8_lossy(&bytes).as_bytes());
        status.map_or(0, |status| [status.rssanon, status.rssshmem, status.vmswap].iter().flatten().sum::<u64>() << 10)
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use nix::sys::wait::{Id, WaitPidFlag, waitid};

    use super::*;

    #[test]
    fn zombie_is_not_alive() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let process = Process::from_pid(child.id()).unwrap();
        assert!(process.is_alive());
        process.kill();
        waitid(Id::Pid(Pid::from_raw(child.id().cast_signed())), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        assert!(!process.is_alive());
        child.wait().unwrap();
    }

    #[test]
    fn host_memory_counts_heap() {
        let buffer = std::hint::black_box(vec![1u8; 16 << 20]);
        assert!(Process::from_pid(std::process::id()).unwrap().read_host_memory() >= buffer.len() as u64);
    }
}
