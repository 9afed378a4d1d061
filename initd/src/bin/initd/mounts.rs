//! The file systems that are not on the disk.

use std::{fs, os::unix::fs::symlink, path::Path};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use outboard_appliance::paths::{EFI_VARIABLES, MACHINE_ID};

const DEVICE_FLAGS: MsFlags = MsFlags::MS_NOSUID;
pub const DATA_FLAGS: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV).union(MsFlags::MS_NOEXEC);

/// Mounted in the initrd, then moved into the root.
pub const KERNEL_MOUNTS: [(&str, &str, MsFlags); 3] =
    [("devtmpfs", "/dev", DEVICE_FLAGS), ("proc", "/proc", DATA_FLAGS), ("sysfs", "/sys", DATA_FLAGS)];

pub fn mount_filesystem(source: &Path, target: &Path, kind: &str, flags: MsFlags, options: &str) -> Result<()> {
    fs::create_dir_all(target)
        .and_then(|()| Ok(mount(Some(source), target, Some(kind), flags, Some(options))?))
        .with_context(|| format!("cannot mount {} on {}", source.display(), target.display()))
}

pub fn mount_tmpfs(target: &Path, mode: &str) -> Result<()> {
    mount_filesystem(Path::new("tmpfs"), target, "tmpfs", DATA_FLAGS, &format!("mode={mode}"))
}

pub fn move_mount(source: &str, target: &Path) -> Result<()> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_MOVE, None::<&str>)
        .with_context(|| format!("cannot move {source}"))
}

pub fn mount_kernel_filesystems() -> Result<()> {
    KERNEL_MOUNTS
        .iter()
        .try_for_each(|&(kind, target, flags)| mount_filesystem(kind.as_ref(), target.as_ref(), kind, flags, ""))
}

/// Mounts and populates the in-memory file systems that services expect.
pub fn mount_runtime_filesystems() -> Result<()> {
    for (target, mode) in [("/run", "0755"), ("/tmp", "1777"), ("/dev/shm", "1777")] {
        mount_tmpfs(target.as_ref(), mode)?;
    }
    mount_filesystem("devpts".as_ref(), "/dev/pts".as_ref(), "devpts", DEVICE_FLAGS, "mode=0620,ptmxmode=0666")?;
    mount_filesystem("cgroup2".as_ref(), "/sys/fs/cgroup".as_ref(), "cgroup2", DATA_FLAGS, "nsdelegate")?;
    for (link, target) in [("fd", "fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")] {
        symlink(format!("/proc/self/{target}"), format!("/dev/{link}")).context("cannot populate /dev")?;
    }
    // D-Bus requires a machine ID. Nothing on a node needs it to be stable across boots.
    fs::write(MACHINE_ID, fs::read_to_string("/proc/sys/kernel/random/boot_id")?.replace('-', ""))?;
    ["/run/dbus", "/run/initd"].iter().try_for_each(fs::create_dir_all).context("cannot populate /run")
}

/// Mounts efivarfs, from which `noded` reads the Secure Boot keys. A machine that booted by BIOS has none.
pub fn mount_efi_variables() -> Result<()> {
    let target = Path::new(EFI_VARIABLES);
    if target.exists() {
        mount_filesystem("efivarfs".as_ref(), target, "efivarfs", DATA_FLAGS | MsFlags::MS_RDONLY, "")
    } else {
        Ok(())
    }
}
