//! Snapshots of a stopped VM's disk, which qcow2 stores inside the disk's own file.

use std::process::Command;

use anyhow::{Result, ensure};
use outboard_config::Name;
use outboard_dbus::vm_storage::SnapshotInfo;

use super::header::{QEMU_IMG, Qcow2Info};
use super::space::DiskSpace;
use super::vm_directory::VmDirectory;
use crate::util::run_tool;

/// An upper estimate of the tables that a snapshot copies.
const SNAPSHOT_METADATA_BYTES: u64 = 1 << 20;

impl VmDirectory {
    /// Lists the snapshots, oldest first. The VM may be running.
    pub fn list_snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        let snapshots = Qcow2Info::read(&self.disk_path())?.snapshots.into_iter();
        Ok(snapshots.map(|snapshot| SnapshotInfo { name: snapshot.name, created_at: snapshot.date_sec }).collect())
    }

    pub fn create_snapshot(&self, name: &Name) -> Result<()> {
        // qemu-img would interpret a number as a snapshot's ID.
        let is_number = name.as_str().bytes().all(|byte| byte.is_ascii_digit());
        ensure!(!is_number, "the snapshot name {name} is a number; include a letter");
        ensure!(!self.has_snapshot(name)?, "the snapshot {name} already exists; delete it, or choose another name");
        DiskSpace::measure(&self.0)?.require(SNAPSHOT_METADATA_BYTES)?;
        self.run_snapshot_command("-c", name)
    }

    /// Discards everything that was written to the disk since the snapshot `name`, which itself is kept.
    pub fn restore_snapshot(&self, name: &Name) -> Result<()> {
        self.require_snapshot(name)?;
        self.run_snapshot_command("-a", name)
    }

    pub fn delete_snapshot(&self, name: &Name) -> Result<()> {
        self.require_snapshot(name)?;
        self.run_snapshot_command("-d", name)
    }

    fn has_snapshot(&self, name: &Name) -> Result<bool> {
        Ok(self.list_snapshots()?.iter().any(|snapshot| snapshot.name == name.as_str()))
    }

    fn require_snapshot(&self, name: &Name) -> Result<()> {
        ensure!(self.has_snapshot(name)?, "the disk has no snapshot {name}; `outboard vm snapshot list` lists them");
        Ok(())
    }

    fn run_snapshot_command(&self, option: &str, name: &Name) -> Result<()> {
        run_tool(Command::new(QEMU_IMG).args(["snapshot", option, name.as_str()]).arg(self.disk_path()), &[]).map(drop)
    }
}
