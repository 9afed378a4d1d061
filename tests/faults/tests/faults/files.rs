//! The test's files, on a tmpfs in its mount namespace.

use std::{
    fs,
    path::{Path, PathBuf},
};

pub const TEST_DIRECTORY: &str = "/run/faults";
pub const DAEMON_LOG: &str = "daemon.log";

pub fn get_path(name: &str) -> PathBuf {
    Path::new(TEST_DIRECTORY).join(name)
}

/// Returns an empty string if the file does not exist.
pub fn read_file(name: &str) -> String {
    String::from_utf8_lossy(&fs::read(get_path(name)).unwrap_or_default()).into()
}

/// Writes a copy of the cluster file in which the server has `address`, and returns its path.
pub fn write_cluster_file(address: &str) -> PathBuf {
    let path = get_path(&format!("{address}.toml"));
    fs::write(&path, read_file("cluster.toml").replace("127.0.0.1", address)).unwrap();
    path
}

/// While this file exists, the modelled fabric fails every request of client `client_index`.
pub fn get_fabric_outage_path(client_index: u8) -> PathBuf {
    get_path(&format!("fabric-outage-{client_index}"))
}
