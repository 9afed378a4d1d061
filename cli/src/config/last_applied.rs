//! The revision that was last applied from each cluster file on this machine, stored in `keys/applied.json`.
//!
//! It shows which changes a file has seen, and keeps a number from being reused while the nodes that have it are off.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use outboard_common::fs::{MODE_PUBLIC, write_if_changed};
use outboard_config::ClusterFile;
use outboard_dbus::node::Revision;

pub struct LastApplied {
    path: PathBuf,
    /// The cluster file's path, relative to the cluster's directory if it is inside.
    file_key: String,
    revisions: BTreeMap<String, Revision>,
}

impl LastApplied {
    /// Loads the record for `file`, from the keys directory of `cluster_file`. A missing or invalid record is empty.
    pub fn load(cluster_file: &ClusterFile, file: &ClusterFile) -> Self {
        let path = cluster_file.keys().dir().join("applied.json");
        let revisions = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        let file_path = file.path.canonicalize().unwrap_or_else(|_| file.path.clone());
        let directory = cluster_file.dir().join(".").canonicalize().unwrap_or_default();
        Self {
            path,
            file_key: file_path.strip_prefix(directory).unwrap_or(&file_path).display().to_string(),
            revisions,
        }
    }

    /// The revision that was last applied from this file.
    pub fn revision(&self) -> Option<&Revision> {
        self.revisions.get(&self.file_key)
    }

    /// The revisions that were last applied from every file.
    pub fn all_revisions(&self) -> impl Iterator<Item = &Revision> {
        self.revisions.values()
    }

    pub fn save(mut self, revision: &Revision) -> Result<()> {
        let directory = self.path.with_file_name("..");
        self.revisions.retain(|file_key, _| directory.join(file_key).exists());
        self.revisions.insert(self.file_key, revision.clone());
        Ok(write_if_changed(&self.path, serde_json::to_vec(&self.revisions)?, MODE_PUBLIC)?)
    }
}
