//! The identity and health of the machine's GPUs.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use super::machine_shm::get_machine_shm_path;
use crate::error::{Error, Status, require};

pub type Uuid = [u8; 16];

/// A GPU or a MIG instance.
#[derive(Clone)]
pub struct Device {
    /// The index of the GPU, or of a MIG instance's parent.
    pub gpu_index: usize,
    pub uuid: Uuid,
    pub name: String,
    pub memory_bytes: usize,
}

fn read_env_number(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok()
}

/// Returns the directory that the processes of a named machine share.
pub fn get_machine_directory() -> Option<&'static Path> {
    static DIRECTORY: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        let path = get_machine_shm_path(&format!("outboard-sim-{}", std::env::var("OUTBOARD_SIM_MACHINE").ok()?));
        // Workers run as different users, and both calls succeed only for the first.
        let _ = fs::create_dir(&path);
        let _ = fs::set_permissions(&path, fs::Permissions::from_mode(0o777));
        Some(path)
    });
    DIRECTORY.as_deref()
}

/// Whether the NVSwitches were ready when this process first asked.
pub fn is_fabric_ready() -> bool {
    static IS_READY: LazyLock<bool> =
        LazyLock::new(|| get_machine_directory().is_none_or(|directory| !directory.join("fabric-pending").exists()));
    *IS_READY
}

pub fn list_gpus() -> &'static [Device] {
    static GPUS: LazyLock<Vec<Device>> = LazyLock::new(|| {
        let salt = get_machine_directory().map_or(0, |directory| {
            let mut hasher = DefaultHasher::new();
            directory.file_name().hash(&mut hasher);
            hasher.finish()
        });
        let base_uuid = u128::from_be_bytes(*b"outboard-sim-gpu") ^ u128::from(salt) << 64;
        let create_gpu = |gpu_index| Device {
            gpu_index,
            uuid: (base_uuid ^ gpu_index as u128).to_be_bytes(),
            name: "Outboard simulated GPU".into(),
            memory_bytes: read_env_number("OUTBOARD_SIM_MEMORY").unwrap_or(80 << 10) << 20,
        };
        (0..read_env_number("OUTBOARD_SIM_GPUS").unwrap_or(1)).map(create_gpu).collect()
    });
    &GPUS
}

impl Device {
    pub fn is_mig_instance(&self) -> bool {
        self.uuid != list_gpus()[self.gpu_index].uuid
    }

    pub fn format_uuid(&self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid));
        let prefix = if self.is_mig_instance() { "MIG" } else { "GPU" };
        format!("{prefix}-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }

    pub fn pci_bus(&self) -> i32 {
        0x18 + i32::try_from(self.gpu_index).unwrap_or(0)
    }

    /// Whether `id`, of the form `[domain:]bus:device[.function]` with any zero padding, is this device's.
    pub fn has_pci_id(&self, id: &str) -> bool {
        let parts = id.strip_suffix(".0").unwrap_or(id).split(':');
        let numbers: Option<Vec<i32>> = parts.map(|part| i32::from_str_radix(part, 16).ok()).collect();
        matches!(numbers.as_deref(), Some(&[0, bus, 0] | &[bus, 0]) if bus == self.pci_bus())
    }

    /// Returns the text of the GPU's fault file, which is empty if no fault is injected.
    pub fn read_fault(&self) -> String {
        let path = get_machine_directory().map(|directory| directory.join(format!("fault-{}", self.gpu_index)));
        path.iter().flat_map(fs::read_to_string).collect::<String>().trim().to_owned()
    }

    /// Blocks while the injected fault is `hang`. Returns `lost_error` if it is `lost`.
    pub fn check_health(&self, lost_error: Error) -> Status {
        loop {
            match self.read_fault().as_str() {
                "hang" => std::thread::sleep(Duration::from_millis(10)),
                fault => return require(fault != "lost", lost_error),
            }
        }
    }
}
