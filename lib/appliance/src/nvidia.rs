//! Initializes NVIDIA's driver on a node with no udev. The driver registers no device with devtmpfs, so this module
//! creates its device files from the numbers that it publishes under `/proc`.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    sys::stat::{Mode, SFlag, makedev, mknod},
};

use crate::{modules, paths};

const GPU_MAJOR: u64 = 195;
const CONTROL_MINOR: u64 = 255;
const NVSWITCH_CONTROL_MINOR: u64 = 255;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("NVIDIA's driver did not start; see the NVRM lines in the kernel's log")]
    Load(#[from] modules::Error),
    #[error("cannot create {}", .0.display())]
    Create(PathBuf, #[source] io::Error),
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct DeviceFile {
    /// Relative to `/dev`.
    name: String,
    major: u64,
    minor: u64,
    mode: u32,
}

/// Loads the driver and creates its device files. Does nothing in an image without it. Call it again after changing
/// the MIG layout, since each instance has files of its own.
pub fn prepare_driver() -> Result<(), Error> {
    if !Path::new(paths::NVIDIA_VERSION).exists() {
        return Ok(());
    }
    modules::load_required("nvidia")?;
    modules::load_required("nvidia_uvm")?;
    list_device_files(Path::new("/proc")).iter().try_for_each(|file| {
        let path = Path::new("/dev").join(&file.name);
        create_device_file(&path, file).map_err(|error| Error::Create(path, error))
    })
}

fn create_device_file(path: &Path, file: &DeviceFile) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    match mknod(path, SFlag::S_IFCHR, Mode::empty(), makedev(file.major, file.minor)) {
        Ok(()) | Err(Errno::EEXIST) => fs::set_permissions(path, Permissions::from_mode(file.mode)),
        Err(errno) => Err(errno.into()),
    }
}

/// Workers run unprivileged, so everyone may open the files that CUDA uses. Each worker's sandbox restricts it to its
/// own GPUs.
fn list_device_files(proc: &Path) -> Vec<DeviceFile> {
    let devices = fs::read_to_string(proc.join("devices")).unwrap_or_default();
    let major = |driver: &str| {
        devices.lines().filter_map(|line| line.trim().split_once(' ')).find(|entry| entry.1 == driver)?.0.parse().ok()
    };
    let mut files = Vec::new();
    let mut add = |name: String, major: Option<u64>, minor, mode| {
        files.extend(major.map(|major| DeviceFile { name, major, minor, mode }));
    };

    add("nvidiactl".into(), Some(GPU_MAJOR), CONTROL_MINOR, 0o666);
    for text in read_files_recursively(&proc.join("driver/nvidia/gpus"), &|name| name == "information") {
        if let Some(minor) = parse_field(&text, "Device Minor") {
            add(format!("nvidia{minor}"), Some(GPU_MAJOR), minor, 0o666);
        }
    }
    add("nvidia-uvm".into(), major("nvidia-uvm"), 0, 0o666);
    add("nvidia-uvm-tools".into(), major("nvidia-uvm"), 1, 0o666);
    add("nvidia-nvlink".into(), major("nvidia-nvlink"), 0, 0o666);

    let switch_count = fs::read_dir(proc.join("driver/nvidia-nvswitch/devices")).map_or(0, Iterator::count) as u64;
    add("nvidia-nvswitchctl".into(), major("nvidia-nvswitch"), NVSWITCH_CONTROL_MINOR, 0o666);
    for minor in 0..switch_count {
        add(format!("nvidia-nvswitch{minor}"), major("nvidia-nvswitch"), minor, 0o666);
    }

    for dir in ["driver/nvidia/capabilities", "driver/nvidia-nvlink/capabilities"] {
        for text in read_files_recursively(&proc.join(dir), &|_| true) {
            let mode = parse_field(&text, "DeviceFileMode").and_then(|mode| u32::try_from(mode).ok());
            if let Some((minor, mode)) = parse_field(&text, "DeviceFileMinor").zip(mode) {
                add(format!("nvidia-caps/nvidia-cap{minor}"), major("nvidia-caps"), minor, mode & 0o666);
            }
        }
    }
    files.sort();
    files
}

fn parse_field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?.trim().parse().ok()
}

fn read_files_recursively(dir: &Path, name_filter: &dyn Fn(&str) -> bool) -> Vec<String> {
    let mut texts = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.path().is_dir() {
            texts.extend(read_files_recursively(&entry.path(), name_filter));
        } else if entry.file_name().to_str().is_some_and(name_filter) {
            texts.extend(fs::read_to_string(entry.path()));
        }
    }
    texts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_gpu_switch_and_mig_devices() {
        let proc = tempfile::tempdir().unwrap();
        let devices = "Character devices:\n  1 mem\n195 nvidia\n237 nvidia-uvm\n238 nvidia-nvswitch\n240 nvidia-caps\n";
        for (path, text) in [
            ("devices", devices),
            ("driver/nvidia/gpus/0000:17:00.0/information", "Model: \t\t NVIDIA H100\nDevice Minor: \t 0\n"),
            ("driver/nvidia/gpus/0000:2a:00.0/information", "Model: \t\t NVIDIA H100\nDevice Minor: \t 3\n"),
            ("driver/nvidia-nvswitch/devices/0000:07:00.0/information", ""),
            ("driver/nvidia/capabilities/mig/config", "DeviceFileMinor: 1\nDeviceFileMode: 256\n"),
            ("driver/nvidia/capabilities/gpu0/mig/gi1/access", "DeviceFileMinor: 12\nDeviceFileMode: 292\n"),
        ] {
            let path = proc.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let files: Vec<_> = list_device_files(proc.path())
            .iter()
            .map(|f| format!("{} {}:{} {:o}", f.name, f.major, f.minor, f.mode))
            .collect();
        let expected = [
            "nvidia-caps/nvidia-cap1 240:1 400",
            "nvidia-caps/nvidia-cap12 240:12 444",
            "nvidia-nvswitch0 238:0 666",
            "nvidia-nvswitchctl 238:255 666",
            "nvidia-uvm 237:0 666",
            "nvidia-uvm-tools 237:1 666",
            "nvidia0 195:0 666",
            "nvidia3 195:3 666",
            "nvidiactl 195:255 666",
        ];
        assert_eq!(files, expected);
    }
}
