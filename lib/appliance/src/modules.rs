//! Loading kernel modules without udev. kmod resolves aliases, dependencies and options.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs, io,
    path::PathBuf,
    process::{Command, Stdio},
};

use crate::paths;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {}", paths::MODPROBE)]
    Run(#[source] io::Error),
    #[error("cannot load the module {name}: {reason}")]
    Load { name: String, reason: String },
}

fn list_directory(dir: PathBuf) -> impl Iterator<Item = PathBuf> {
    // Devices can disappear during the scan, so unreadable entries are skipped.
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Returns the module aliases of the devices that are present on any bus.
pub fn list_device_aliases() -> BTreeSet<String> {
    list_directory("/sys/bus".into())
        .flat_map(|bus| list_directory(bus.join("devices")))
        // All processors share one alias, which selects KVM and the memory controllers' drivers.
        .chain(["/sys/devices/system/cpu".into()])
        .filter_map(|device| fs::read_to_string(device.join("modalias")).ok())
        .map(|alias| alias.trim().to_owned())
        .filter(|alias| !alias.is_empty())
        .collect()
}

/// Returns the modules that this image loads on any hardware.
pub fn read_configured_modules() -> Vec<String> {
    fs::read_to_string(paths::MODULES).unwrap_or_default().lines().map(str::to_owned).collect()
}

fn create_modprobe_command() -> Command {
    let mut command = Command::new(paths::MODPROBE);
    command.stdin(Stdio::null());
    command
}

/// Loads the image's modules for `names`, which may be aliases. Most aliases have no driver, and some drivers reject
/// the hardware, so neither case is an error.
pub fn load_available(names: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<(), Error> {
    let mut names = names.into_iter().peekable();
    if names.peek().is_some() {
        create_modprobe_command()
            .args(["--all", "--quiet", "--use-blacklist", "--"])
            .args(names)
            .status()
            .map_err(Error::Run)?;
    }
    Ok(())
}

/// Loads the module `name`, and fails if it cannot be loaded.
pub fn load_required(name: &str) -> Result<(), Error> {
    let output = create_modprobe_command().args(["--", name]).output().map_err(Error::Run)?;
    if output.status.success() {
        return Ok(());
    }
    Err(Error::Load { name: name.to_owned(), reason: String::from_utf8_lossy(&output.stderr).trim().to_owned() })
}
