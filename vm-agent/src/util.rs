//! Helpers for blocking work, files, external tools and netlink.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use outboard_common::fs::{MODE_PRIVATE, write_if_changed};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Runs `work` on the runtime's thread pool for blocking calls.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Treats the removal of a path that does not exist as a success.
pub fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Creates `path` and its missing parents with mode 0700.
pub fn create_private_directory(path: &Path) -> Result<()> {
    let result = DirBuilder::new().recursive(true).mode(0o700).create(path);
    result.with_context(|| format!("cannot create the directory {}", path.display()))
}

/// Runs `command` and returns its standard output. An exit code in `accepted_codes` also counts as a success.
pub fn run_tool(command: &mut Command, accepted_codes: &[i32]) -> Result<Vec<u8>> {
    let program = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success() || output.status.code().is_some_and(|code| accepted_codes.contains(&code)),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).lines().next_back().unwrap_or_default()
    );
    Ok(output.stdout)
}

/// Returns the sorted entries of `directory` whose names parse as `T`. A missing directory has none.
pub fn list_names<T: FromStr>(directory: &Path) -> Result<Vec<T>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        result => result.and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect()),
    };
    let mut names: Vec<OsString> = entries.with_context(|| format!("cannot list {}", directory.display()))?;
    names.sort();
    Ok(names.iter().filter_map(|name| name.to_str()?.parse().ok()).collect())
}

/// Returns `None` if `path` does not exist.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let result = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    result.map(Some).with_context(|| format!("cannot read {}", path.display()))
}

/// Durably replaces `path` unless it already holds `value`, and creates its directory if necessary.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    path.parent().map(create_private_directory).transpose()?;
    Ok(write_if_changed(path, serde_json::to_vec(value)?, MODE_PRIVATE)?)
}

pub fn connect_netlink() -> Result<rtnetlink::Handle> {
    let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
    tokio::spawn(connection);
    Ok(handle)
}
