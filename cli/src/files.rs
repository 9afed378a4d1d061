//! Temporary directories, and replacing the operator's files.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, Result};
use outboard_common::fs::AtomicFile;
use tempfile::TempDir;

/// Creates a temporary directory with mode 0700, whatever the umask.
pub fn create_private_temp_dir() -> Result<TempDir> {
    let directory = tempfile::Builder::new().prefix("outboard-").permissions(Permissions::from_mode(0o700)).tempdir();
    directory.context("cannot create a temporary directory; set TMPDIR to a writable directory")
}

/// Atomically replaces the contents of the existing file that `path` resolves to, keeping its owner and mode.
pub fn replace_contents(path: &Path, contents: &str) -> Result<()> {
    let write_error = || format!("cannot write {}", path.display());
    let path = path.canonicalize().with_context(write_error)?;
    let metadata = path.metadata().with_context(write_error)?;
    let mut file = AtomicFile::create(&path, metadata.mode() & 0o777)?;
    fchown(file.as_file(), Some(metadata.uid()), Some(metadata.gid())).with_context(write_error)?;
    file.write_all(contents.as_bytes())?;
    Ok(file.commit()?)
}
