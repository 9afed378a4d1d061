//! Reloading the cluster file in a running daemon.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::UNIX_EPOCH;

use outboard_identity::Revocations;

use crate::file::{ClusterFile, Error, read_cluster_text};
use crate::parse::{Strictness, extract_revoked_keys};

/// File timestamps are coarse, so for this long after a change another change may leave the metadata the same.
const TIMESTAMP_GRANULARITY_SECONDS: u64 = 2;

/// Tracks the last valid version of a cluster file. Clones share their state.
///
/// Each query checks the file's metadata, so it reflects every change that completed before it.
#[derive(Clone)]
pub struct ClusterFileWatcher(Arc<Mutex<State>>);

struct State {
    strictness: Strictness,
    file: Arc<ClusterFile>,
    /// The metadata at the last read, if it is old enough to prove that the file has not changed since.
    version: Option<FileVersion>,
    /// The text or the error from the last read. Each is parsed and logged only once.
    last_read: Result<String, String>,
    revocations: Revocations,
}

/// The inode, size and status change time of a file.
type FileVersion = (u64, u64, i64, i64);

impl ClusterFileWatcher {
    /// Loads `path`, which must be valid now.
    pub fn open(path: &Path, strictness: Strictness) -> Result<Self, Error> {
        let (file, revocations) = (Arc::new(ClusterFile::load_with(path, strictness)?), Revocations::default());
        revocations.extend(file.config.revoked_keys());
        let state = State { strictness, version: None, last_read: Ok(file.text.clone()), file, revocations };
        Ok(Self(Arc::new(Mutex::new(state))))
    }

    /// Returns the last valid file. The `Arc` is the same for as long as the text is.
    pub fn current(&self) -> Arc<ClusterFile> {
        self.lock_and_reload().file.clone()
    }

    /// Replaces `file` with the last valid file. Returns whether its text changed.
    pub fn refresh(&self, file: &mut Arc<ClusterFile>) -> bool {
        let previous = std::mem::replace(file, self.current());
        !Arc::ptr_eq(&previous, file) && previous.text != file.text
    }

    /// Returns every key that any version of the file has revoked, including versions that were invalid.
    pub fn revocations(&self) -> Revocations {
        self.lock_and_reload().revocations.clone()
    }

    fn lock_and_reload(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let version = read_stable_version(&state.file.path);
        if version.is_none() || version != state.version {
            state.version = version;
            state.reload();
        }
        state
    }
}

impl State {
    fn reload(&mut self) {
        let text = read_cluster_text(&self.file.path).map_err(|error| error.to_string_with_source());
        if text.is_err() {
            // The cause may be transient, as EMFILE is.
            self.version = None;
        }
        if text == self.last_read {
            return;
        }
        self.last_read = text.clone();
        let file = text.and_then(|text| {
            self.revocations.extend(extract_revoked_keys(&text));
            ClusterFile::from_text(&self.file.path, text, self.strictness).map_err(|error| error.to_string())
        });
        match file {
            Ok(file) if file.text == self.file.text => {}
            Ok(file) => self.file = Arc::new(file),
            Err(error) => log::warn!("keeping the last valid cluster file: {error}"),
        }
    }
}

/// Returns `None` if the file is inaccessible, or changed too recently for its metadata to reveal the next change.
fn read_stable_version(path: &Path) -> Option<FileVersion> {
    let metadata = path.metadata().ok()?;
    let age_seconds = UNIX_EPOCH.elapsed().ok()?.as_secs().abs_diff(metadata.ctime().try_into().ok()?);
    let version = (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
    (age_seconds >= TIMESTAMP_GRANULARITY_SECONDS).then_some(version)
}
