//! The host resources of one run of QEMU: a cgroup and a runtime directory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::{Pid, setsid};
use outboard_common::fs::{MODE_PRIVATE, write_atomic};
use outboard_config::Name;
use outboard_config::vm::Vm;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::leases::GpuClaim;
use crate::util::{create_private_directory, ignore_not_found};

/// A sibling of the services' cgroups, whose names cannot contain a dot.
const CGROUP_ROOT: &str = "/sys/fs/cgroup/vm.guests";
const RUNTIME_ROOT: &str = "/run/outboard/vms";
/// A guest can make QEMU log without limit.
const MAX_LOG_BYTES: u64 = 1 << 20;
const LOG_TAIL_BYTES: usize = 600;
const SHUTDOWN_MARKER: &str = "shutdown-requested";
const RECORD_FILE: &str = "record";

/// The parameters with which a guest was started. The record lasts for one boot, so only the release that wrote it
/// reads it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunRecord {
    pub config_summary: String,
    pub generation: u32,
    pub memory: u64,
    pub vf_pci_address: String,
    pub fabric_address: String,
    pub warning: String,
    pub is_on_state_partition: bool,
    pub gpus: Option<GpuClaim>,
}

impl RunRecord {
    /// Serializes the keys of `vm` that take effect only at a start.
    pub fn summarize_config(vm: &Vm) -> String {
        let Vm { cpus, memory, huge_pages, disk, firmware, gpus, vf, link, ssh_port, ssh_keys, .. } = vm;
        format!("{:?}", (cpus, memory, huge_pages, disk, firmware, gpus, vf, link, ssh_port, ssh_keys))
    }
}

#[derive(Clone)]
pub struct Guest {
    pub name: Name,
}

impl Guest {
    /// Lists the guests that are running or need cleanup.
    pub fn list_all() -> Vec<Self> {
        let entries = fs::read_dir(RUNTIME_ROOT).into_iter().flatten().flatten();
        entries.filter_map(|entry| Some(Self { name: entry.file_name().to_str()?.parse().ok()? })).collect()
    }

    pub fn directory(&self) -> PathBuf {
        Path::new(RUNTIME_ROOT).join(self.name.as_str())
    }

    fn cgroup(&self) -> PathBuf {
        Path::new(CGROUP_ROOT).join(self.name.as_str())
    }

    /// Even with the longest VM name, the socket paths fit the limit of 107 bytes.
    pub fn monitor_socket(&self) -> PathBuf {
        self.directory().join("monitor")
    }

    pub fn console_socket(&self) -> PathBuf {
        self.directory().join("console")
    }

    fn log_path(&self) -> PathBuf {
        self.directory().join("log")
    }

    pub fn release_gpus(&self) -> Result<()> {
        self.read_record().and_then(|record| record.gpus).map_or(Ok(()), |claim| claim.release_leases())
    }

    pub fn is_alive(&self) -> bool {
        fs::read_to_string(self.cgroup().join("cgroup.events")).is_ok_and(|events| events.contains("populated 1"))
    }

    pub fn kill(&self) -> io::Result<()> {
        fs::write(self.cgroup().join("cgroup.kill"), "1")
    }

    /// Returns whether the guest powered itself off during this boot of the host.
    pub fn is_powered_off(&self) -> bool {
        self.directory().with_extension("off").exists()
    }

    pub fn set_powered_off(&self, is_off: bool) -> Result<()> {
        let path = self.directory().with_extension("off");
        let result = if is_off { fs::write(&path, "") } else { ignore_not_found(fs::remove_file(&path)) };
        result.with_context(|| format!("cannot change {}", path.display()))
    }

    /// Returns whether any agent has begun to shut this run down, in which case the power-off is not the guest's own.
    pub fn is_shutdown_requested(&self) -> bool {
        self.directory().join(SHUTDOWN_MARKER).exists()
    }

    pub fn mark_shutdown_requested(&self) -> io::Result<()> {
        fs::write(self.directory().join(SHUTDOWN_MARKER), "")
    }

    pub fn read_record(&self) -> Option<RunRecord> {
        serde_json::from_slice(&fs::read(self.directory().join(RECORD_FILE)).ok()?).ok()
    }

    /// Also creates the runtime directory.
    pub fn write_record(&self, record: &RunRecord) -> Result<()> {
        create_private_directory(&self.directory())?;
        Ok(write_atomic(self.directory().join(RECORD_FILE), serde_json::to_vec(record)?, MODE_PRIVATE)?)
    }

    /// Returns the end of QEMU's output, or `None` if QEMU printed nothing.
    pub fn read_log_tail(&self) -> Option<String> {
        let log = fs::read(self.log_path()).ok()?;
        let tail = String::from_utf8_lossy(&log[log.len().saturating_sub(LOG_TAIL_BYTES)..]).trim().to_owned();
        (!tail.is_empty()).then_some(tail)
    }

    pub fn trim_log(&self) {
        if self.log_path().metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
            let _ = File::create(self.log_path());
        }
    }

    /// Binds the monitor and console sockets. QEMU inherits them, so they accept connections as soon as QEMU is
    /// spawned.
    pub fn bind_sockets(&self) -> Result<[OwnedFd; 2]> {
        let bind = |path: PathBuf| UnixListener::bind(&path).with_context(|| format!("cannot bind {}", path.display()));
        Ok([bind(self.monitor_socket())?.into(), bind(self.console_socket())?.into()])
    }

    pub fn spawn(&self, mut command: Command, inherited: Vec<OwnedFd>, cpus: Option<CpuSet>) -> Result<()> {
        let cgroup = self.cgroup();
        let procs_file = fs::create_dir_all(&cgroup).and_then(|()| File::create(cgroup.join("cgroup.procs")));
        let procs_file = procs_file.with_context(|| format!("cannot create the cgroup {}", cgroup.display()))?;
        let log = File::options().append(true).create(true).open(self.log_path())?;
        command.env_clear().stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let detach = move || {
            (&procs_file).write_all(b"0")?;
            setsid()?;
            for descriptor in &inherited {
                fcntl(descriptor.as_fd(), FcntlArg::F_SETFD(FdFlag::empty()))?;
            }
            Ok(cpus.as_ref().map_or(Ok(()), |cpus| sched_setaffinity(Pid::from_raw(0), cpus))?)
        };
        // SAFETY: `detach` makes only async-signal-safe system calls and allocates nothing.
        unsafe { command.pre_exec(detach) };
        // tokio reaps a dropped child, and initd does so if this agent has exited by then.
        command.spawn().map(drop).context("cannot run QEMU")
    }

    /// Removes the runtime directory last, because its existence is what marks the guest as needing cleanup.
    pub fn remove(&self) -> Result<()> {
        let removed =
            ignore_not_found(fs::remove_dir(self.cgroup())).and_then(|()| fs::remove_dir_all(self.directory()));
        removed.with_context(|| format!("cannot clean up after {}", self.name))
    }
}
