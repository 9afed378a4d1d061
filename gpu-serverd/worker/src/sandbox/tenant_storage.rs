//! The only directory in which a tenant's workers can create files, on a size-limited tmpfs of that tenant.
//!
//! The driver caches code that it has compiled from PTX there, and the subdirectory `shm` is the workers' `/dev/shm`.
//! The driver reads the cache's path during initialization, when a spare worker has no tenant yet. Both paths therefore
//! name a file descriptor, which refers to `/dev/null` until [`attach_directory`].

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use aws_lc_rs::digest::{SHA512, digest};
use nix::{
    mount::{MsFlags, mount},
    sys::statvfs::{Statvfs, statvfs},
};
use outboard_protocol::daemon::JIT_CACHE_FD;

/// A directory in the machine's `/dev/shm` that only root can enter, so a worker can reach no subdirectory except
/// through its descriptor.
const ROOT_NAME: &str = "outboard-code";
/// The space for the driver's interprocess files, in addition to the JIT cache.
const SHM_BYTES: u64 = 256 << 20;
const BYTES_PER_INODE: u64 = 4096;

pub fn get_descriptor_path(fd: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

pub fn get_shm_path() -> PathBuf {
    get_descriptor_path(&JIT_CACHE_FD).join("shm")
}

fn redirect_descriptor(target: &File) -> io::Result<()> {
    // SAFETY: `JIT_CACHE_FD` is reserved when the worker starts, and no `OwnedFd` refers to it.
    if unsafe { libc::dup2(target.as_raw_fd(), JIT_CACHE_FD) } < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Reserves [`JIT_CACHE_FD`]. Must run before the worker opens any long-lived file.
pub fn reserve_descriptor() -> io::Result<()> {
    redirect_descriptor(&File::open("/dev/null")?)
}

fn open_or_create_directory(parent: &File, name: &str) -> io::Result<File> {
    let path = get_descriptor_path(parent).join(name);
    DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)
}

fn open_root(machine_shm: &File) -> anyhow::Result<File> {
    let root = open_or_create_directory(machine_shm, ROOT_NAME)?;
    let metadata = root.metadata()?;
    let (uid, mode) = (metadata.uid(), metadata.mode() & 0o777);
    ensure!(
        uid == 0 && mode == 0o700,
        "/dev/shm/{ROOT_NAME} has owner {uid} and mode {mode:o}, expected 0 and 700; remove it"
    );
    Ok(root)
}

/// Mounts the tmpfs of `tenant` unless it exists. The daemon calls this as root, because Landlock forbids mounts.
pub fn mount_tenant_storage(tenant: &str, cache_bytes: u64) -> anyhow::Result<()> {
    let root = open_root(&File::open("/dev/shm")?)?;
    // Another server on this machine may mount it at the same time.
    root.lock()?;
    let mount_point = open_or_create_directory(&root, &hex::encode(digest(&SHA512, tenant.as_bytes())))?;
    if mount_point.metadata()?.dev() != root.metadata()?.dev() {
        return Ok(());
    }
    let size_bytes = cache_bytes.saturating_add(SHM_BYTES);
    let options = format!("mode=700,size={size_bytes},nr_inodes={}", size_bytes / BYTES_PER_INODE);
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount(Some("tmpfs"), &get_descriptor_path(&mount_point), Some("tmpfs"), flags, Some(options.as_str()))
        .with_context(|| format!("cannot mount a tmpfs in /dev/shm/{ROOT_NAME}"))
}

/// Points [`JIT_CACHE_FD`] to the tenant's directory for the server `server_id`. Must run as root.
pub fn attach_directory(machine_shm: &File, server_id: u64, tenant_digest: &[u8]) -> anyhow::Result<()> {
    let file_system = open_or_create_directory(&open_root(machine_shm)?, &hex::encode(tenant_digest))?;
    let directory = open_or_create_directory(&file_system, &format!("{server_id:x}"))?;
    for directory in [&directory, &open_or_create_directory(&directory, "shm")?] {
        directory.set_permissions(Permissions::from_mode(0o777))?;
    }
    Ok(redirect_descriptor(&directory)?)
}

/// If space is low, removes the files that exited workers have left in `shm`. Must run as the tenant's user.
pub fn reclaim_space() {
    let is_low = |status: Statvfs| {
        (status.blocks_free() * status.block_size()).min(status.files_free() * BYTES_PER_INODE) < SHM_BYTES / 2
    };
    if statvfs(&get_shm_path()).is_ok_and(is_low) {
        let paths = fs::read_dir(get_shm_path()).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(|path| is_unused(path)).for_each(|path| drop(fs::remove_file(path)));
    }
}

/// The kernel grants a write lease only on a file that no other process has open or mapped.
fn is_unused(path: &Path) -> bool {
    const F_SETSIG: i32 = 10;
    // SAFETY: neither request takes a pointer. A broken lease raises `SIGURG`, which is ignored, in place of `SIGIO`.
    let take_lease = |file: File| unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) == 0
    };
    File::open(path).is_ok_and(take_lease)
}
