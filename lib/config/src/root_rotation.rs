//! Replacing the root, and every key under it, in a `keys` directory.
//!
//! All intermediate state is in `keys/rotation`, and each step is a rename, so an interrupted rotation can be resumed.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use outboard_common::fs::{MODE_PUBLIC, rename_durably, write_atomic};
use outboard_identity::{Authority, Certificate, Error, Identity, Role};

use crate::file::ClusterFile;
use crate::key_directory::{KeyDirectory, list_files, load_or_issue_node_identity};
use crate::new_cluster::generate_keys;

const NEW_KEYS_DIRECTORY: &str = "new";
const OLD_KEYS_DIRECTORY: &str = "old";
const ENDORSEMENT_FILE: &str = "endorsement.pem";
const OLD_ADMIN_FILE: &str = "old-admin.pem";

pub struct RootRotation {
    keys: KeyDirectory,
    directory: PathBuf,
}

fn with_path<T>(path: &Path, result: io::Result<T>) -> Result<T, Error> {
    result.map_err(|source| Error::Write { path: path.to_owned(), source })
}

impl RootRotation {
    pub fn new(keys: KeyDirectory) -> Self {
        Self { directory: keys.dir().join("rotation"), keys }
    }

    pub fn is_in_progress(&self) -> bool {
        self.directory.exists()
    }

    /// Issues an admin identity under `old_root`, with which the rotation reaches the nodes.
    pub fn issue_old_admin(old_root: &Authority) -> Result<Identity, Error> {
        old_root.issue(&"root-rotation".parse().expect("a constant name is valid"), Role::Admin)
    }

    /// Generates the new root, a key for each node of `file`, and a replacement for each other valid key file. With no
    /// `old_root`, the nodes accept the new keys only from their EFI partitions.
    pub fn generate_keys(&self, file: &ClusterFile, old_root: Option<&Authority>) -> Result<(), Error> {
        let staging = self.directory.with_extension("partial");
        let _ = fs::remove_dir_all(&staging);
        let new_keys = KeyDirectory(staging.join(NEW_KEYS_DIRECTORY));
        let new_root = generate_keys(&new_keys, &file.config.cluster.name)?;
        for node in &file.config.nodes {
            load_or_issue_node_identity(&new_keys, &node.name)?;
        }
        for path in self.keys.list_key_files() {
            let new_path = new_keys.dir().join(path.strip_prefix(self.keys.dir()).unwrap_or(&path));
            let is_valid =
                |key: &Certificate| !key.remaining_validity().is_zero() && !file.config.is_revoked(&key.fingerprint);
            let Some(old_key) = Certificate::load(&path).ok().filter(is_valid) else { continue };
            if let Some(holder) = old_key.holder.filter(|holder| holder.role != Role::Node && !new_path.exists()) {
                new_keys.issue_identity(&holder, old_key.expiry, &new_path)?;
            }
        }
        if let Some(old_root) = old_root {
            Self::issue_old_admin(old_root)?.save(&staging.join(OLD_ADMIN_FILE))?;
            let (path, endorsement) = (staging.join(ENDORSEMENT_FILE), old_root.endorse_successor(&new_root)?);
            with_path(&path, write_atomic(&path, endorsement, MODE_PUBLIC))?;
        }
        let ignore_file = self.keys.dir().join(".gitignore");
        if !ignore_file.exists() {
            with_path(&ignore_file, fs::write(&ignore_file, "*\n"))?;
        }
        with_path(&self.directory, rename_durably(&staging, &self.directory))
    }

    /// Moves the old keys out of the `keys` directory, and the new ones in. It can be repeated.
    pub fn swap_keys(&self) -> Result<(), Error> {
        let (old_keys, new_keys) = (self.directory.join(OLD_KEYS_DIRECTORY), self.directory.join(NEW_KEYS_DIRECTORY));
        if !old_keys.exists() {
            let partial = old_keys.with_extension("partial");
            with_path(&partial, fs::create_dir_all(&partial).and_then(|()| move_keys(&self.keys, &partial)))?;
            with_path(&old_keys, rename_durably(&partial, &old_keys))?;
        }
        with_path(self.keys.dir(), move_keys(&KeyDirectory(new_keys), self.keys.dir()))
    }

    /// Returns an admin identity under the old root, and that root's endorsement of the new one.
    pub fn load_old_credentials(&self) -> Result<(Identity, String), Error> {
        let path = self.directory.join(ENDORSEMENT_FILE);
        let endorsement = fs::read_to_string(&path).map_err(|source| Error::Read { path, source })?;
        Ok((Identity::load(&self.directory.join(OLD_ADMIN_FILE))?, endorsement))
    }

    /// Ends the rotation, and returns the directory that keeps the old keys.
    pub fn finish(self) -> Result<PathBuf, Error> {
        let milliseconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let archive = self.keys.dir().join(format!("retired-{milliseconds}"));
        with_path(&archive, rename_durably(&self.directory, &archive))?;
        Ok(archive)
    }
}

/// Moves everything in `source` that depends on the root into `destination`.
fn move_keys(source: &KeyDirectory, destination: &Path) -> io::Result<()> {
    let mut paths = list_files(&[source.dir().to_owned()], "pem");
    paths.extend([source.root_certificate_path(), source.nodes_dir(), source.vms_dir(), source.records_dir()]);
    paths.retain(|path| path.symlink_metadata().is_ok());
    paths.iter().try_for_each(|path| rename_durably(path, destination.join(path.file_name().unwrap_or_default())))
}
