//! The directory that holds one VM's persistent state.
//!
//! The disk is a qcow2 overlay on `base`, a hard link to the image. Creating a disk therefore copies nothing, and the
//! disk keeps its base if the image is later replaced or deleted.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use outboard_common::fs::{MODE_PRIVATE, rename_durably, write_atomic};
use outboard_config::vm::{Firmware, Vm};
use outboard_dbus::vm_storage::{BASE_FILE, DISK_FILE, DISK_FILES, UEFI_VARIABLES_FILE};

use super::header::{ImageHeader, QEMU_IMG};
use super::images::Images;
use super::ownership::Ownership;
use crate::qemu::UEFI_VARIABLES_TEMPLATE;
use crate::util::{create_private_directory, ignore_not_found, read_json, run_tool, write_json};

const IDENTITY_FILE: &str = "tenant.pem";
const USER_DATA_FILE: &str = "user-data";
const OWNERSHIP_FILE: &str = "ownership.json";
const STOPPED_MARKER: &str = "stopped";

#[derive(Clone)]
pub struct VmDirectory(pub PathBuf);

/// The provisioned data of a VM, limited to what its entry requires.
pub struct Secrets {
    pub identity: Option<String>,
    pub user_data: Vec<u8>,
}

impl VmDirectory {
    pub fn disk_path(&self) -> PathBuf {
        self.0.join(DISK_FILE)
    }

    pub fn base_path(&self) -> PathBuf {
        self.0.join(BASE_FILE)
    }

    pub fn uefi_variables_path(&self) -> PathBuf {
        self.0.join(UEFI_VARIABLES_FILE)
    }

    /// An I/O error is not treated as an absent disk, which would get the VM a new one.
    pub fn has_disk(&self) -> Result<bool> {
        let path = self.disk_path();
        path.try_exists().with_context(|| format!("cannot access {}", path.display()))
    }

    /// Durably replaces the file `name` with `contents`, or removes the file if `contents` is `None`.
    fn set_file(&self, name: &str, contents: Option<&[u8]>) -> Result<()> {
        let path = self.0.join(name);
        create_private_directory(&self.0)?;
        let Some(contents) = contents else {
            let removed = ignore_not_found(fs::remove_file(&path)).and_then(|()| File::open(&self.0)?.sync_all());
            return removed.with_context(|| format!("cannot remove {}", path.display()));
        };
        Ok(write_atomic(path, contents, MODE_PRIVATE)?)
    }

    pub fn is_stopped(&self) -> bool {
        self.0.join(STOPPED_MARKER).exists()
    }

    pub fn set_stopped(&self, stopped: bool) -> Result<()> {
        self.set_file(STOPPED_MARKER, stopped.then_some(b""))
    }

    /// Writes the user data first, because the VM may start as soon as its identity exists.
    pub fn write_secrets(&self, identity: &str, user_data: &[u8]) -> Result<()> {
        self.set_file(USER_DATA_FILE, Some(user_data).filter(|data| !data.is_empty()))?;
        self.set_file(IDENTITY_FILE, Some(identity.as_bytes()).filter(|text| !text.is_empty()))
    }

    pub fn read_secrets(&self, vm: &Vm) -> Result<Secrets> {
        let missing = |item| format!("the host lacks the VM's {item}; run `outboard vm start {}`", vm.name);
        let mut secrets = Secrets { identity: None, user_data: Vec::new() };
        if !vm.gpus.is_empty() {
            secrets.identity =
                Some(fs::read_to_string(self.0.join(IDENTITY_FILE)).ok().with_context(|| missing("identity"))?);
        }
        if vm.user_data.is_some() {
            secrets.user_data = fs::read(self.0.join(USER_DATA_FILE)).ok().with_context(|| missing("user data"))?;
        }
        Ok(secrets)
    }

    pub(super) fn read_ownership(&self) -> Result<Option<Ownership>> {
        read_json(&self.0.join(OWNERSHIP_FILE))
    }

    pub(super) fn write_ownership(&self, ownership: &Ownership) -> Result<()> {
        write_json(&self.0.join(OWNERSHIP_FILE), ownership)
    }

