//! Paths and attribute readers for sysfs.
//!
//! Devices can appear and disappear during a scan, so the readers treat any unreadable file as absent.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

pub fn pci_directory(root: &Path, pci_address: &str) -> PathBuf {
    root.join("sys/bus/pci/devices").join(pci_address)
}

/// Returns the directory of the RDMA device `device`.
pub(crate) fn get_device_directory(root: &Path, device: &str) -> PathBuf {
    root.join("sys/class/infiniband").join(device)
}

pub fn read_text(path: PathBuf) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

pub fn read_value<T: FromStr>(path: PathBuf) -> Option<T> {
    read_text(path)?.parse().ok()
}

pub fn read_hex(path: PathBuf) -> Option<u32> {
    u32::from_str_radix(read_text(path)?.strip_prefix("0x")?, 16).ok()
}

/// Returns the sorted names of the entries in `directory`.
pub fn list_directory(directory: PathBuf) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// Returns the last path component of the target of the symbolic link `link`.
pub fn read_link_name(link: PathBuf) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_str()?.to_owned())
}
