//! Errors of reading an upgrade file and of installing it.

use std::{
    io,
    path::{Path, PathBuf},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("unrecognized upgrade file format; create the file with `image-build upgrade`")]
    Format,
    #[error("the upgrade's {part} has {size} bytes, which exceeds the limit of {limit}")]
    TooLarge { part: &'static str, size: u64, limit: u64 },
    #[error("the upgrade's {0} is corrupt or incomplete; copy or build the file again")]
    Corrupt(&'static str),
    #[error("this node is already running that image")]
    AlreadyRunning,
    #[error("the running image is in its trial boot, and the other slot is its fallback; confirm the image or reboot")]
    TrialInProgress,
    #[error("the EFI partition has no boot entry for the running image; flash the node again")]
    NoBootEntry,
    #[error("slot {slot} does not hold image {image}; see `outboard upgrade --list`")]
    ImageMismatch { slot: &'static str, image: String },
}

/// Returns a function for `map_err` that adds `action` and `path` to an I/O error.
pub fn wrap_io_error(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, path: path.to_owned(), source }
}
