//! The EFI system partition. FAT has no journal, so after a power failure it is repaired before the first write.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
    process::Command,
};

use anyhow::Result;
use nix::mount::{MsFlags, umount};
use outboard_appliance::{
    paths::{BOOT_DIR, FSCK_FAT},
    slots::{BootState, Entry},
};

use crate::mounts;

pub fn mount(device: &Path) -> Result<()> {
    if !is_dirty(device).unwrap_or(true) {
        mount_vfat(device)?;
        // The boot loader renames the entry of a trial boot. If that is interrupted, two files share their clusters and
        // the partition is not marked dirty.
        if Entry::read_all(BOOT_DIR.as_ref())
            .is_ok_and(|entries| entries.iter().all(|entry| entry.state == BootState::Good))
        {
            return Ok(());
        }
        umount(BOOT_DIR)?;
    }
    log::info!("checking the EFI partition");
    match Command::new(FSCK_FAT).arg("-a").arg(device).output() {
        Ok(output) => String::from_utf8_lossy(&output.stdout).lines().for_each(|line| log::info!("{line}")),
        Err(error) => log::error!("cannot run {FSCK_FAT}: {error}"),
    }
    mount_vfat(device)?;
    if let Err(error) = remove_recovered_files() {
        log::error!("cannot remove recovered files from the EFI partition: {error}");
    }
    Ok(())
}

/// fsck.fat saves incomplete files as `FSCK*.REC`, which would accumulate.
fn remove_recovered_files() -> io::Result<()> {
    for file in fs::read_dir(BOOT_DIR)?.flatten() {
        if file.file_name().to_str().is_some_and(|name| name.starts_with("FSCK") && name.ends_with(".REC")) {
            fs::remove_file(file.path())?;
        }
    }
    Ok(())
}

/// The umask protects the node's key, since FAT has no permissions. `dirsync` keeps the steps of a rename in order.
fn mount_vfat(device: &Path) -> Result<()> {
    mounts::mount_filesystem(
        device,
        BOOT_DIR.as_ref(),
        "vfat",
        mounts::DATA_FLAGS | MsFlags::MS_DIRSYNC,
        "umask=0077,flush",
    )
}

/// Reads the flag in the FAT32 boot sector that Linux sets while the file system is mounted.
fn is_dirty(device: &Path) -> io::Result<bool> {
    let mut state = [0];
    File::open(device)?.read_exact_at(&mut state, 0x41)?;
    Ok(state[0] & 1 != 0)
}
