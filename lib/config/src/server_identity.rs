//! A server's identity, reloaded when its key file or the set of revoked keys changes.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use outboard_common::fs::{MODE_PUBLIC, write_atomic};
use outboard_common::warn_rate_limited;
use outboard_identity::{Error, Identity};
use outboard_types::Name;

use crate::key_directory::REVOKED_KEYS_FILE;
use crate::revoked::is_fingerprint;
use crate::watcher::ClusterFileWatcher;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Loads `node`'s identity, and starts a thread that updates its certificate and revocations until it is dropped.
///
/// Revocations come from the cluster file and from `keys/revoked.txt`. They are also stored in `state_directory`, if
/// that exists, so that they outlive a restart with an older cluster file.
pub fn load_server_identity(
    watcher: &ClusterFileWatcher,
    node: &Name,
    state_directory: Option<&Path>,
) -> Result<Arc<Identity>, Error> {
    let keys = watcher.current().keys();
    let mut reloader = Reloader {
        watcher: watcher.clone(),
        key_path: keys.node_path(node),
        key_text: None,
        published_path: keys.revoked_keys_path(),
        stored_path: state_directory.map(|directory| directory.join(REVOKED_KEYS_FILE)),
    };
    let identity = Arc::new(Identity::load(&reloader.key_path)?);
    reloader.update_revocations(&identity);
    let weak_identity = Arc::downgrade(&identity);
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(POLL_INTERVAL);
            let Some(identity) = weak_identity.upgrade() else { return };
            reloader.update_certificate(&identity);
            reloader.update_revocations(&identity);
        }
    });
    Ok(identity)
}

/// Reads a file with one fingerprint per line. A missing file has none.
pub fn read_revoked_keys(path: &Path) -> BTreeSet<String> {
    let bytes = fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).lines().filter(|line| is_fingerprint(line)).map(str::to_ascii_lowercase).collect()
}

/// Formats `keys` for [`read_revoked_keys`].
pub fn format_revoked_keys(keys: &BTreeSet<String>) -> String {
    keys.iter().map(|key| format!("{key}\n")).collect()
}

struct Reloader {
    watcher: ClusterFileWatcher,
    key_path: PathBuf,
    /// The contents of the key file at the last poll.
    key_text: Option<String>,
    published_path: PathBuf,
    stored_path: Option<PathBuf>,
}

impl Reloader {
    fn update_certificate(&mut self, identity: &Identity) {
        let text = fs::read_to_string(&self.key_path).unwrap_or_default();
        if self.key_text.replace(text.clone()).is_none_or(|previous| previous != text)
            && let Err(error) = Identity::from_pem(&text).and_then(|renewed| identity.replace_with(&renewed))
        {
            log::warn!("keeping the current certificate, because {} is unusable: {error}", self.key_path.display());
        }
    }

    fn update_revocations(&self, identity: &Identity) {
        let revocations = identity.revocations();
        revocations.extend(self.watcher.revocations().to_set());
        revocations.extend(read_revoked_keys(&self.published_path));
        let Some(path) = self.stored_path.as_ref().filter(|path| path.with_file_name("").is_dir()) else { return };
        let stored_keys = read_revoked_keys(path);
        revocations.extend(&stored_keys);
        let keys = revocations.to_set();
        if keys != stored_keys
            && let Err(error) = write_atomic(path, format_revoked_keys(&keys), MODE_PUBLIC)
        {
            warn_rate_limited!("cannot store the revoked keys: {error}");
        }
    }
}
