//! The state directory of a simulated machine.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

/// Starts with MIG disabled on every GPU.
pub struct SimulatedMachine {
    pub name: String,
}

impl SimulatedMachine {
    pub fn new(test_name: &str) -> Self {
        let machine = Self { name: format!("mig-{test_name}-{}", std::process::id()) };
        let _ = fs::remove_dir_all(machine.directory());
        machine
    }

    pub fn directory(&self) -> PathBuf {
        format!("/dev/shm/outboard-sim-{}", self.name).into()
    }

    /// Writes one of the files that inject a fault.
    pub fn write_file(&self, name: &str, text: &str) {
        fs::create_dir_all(self.directory()).unwrap();
        // Workers run as other users.
        fs::set_permissions(self.directory(), fs::Permissions::from_mode(0o777)).unwrap();
        fs::write(self.directory().join(name), text).unwrap();
    }

    /// Returns the simulator's record of the GPU's instances, or `None` while MIG is disabled.
    pub fn read_mig_state(&self, gpu_index: u16) -> Option<String> {
        fs::read_to_string(self.directory().join(format!("mig-{gpu_index}"))).ok()
    }
}

impl Drop for SimulatedMachine {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.directory());
    }
}
