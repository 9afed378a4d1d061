//! The part of the boot that runs in the initrd: finding the root image, verifying it and switching to it.

use std::{
    collections::BTreeSet,
    env,
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{mount::MsFlags, unistd::chroot};
use outboard_appliance::{
    cmdline::{Cmdline, Root},
    modules, paths,
};
use uuid::Uuid;

use crate::{disk::Disk, mounts, verity};

const NEW_ROOT: &str = "/sysroot";
/// RAID controllers can take a minute to report their disks.
const DISK_TIMEOUT: Duration = Duration::from_secs(120);
pub const CORRUPT_ROOT_MESSAGE: &str =
    "the root image is corrupt or was not built with this kernel; write the disk image again";

/// The initrd, now hidden beneath the root.
pub struct Initrd(File);

impl Initrd {
    /// Deletes the initrd's files to free their memory, because the initrd cannot be unmounted.
    pub fn discard(self) -> Result<()> {
        let dir = format!("/proc/self/fd/{}", self.0.as_raw_fd());
        remove_files(dir.as_ref(), self.0.metadata()?.dev()).context("cannot empty the initrd")
    }
}

/// Returns the boot disk, unless the node runs from RAM.
pub fn enter_root() -> Result<(Option<Disk>, Initrd)> {
    mounts::mount_kernel_filesystems()?;
    log::info!("started");
    let cmdline = Cmdline::read()?;
    modules::load_available(["sha256_ssse3", "dm_verity", "erofs"])?;
    let (disk, backing_device) = match cmdline.root {
        Root::Slot(image) => wait_for_slot(image).map(|(disk, device)| (Some(disk), device))?,
        Root::Ram => {
            modules::load_required("loop")?;
            (None, verity::attach_loop_device(paths::RAM_ROOT.as_ref()).context("cannot attach the root image")?)
        }
    };
    log::info!("root image is on {}", backing_device.display());
    verity::create_mapping(&backing_device, &cmdline.verity).context(CORRUPT_ROOT_MESSAGE)?;
    let new_root = Path::new(NEW_ROOT);
    let flags = MsFlags::MS_RDONLY | MsFlags::MS_NODEV | MsFlags::MS_NOSUID;
    mounts::mount_filesystem(verity::DEVICE.as_ref(), new_root, "erofs", flags, "").context(CORRUPT_ROOT_MESSAGE)?;

    let to_new_root = |path: &str| new_root.join(path.trim_start_matches('/'));
    if cmdline.root == Root::Ram {
        mounts::mount_tmpfs(&to_new_root(paths::BOOT_DIR), "0700")?;
        copy_tree(paths::BOOT_DIR.as_ref(), &to_new_root(paths::BOOT_DIR))
            .context("cannot copy the netboot server's files")?;
    }
    for (_, target, _) in mounts::KERNEL_MOUNTS {
        mounts::move_mount(target, &to_new_root(target))?;
    }
    let initrd = Initrd(File::open("/")?);
    env::set_current_dir(new_root)?;
    mounts::move_mount(".", Path::new("/"))?;
    chroot(".")?;
    env::set_current_dir("/")?;
    Ok((disk, initrd))
}

/// Loads drivers until the slot appears: a controller's driver reveals disks, which need drivers of their own.
fn wait_for_slot(image: Uuid) -> Result<(Disk, PathBuf)> {
    let deadline = Instant::now() + DISK_TIMEOUT;
    let mut attempted_aliases = BTreeSet::new();
    loop {
        let mut aliases = modules::list_device_aliases();
        // Loading these now avoids one modprobe call from the kernel for each of them at mount time.
        aliases.extend(["ext4", "nls_ascii", "nls_cp437", "vfat"].map(str::to_owned));
        modules::load_available(aliases.difference(&attempted_aliases))?;
        attempted_aliases.extend(aliases);
        if let Some(found) = Disk::find(image) {
            return Ok(found);
        }
        ensure!(
            Instant::now() < deadline,
            "no disk has the image {image}; if its controller needs another driver, add that to image.modules"
        );
        thread::sleep(Duration::from_millis(20));
    }
}

fn copy_tree(source: &Path, destination: &Path) -> io::Result<()> {
    fs::create_dir_all(destination)?;
    fs::read_dir(source)?.try_for_each(|entry| {
        let entry = entry?;
        let target = destination.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            copy_tree(&entry.path(), &target)
        } else {
            fs::copy(entry.path(), target).map(drop)
        }
    })
}

fn remove_files(dir: &Path, device_id: u64) -> io::Result<()> {
    fs::read_dir(dir)?.try_for_each(|entry| {
        let entry = entry?;
        match entry.metadata()? {
            metadata if metadata.dev() != device_id => Ok(()),
            metadata if metadata.is_dir() => remove_files(&entry.path(), device_id),
            _ => fs::remove_file(entry.path()),
        }
    })
}
