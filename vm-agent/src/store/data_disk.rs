//! Finds, formats and mounts a host's `data_disk`. Only a blank disk is ever formatted.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use nix::libc::O_EXCL;
use nix::mount::{MsFlags, mount, umount};
use outboard_appliance::block::{self, PROBE_BYTES, SYS_BLOCK};

use crate::util::{create_private_directory, run_tool};

const MOUNT_POINT: &str = "/run/outboard/data";
const LABEL: &str = "outboard-vms";
/// The offsets of the magic number and the label in ext4's superblock.
const MAGIC_OFFSET: usize = 1024 + 0x38;
const LABEL_OFFSET: usize = 1024 + 0x78;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Contents {
    Blank,
    Formatted,
    Other,
}

fn is_mounted() -> bool {
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
    device(Path::new(MOUNT_POINT)) != device(&Path::new(MOUNT_POINT).join(".."))
}

/// Mounts the disk identified by `name` and returns the mount point. A mounted disk stays mounted until the node stops.
pub fn mount_data_disk(name: &str) -> Result<&'static Path> {
    let target = Path::new(MOUNT_POINT);
    if is_mounted() {
        return Ok(target);
    }
    let device = block::find_disk(Path::new(SYS_BLOCK), "data_disk", name.trim())?;
    // The kernel refuses an exclusive open of a disk that is mounted, or that has a partition in use.
    let file = File::options().read(true).custom_flags(O_EXCL).open(&device);
    let contents = file.map_err(Into::into).and_then(|file| probe_contents(&file));
    match contents.with_context(|| format!("cannot use {} as the data disk", device.display()))? {
        Contents::Formatted => {}
        Contents::Blank => {
            log::info!("formatting the blank disk {}", device.display());
            let options = ["-q", "-t", "ext4", "-m", "0", "-T", "largefile", "-L", LABEL];
            run_tool(Command::new("/usr/sbin/mke2fs").args(options).arg(&device), &[])?;
        }
        Contents::Other => bail!(
            "the data disk {} is not blank and was not changed; name another disk, or zero its first and last {} MiB",
            device.display(),
            PROBE_BYTES >> 20
        ),
    }
    create_private_directory(target)?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | MsFlags::MS_NOATIME;
    let mounted = mount(Some(&device), target, Some("ext4"), flags, Some("errors=remount-ro"));
    mounted.map(|()| target).with_context(|| format!("cannot mount the data disk {}", device.display()))
}

/// Unmounts the data disk, if there is one, so that its file system is clean.
pub fn unmount_data_disk() -> Result<()> {
    if is_mounted() { umount(MOUNT_POINT).context("cannot unmount the data disk") } else { Ok(()) }
}

pub fn probe_contents(disk: &File) -> Result<Contents> {
    let ends = block::read_ends(disk)?;
    let label = ends[LABEL_OFFSET..][..16].split(|&byte| byte == 0).next();
    Ok(if ends[MAGIC_OFFSET..][..2] == [0x53, 0xef] && label == Some(LABEL.as_bytes()) {
        Contents::Formatted
    } else if ends.iter().all(|&byte| byte == 0) {
        Contents::Blank
    } else {
        Contents::Other
    })
}
