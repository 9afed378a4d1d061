//! Receives the files of a disk, for an import or a move. They become the VM's disk only once complete and verified.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use outboard_common::fs::{MODE_PRIVATE, rename_durably};
use outboard_config::Name;
use outboard_config::vm::Vm;
use outboard_dbus::vm_storage::{BASE_FILE, DISK_FILE, DISK_FILES, DiskFile};
use tempfile::TempDir;

use super::header::{ImageHeader, Qcow2Info, check_qcow2};
use super::lifecycle::ConfigStatus;
use super::ownership::Ownership;
use super::roots::Store;
use super::space::DiskSpace;
use crate::util::create_private_directory;

struct IncomingFile {
    file: File,
    size: u64,
    /// The end of the last write. The file is complete when this reaches `size`.
    position: u64,
}

/// The staged files are removed if this is dropped before [`Self::commit`].
pub struct DiskImport {
    pub vm: Name,
    store: Store,
    staging: TempDir,
    files: BTreeMap<String, IncomingFile>,
}

impl DiskImport {
    pub fn begin(store: Store, vm: Name, announced: &[DiskFile]) -> Result<Self> {
        require_no_disk(&store, &vm)?;
        let imports_path = store.roots[0].imports_path();
        create_private_directory(&imports_path)?;
        let allocated_bytes = announced.iter().map(|file| file.allocated_bytes).fold(0, u64::saturating_add);
        DiskSpace::measure(&imports_path)?.require(allocated_bytes)?;
        let (staging, mut files) = (TempDir::new_in(imports_path)?, BTreeMap::new());
        for DiskFile { name, size, .. } in announced {
            ensure!(DISK_FILES.contains(&name.as_str()), "{name:?} is not a disk file");
            let file = File::options().write(true).create_new(true).mode(MODE_PRIVATE).open(staging.path().join(name));
            let file = file.and_then(|file| file.set_len(*size).map(|()| file));
            let file = file.with_context(|| format!("cannot create the disk file {name} with {size} bytes"))?;
            files.insert(name.clone(), IncomingFile { file, size: *size, position: 0 });
        }
        for name in [DISK_FILE, BASE_FILE] {
            ensure!(files.contains_key(name), "the import lacks the file {name}");
        }
        Ok(Self { vm, store, staging, files })
    }

    /// Writes `bytes` at `offset` of the file `name`. Offsets must increase, and skipped ranges read as zeros.
    pub fn write(&mut self, name: &str, offset: u64, bytes: &[u8]) -> Result<()> {
        let incoming = self.files.get_mut(name).with_context(|| format!("the import has no file {name:?}"))?;
        let end = offset.saturating_add(bytes.len() as u64);
        ensure!(
            incoming.position <= offset && end <= incoming.size,
            "the write at {offset}..{end} of {name} is outside the remaining range {}..{}",
            incoming.position,
            incoming.size
        );
        if bytes.iter().any(|&byte| byte != 0) {
            DiskSpace::measure(self.staging.path())?.require(bytes.len() as u64)?;
            // Each chunk is flushed, because one flush at the end could exceed the D-Bus call timeout.
            let result = incoming.file.write_all_at(bytes, offset).and_then(|()| incoming.file.sync_data());
            result.with_context(|| format!("cannot write the disk file {name}"))?;
        }
        incoming.position = end;
        Ok(())
    }

    /// Verifies the files, and makes them the disk of `vm`.
    pub fn commit(self, vm: &Vm, config: ConfigStatus) -> Result<()> {
        for (name, IncomingFile { size, position, .. }) in &self.files {
            ensure!(position == size, "only {position} of the {size} bytes of {name} have arrived");
        }
        verify_disk(self.staging.path())?;
        require_no_disk(&self.store, &vm.name)?;
        let directory = self.store.roots[0].vm_directory(&vm.name);
        directory.delete_disk_files()?;
        directory.write_ownership(&Ownership::attached_to(vm, config.number))?;
        // The overlay is last in `DISK_FILES`, so the disk appears only when all its files are in place.
        for name in DISK_FILES.into_iter().filter(|&name| self.files.contains_key(name)) {
            rename_durably(self.staging.path().join(name), directory.0.join(name))?;
        }
        log::info!("imported the disk of {}", vm.name);
        self.store.attach_disk(vm, config)
    }
}

fn require_no_disk(store: &Store, vm: &Name) -> Result<()> {
    ensure!(
        !store.locate_vm(vm)?.has_disk()?,
        "the host already has a disk of {vm}; delete it first with `outboard vm delete {vm}`"
    );
    Ok(())
}

/// QEMU opens a disk as root, so the overlay must refer to no file of the host other than its own base.
fn verify_disk(directory: &Path) -> Result<()> {
    let (disk_path, base_path) = (directory.join(DISK_FILE), directory.join(BASE_FILE));
    let base = ImageHeader::read_standalone(&base_path).with_context(|| format!("{BASE_FILE} cannot be used"))?;
    ImageHeader::read_overlay(&disk_path).with_context(|| format!("{DISK_FILE} cannot be used"))?;
    let info = Qcow2Info::read(&disk_path)?;
    ensure!(
        info.backing_filename == BASE_FILE && info.backing_filename_format == base.format,
        "{DISK_FILE} has the backing file {:?} in the format {:?}, expected {BASE_FILE:?} in the format {:?}",
        info.backing_filename,
        info.backing_filename_format,
        base.format
    );
    if base.format == "qcow2" {
        check_qcow2(&base_path).with_context(|| format!("{BASE_FILE} is damaged"))?;
    }
    check_qcow2(&disk_path).with_context(|| format!("{DISK_FILE} is damaged"))
}
