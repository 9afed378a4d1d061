//! Selects and locks the server's state directory, `gpus.NODE`.
//!
//! The leases in it reserve physical GPUs, whatever their node is called. So after a node is renamed, the directory with
//! its old name is found by its devices, and renamed too.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use backon::{BlockingRetryable, ConstantBuilder};
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use outboard_common::fs::{MODE_PRIVATE, write_if_changed};
use outboard_config::{Config, Name};

use crate::leases::{LEASE_FILE_NAME, read_referenced_devices};

const NAME_PREFIX: &str = "gpus.";
/// Lists the UUIDs of the devices that the server last served, one per line.
const DEVICE_FILE_NAME: &str = "devices";
/// Another server holds the lock briefly while it inspects the directory.
const LOCK_BACKOFF: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::from_millis(50)).with_max_times(100);

pub struct StateDirectory {
    pub path: PathBuf,
    /// Holds the `flock` that marks the directory as in use.
    _lock: File,
}

impl StateDirectory {
    /// Opens the directory of `node` under `root`. `list_local_uuids` is called only if `root` has the directory of
    /// another stopped server, and returns nothing if the devices are unknown.
    pub fn open(
        root: &Path,
        node: &Name,
        config: &Config,
        list_local_uuids: impl FnOnce() -> Vec<String>,
    ) -> Result<Self> {
        let path = root.join(format!("{NAME_PREFIX}{node}"));
        let open = || {
            if !is_locked(&path)
                && let Some(previous_path) = find_previous_directory(&path, config, list_local_uuids)
            {
                log::warn!("this server was renamed, so it takes over the state in {}", previous_path.display());
                if path.exists() {
                    renameat2(AT_FDCWD, &previous_path, AT_FDCWD, &path, RenameFlags::RENAME_EXCHANGE)?;
                } else {
                    fs::rename(&previous_path, &path)?;
                }
            }
            fs::create_dir_all(&path)?;
            let lock = File::open(&path)?;
            // The files name every tenant's leases. Release 0.1.0 created them readable by all.
            if let Err(error) = lock.set_permissions(Permissions::from_mode(0o700)) {
                log::warn!("cannot restrict access to {}: {error}", path.display());
            }
            // A file system without `flock` is tolerated.
            let is_busy = |error: &TryLockError| matches!(error, TryLockError::WouldBlock);
            if (|| lock.try_lock()).retry(LOCK_BACKOFF).when(is_busy).call().is_err_and(|error| is_busy(&error)) {
                bail!("another gpu-serverd is using it");
            }
            Ok(lock)
        };
        let lock = open().with_context(|| format!("cannot use {}; fix that, or pass --state DIR", path.display()))?;
        Ok(Self { path, _lock: lock })
    }
}

/// Records that the state in `directory` belongs to the devices `uuids`.
pub fn record_devices(directory: &Path, uuids: &[String]) {
    let text: String = uuids.iter().map(|uuid| format!("{uuid}\n")).collect();
    if let Err(error) = write_if_changed(directory.join(DEVICE_FILE_NAME), text, MODE_PRIVATE) {
        log::warn!("{error}");
    }
}

fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|directory| matches!(directory.try_lock(), Err(TryLockError::WouldBlock)))
}

/// A directory of release 0.1.0 has no device file, but its leases and drains name devices.
fn read_recorded_devices(directory: &Path) -> Vec<String> {
    match fs::read_to_string(directory.join(DEVICE_FILE_NAME)) {
        Ok(text) => text.lines().map(String::from).collect(),
        Err(_) => read_referenced_devices(directory),
    }
}

fn read_modification_time(directory: &Path) -> Option<SystemTime> {
    directory.join(LEASE_FILE_NAME).metadata().and_then(|metadata| metadata.modified()).ok()
}

