//! JSON state files with a format number.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Result, ensure};
use outboard_common::fs::{MODE_PRIVATE, write_if_changed};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// Returns the default value if `path` is missing or unusable, because a node must start whatever its disk holds.
pub(crate) fn load_or_default<T: DeserializeOwned + Default>(path: &Path) -> T {
    let load = || {
        let Versioned { format, content } = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(T::default()),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        ensure!(format == FORMAT, "the file has format {format}, and this release reads format {FORMAT}");
        Ok(content)
    };
    load().inspect_err(|error| log::warn!("ignoring {}: {error:#}", path.display())).unwrap_or_default()
}

pub(crate) fn save(path: &Path, content: &impl Serialize) -> Result<()> {
    Ok(write_if_changed(path, serde_json::to_vec(&Versioned { format: FORMAT, content })?, MODE_PRIVATE)?)
}

pub(crate) fn save_or_warn(path: &Path, content: &impl Serialize) {
    if let Err(error) = save(path, content) {
        log::warn!("{error:#}");
    }
}
