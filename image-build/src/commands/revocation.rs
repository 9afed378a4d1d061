//! Refusing to use a key that the cluster file revokes.

use std::path::Path;

use anyhow::{Result, ensure};
use outboard_config::ClusterFile;
use outboard_identity::Certificate;

/// Fails if `file` revokes the key at `key_path`. The error message ends with `remedy`.
pub fn check_not_revoked(file: &ClusterFile, key_path: &Path, remedy: &str) -> Result<()> {
    let is_revoked = file.config.is_revoked(&Certificate::load(key_path)?.fingerprint);
    ensure!(!is_revoked, "{} is revoked in {}; {remedy}", key_path.display(), file.path.display());
    Ok(())
}