/// Returns the sibling of `own_path` that holds the current state of this machine's GPUs, if there is one. Siblings can
/// also belong to other servers, on this machine or on a shared file system.
fn find_previous_directory(
    own_path: &Path,
    config: &Config,
    list_local_uuids: impl FnOnce() -> Vec<String>,
) -> Option<PathBuf> {
    let siblings = fs::read_dir(own_path.parent()?).ok()?.flatten().filter_map(|entry| {
        let name = entry.file_name().to_str()?.strip_prefix(NAME_PREFIX)?.to_owned();
        let is_configured = config.gpu_servers().any(|node| node.name.as_str() == name);
        Some((entry.path(), is_configured)).filter(|(path, _)| path != own_path && path.is_dir() && !is_locked(path))
    });
    let siblings: Vec<_> = siblings.collect();
    if siblings.is_empty() {
        return None;
    }
    let local_uuids = list_local_uuids();
    // `None` if unknown. MIG instances do not exist after a reboot, so only a physical GPU can disprove ownership.
    let is_local = |directory: &Path| {
        let uuids = read_recorded_devices(directory);
        let has_local_device = uuids.iter().any(|uuid| local_uuids.contains(uuid));
        let is_conclusive = !local_uuids.is_empty() && uuids.iter().any(|uuid| uuid.starts_with("GPU-"));
        (has_local_device || is_conclusive).then_some(has_local_device)
    };
    let has_own_state = own_path.exists() && is_local(own_path) != Some(false);
    let is_previous = |(path, is_configured): &(PathBuf, bool)| match is_local(path) {
        // Release 0.1.0 started a second directory after a rename. The more recent one is current.
        Some(true) if has_own_state => {
            !is_configured && read_modification_time(path) > read_modification_time(own_path)
        }
        Some(is_local) => is_local,
        None => !is_configured && !own_path.exists(),
    };
    siblings.into_iter().filter(is_previous).map(|(path, _)| path).max_by_key(|path| read_modification_time(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `directories` holds node names with their device UUIDs, from the least to the most recently modified. The
    /// cluster has the servers `own` and `other`, and this machine has `GPU-local`. Returns the original node name of
    /// the directory that `own` gets, which is empty for a new one.
    fn select_directory(directories: &[(&str, &str)]) -> String {
        let root = tempfile::tempdir().unwrap();
        for (&(name, uuid), seconds) in directories.iter().zip(1..) {
            let path = root.path().join(format!("{NAME_PREFIX}{name}"));
            record_devices(&path, &[uuid.into()]);
            fs::write(path.join(LEASE_FILE_NAME), name).unwrap();
            let file = File::open(path.join(LEASE_FILE_NAME)).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
        }
        let text = "cluster.name = 'c'\nnode = [{ name = 'own', role = 'gpu-server', address = '192.0.2.1' },\n\
            { name = 'other', role = 'gpu-server', address = '192.0.2.2' }]";
        let (node, config) = ("own".parse().unwrap(), Config::parse(text).unwrap());
        let directory = StateDirectory::open(root.path(), &node, &config, || vec!["GPU-local".into()]).unwrap();
        fs::read_to_string(directory.path.join(LEASE_FILE_NAME)).unwrap_or_default()
    }

    #[test]
    fn state_follows_devices() {
        assert_eq!(select_directory(&[("old", "GPU-local")]), "old");
        assert_eq!(select_directory(&[("other", "GPU-local"), ("own", "GPU-remote")]), "other");
    }

    #[test]
    fn state_of_other_devices_is_left_alone() {
        assert_eq!(select_directory(&[("old", "GPU-remote"), ("other", "GPU-remote")]), "");
    }

    #[test]
    fn state_without_devices_follows_removed_name() {
        assert_eq!(select_directory(&[("old", ""), ("other", "")]), "old");
        assert_eq!(select_directory(&[("own", "GPU-local"), ("old", "MIG-absent")]), "own");
    }

    #[test]
    fn most_recent_state_is_used() {
        assert_eq!(select_directory(&[("old", "GPU-local"), ("own", "GPU-local")]), "own");
        assert_eq!(select_directory(&[("own", "GPU-local"), ("old", "GPU-local")]), "old");
    }
}
