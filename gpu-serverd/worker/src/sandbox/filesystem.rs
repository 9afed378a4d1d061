//! Restricts file access with Landlock.

use std::path::PathBuf;

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, Scope, path_beneath_rules,
};

const DRIVER_DEVICES: &[&str] = &["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-caps"];
const READABLE_PATHS: &[&str] =
    &["/etc/ld.so.cache", "/lib", "/lib64", "/sys", "/usr/lib", "/usr/lib64", "/usr/share/nvidia"];
/// The driver names its threads through `/proc`, and stores interprocess events in `/dev/shm`.
const WRITABLE_PATHS: &[&str] = &["/dev/null", "/dev/shm", "/dev/urandom", "/dev/zero", "/proc"];

/// Allows the driver's control devices, the GPUs in `gpu_minors` (all, if it is empty), and RDMA verbs devices but not
/// RDMA management devices. The driver skips a GPU whose device file it cannot open.
fn is_device_allowed(path: &str, gpu_minors: &[u32]) -> bool {
    let minor = path.strip_prefix("/dev/nvidia").and_then(|suffix| suffix.parse().ok());
    minor.is_some_and(|minor| gpu_minors.is_empty() || gpu_minors.contains(&minor))
        || DRIVER_DEVICES.contains(&path)
        || path.starts_with("/dev/infiniband/uverbs")
}

pub fn list_allowed_devices(gpu_minors: &[u32]) -> Vec<PathBuf> {
    ["/dev", "/dev/infiniband"]
        .into_iter()
        .flat_map(|directory| std::fs::read_dir(directory).into_iter().flatten())
        .filter_map(|entry| Some(entry.ok()?.path()))
        .filter(|path| is_device_allowed(&path.to_string_lossy(), gpu_minors))
        .collect()
}

/// The rules apply to the files that the paths name now, and to the file systems that are mounted below them.
pub fn build_ruleset(devices: &[PathBuf], driver_directory: Option<PathBuf>) -> anyhow::Result<RulesetCreated> {
    let abi = ABI::V6;
    let readable = READABLE_PATHS.iter().map(PathBuf::from).chain(driver_directory);
    let writable = WRITABLE_PATHS.iter().map(PathBuf::from).chain(devices.to_vec());
    Ok(Ruleset::default()
        .handle_access(AccessFs::from_all(abi))?
        .scope(Scope::from_all(abi))?
        .create()?
        .add_rules(path_beneath_rules(readable, AccessFs::from_read(abi)))?
        .add_rules(path_beneath_rules(writable, AccessFs::from_all(abi)))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_assigned_gpus_are_allowed() {
        let names = [
            "nvidia0",
            "nvidia1",
            "nvidia10",
            "nvidiactl",
            "nvidia-uvm-tools",
            "nvidia-modeset",
            "infiniband/uverbs0",
            "infiniband/umad0",
        ];
        let allowed = names.iter().filter(|name| is_device_allowed(&format!("/dev/{name}"), &[1]));
        assert!(allowed.eq(&["nvidia1", "nvidiactl", "infiniband/uverbs0"]));
    }
}
