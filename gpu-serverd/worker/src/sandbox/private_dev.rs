//! Gives the worker its own `/dev`, in which `shm` is a link to the tenant's storage.
//!
//! A later mount on `/dev/shm` would not work: Landlock's rules are fixed before the tenant is known, and do not extend
//! to a file system that hides the directory which they name.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
};

use anyhow::Context;
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};

use super::tenant_storage::{get_descriptor_path, get_shm_path};

/// The entries of `/dev` with these prefixes stay visible. Landlock decides which of them the worker can open.
const VISIBLE_PREFIXES: &[&str] = &["full", "infiniband", "null", "nvidia", "random", "urandom", "zero"];
const NO_TEXT: Option<&str> = None;

/// Does nothing without the privilege to mount, as in a container. The process must be single-threaded.
pub fn replace_dev() -> anyhow::Result<()> {
    let stop_propagation = |()| mount(NO_TEXT, "/", NO_TEXT, MsFlags::MS_REC | MsFlags::MS_SLAVE, NO_TEXT);
    if unshare(CloneFlags::CLONE_NEWNS).and_then(stop_propagation).is_err() {
        return Ok(());
    }
    let machine_dev = File::open("/dev")?;
    mount(Some("tmpfs"), "/dev", Some("tmpfs"), MsFlags::MS_NOSUID, Some("mode=755,size=1m"))?;
    for entry in fs::read_dir(get_descriptor_path(&machine_dev))? {
        let entry = entry?;
        if VISIBLE_PREFIXES.iter().any(|prefix| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())) {
            let target = Path::new("/dev").join(entry.file_name());
            bind_path(&entry.path(), &target).with_context(|| format!("cannot bind {}", target.display()))?;
        }
    }
    Ok(symlink(get_shm_path(), "/dev/shm")?)
}

fn bind_path(source: &Path, target: &Path) -> anyhow::Result<()> {
    // A dangling symbolic link is skipped.
    let Ok(metadata) = source.metadata() else { return Ok(()) };
    if metadata.is_dir() { fs::create_dir(target) } else { File::create(target).map(drop) }?;
    Ok(mount(Some(source), target, NO_TEXT, MsFlags::MS_BIND | MsFlags::MS_REC, NO_TEXT)?)
}
