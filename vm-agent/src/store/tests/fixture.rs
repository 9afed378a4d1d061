//! A host with a data disk and a state partition.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use outboard_config::vm::Vm;
use outboard_dbus::vm_storage::file_system;
use tempfile::TempDir;

use crate::store::header::QEMU_IMG;
use crate::store::lifecycle::ConfigStatus;
use crate::store::roots::{Root, Store};
use crate::store::uploads::ImageUpload;
use crate::util::run_tool;

/// Returns a 1 MiB raw image that is filled with `fill`.
pub fn create_raw_image(fill: u8) -> Vec<u8> {
    let mut image = vec![fill; 1 << 20];
    image[510..512].copy_from_slice(&[0x55, 0xaa]);
    image
}

pub struct TestHost {
    directory: TempDir,
    pub store: Store,
}

impl TestHost {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let roots = [("data", file_system::DATA_DISK), ("state", file_system::STATE_PARTITION)];
        let roots = roots.map(|(name, file_system)| Root { path: directory.path().join(name), file_system });
        roots.iter().for_each(|root| root.initialize().unwrap());
        Self { directory, store: Store { roots: roots.into(), state_fault: None, metadata_lock: Default::default() } }
    }

    /// Returns a host on which `vm` has been started from an image filled with `fill`.
    pub fn with_disk(vm: &Vm, fill: u8) -> Self {
        let host = Self::new();
        host.push_image(&create_raw_image(fill)).unwrap();
        host.start(vm).unwrap();
        host
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.directory.path().join(relative)
    }

    /// Uploads `bytes` as the image `a`.
    pub fn push_image(&self, bytes: &[u8]) -> Result<()> {
        let mut upload = ImageUpload::begin(self.store.images(), "a".parse()?, bytes.len() as u64)?;
        bytes.chunks(100_000).try_for_each(|chunk| upload.append(chunk))?;
        upload.commit()
    }

    /// Performs the storage steps of a VM's start, in a cluster with no other host.
    pub fn start(&self, vm: &Vm) -> Result<()> {
        self.store.check_disk(vm, ConfigStatus::default())?;
        self.store.prepare_disk(vm, ConfigStatus::default())
    }

    /// Records a confirmed config with `vms`, as the node `h`.
    pub fn apply(&self, vms: &[&Vm]) {
        let vms: Vec<_> = vms.iter().copied().cloned().collect();
        self.store.record_config(&vms, &"h".parse().unwrap(), None).unwrap();
    }

    pub fn run_qemu_img(&self, arguments: &str) {
        run_tool(Command::new(QEMU_IMG).current_dir(&self.directory).args(arguments.split(' ')), &[]).unwrap();
    }

    /// Returns the first byte that the guest of `vm` would read.
    pub fn read_first_byte(&self, vm: &Vm) -> u8 {
        let disk = self.store.require_disk(&vm.name).unwrap().disk_path();
        self.run_qemu_img(&format!("dd if={} of=sector count=1", disk.display()));
        fs::read(self.path("sector")).unwrap()[0]
    }

    /// Overwrites the start of the disk of `vm` with `fill`, as its guest would.
    pub fn write_disk(&self, vm: &Vm, fill: u8) {
        let disk = self.store.require_disk(&vm.name).unwrap().disk_path();
        fs::write(self.path("written"), create_raw_image(fill)).unwrap();
        self.run_qemu_img(&format!("convert -n -f raw -O qcow2 written {}", disk.display()));
    }
}
