//! Mounting and unmounting the boot disk's EFI and state partitions.

use std::{fs, os::unix::fs::symlink};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount, umount};
use outboard_appliance::{
    partitions,
    paths::{BOOT_DIR, STATE_DIR, STATE_FAULT, STATE_MOUNT},
};

use crate::{
    disk::Disk,
    esp,
    mounts::{DATA_FLAGS, mount_filesystem, mount_tmpfs},
    threads::spawn_thread,
};

/// Mounts the EFI and state partitions. If the state partition fails to mount, the boot continues with a tmpfs in its
/// place, so that the node stays reachable.
///
/// A failure to mount the EFI partition is fatal: the node would have no key, and could not detect a trial boot. The
/// reboot then falls back to the previous image.
pub fn mount_storage(disk: Option<Disk>) -> Result<()> {
    if let Some(disk) = &disk {
        disk.publish_slots().context("cannot publish the slots")?;
        esp::mount(&disk.find_partition_by_type(partitions::ESP).context("the boot disk has no EFI partition")?)?;
    }
    let record_fault = |error: &anyhow::Error| {
        let fault = format!("{error:#}; state will be lost at the next boot");
        log::error!("{fault}");
        let _ = fs::write(STATE_FAULT, fault);
    };
    let state_mounted = disk.is_some_and(|disk| mount_state_partition(disk).inspect_err(record_fault).is_ok());
    if !state_mounted {
        mount_tmpfs(STATE_MOUNT.as_ref(), "0755")?;
    }
    // A full state partition must not stop the boot.
    if let Err(error) = fs::create_dir_all(STATE_DIR) {
        log::error!("cannot create {STATE_DIR}: {error}");
    }
    let _ = symlink("/run", "/var/run");
    Ok(())
}

fn mount_state_partition(disk: Disk) -> Result<()> {
    let device = disk.find_partition_by_type(partitions::STATE).context("the boot disk has no state partition")?;
    mount_filesystem(&device, STATE_MOUNT.as_ref(), "ext4", DATA_FLAGS | MsFlags::MS_NOATIME, "errors=remount-ro")?;
    // Growing to terabytes is slow, and the file system is usable meanwhile.
    spawn_thread("grow", move || disk.grow_state_partition(STATE_MOUNT.as_ref()))
}

/// Unmounts both partitions, or remounts them read-only if they are busy.
pub fn unmount_storage() {
    for target in [STATE_MOUNT, BOOT_DIR] {
        if umount(target).is_err() {
            let _ = mount(None::<&str>, target, None::<&str>, MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, None::<&str>);
        }
    }
}