    /// Records `vm` as the owner if there is no record, so that its secrets are deleted when it is replaced.
    pub fn claim_if_unowned(&self, vm: &Vm) -> Result<()> {
        create_private_directory(&self.0)?;
        if self.read_ownership()?.is_some() { Ok(()) } else { self.write_ownership(&Ownership::attached_to(vm, None)) }
    }

    /// Updates the ownership record for a confirmed config, in which this host's entry of the same name is `vm`.
    pub(super) fn update_ownership(&self, vm: Option<&Vm>, config_number: Option<u64>) -> Result<()> {
        let (has_disk, previous) = (self.has_disk()?, self.read_ownership()?);
        if previous.as_ref().is_some_and(|previous| previous.supersedes_config(config_number)) {
            return Ok(());
        }
        let ownership = Ownership::derive(previous.as_ref(), vm, config_number);
        // A later VM of the same name must not inherit anything.
        if ownership == Ownership::Detached && previous != Some(Ownership::Detached) {
            log::info!("detaching {}, whose VM was removed or replaced", self.0.display());
            self.write_secrets("", b"")?;
            if !has_disk {
                self.set_stopped(false)?;
            }
        }
        match vm {
            Some(vm) if !has_disk => self.write_ownership(&Ownership::attached_to(vm, config_number)),
            _ => self.write_ownership(&ownership),
        }
    }

    pub(super) fn create_disk(&self, vm: &Vm, images: &Images) -> Result<()> {
        // An interrupted deletion or import may have left files of another disk.
        self.delete_disk_files()?;
        let temp_path = self.0.join("disk.draft");
        let header = images.link_base(vm, &self.base_path())?;
        let size = header.virtual_size.max(vm.disk.bytes()).to_string();
        let options = ["create", "-q", "-f", "qcow2", "-b", BASE_FILE, "-F", header.format];
        run_tool(Command::new(QEMU_IMG).args(options).arg(&temp_path).arg(size), &[])?;
        log::info!("created {}'s disk from {}", vm.name, vm.image.name);
        Ok(rename_durably(temp_path, self.disk_path())?)
    }

    /// Grows the disk to the configured size, and creates the UEFI variables if `vm` needs them.
    pub(super) fn apply_disk_settings(&self, vm: &Vm) -> Result<()> {
        let disk = self.disk_path();
        if ImageHeader::read(&disk)?.virtual_size < vm.disk.bytes() {
            let size = vm.disk.bytes().to_string();
            run_tool(Command::new(QEMU_IMG).args(["resize", "-q", "-f", "qcow2"]).arg(&disk).arg(size), &[])?;
        }
        if vm.firmware == Firmware::Uefi && !self.uefi_variables_path().exists() {
            let template = fs::read(UEFI_VARIABLES_TEMPLATE).context("the host's image lacks OVMF")?;
            self.set_file(UEFI_VARIABLES_FILE, Some(&template))?;
        }
        Ok(())
    }

    /// Returns a warning if the disk is larger than `vm.disk`, unless the size of its image accounts for that.
    pub fn check_disk_size(&self, vm: &Vm) -> Result<Option<String>> {
        let actual = ImageHeader::read(&self.disk_path())?.virtual_size;
        // qemu-img rounds the size of an overlay up to whole sectors.
        let image_size = ImageHeader::read(&self.base_path())?.virtual_size.next_multiple_of(512);
        Ok((actual > vm.disk.bytes().max(image_size)).then(|| {
            format!(
                "`disk` is {}, but the disk has {} MiB and cannot shrink; restore `disk`, or run `outboard vm reset {}`",
                vm.disk,
                actual >> 20,
                vm.name
            )
        }))
    }

    /// Removes the overlay before its base, so that an interruption never leaves a disk that cannot be opened.
    pub(super) fn delete_disk_files(&self) -> Result<()> {
        DISK_FILES.iter().rev().try_for_each(|name| self.set_file(name, None))
    }

    pub(super) fn delete(&self) -> Result<()> {
        self.delete_disk_files()?;
        fs::remove_dir_all(&self.0).with_context(|| format!("cannot remove {}", self.0.display()))
    }
}
