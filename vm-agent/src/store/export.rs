//! Reads the files of a stopped VM's disk, for an export or a move.

use std::fs::File;
use std::io::ErrorKind;

use anyhow::{Context, Result, ensure};
use outboard_common::sparse::read_next_data;
use outboard_dbus::vm_storage::{CHUNK_BYTES, DISK_FILES, DiskFile};

use super::vm_directory::VmDirectory;

impl VmDirectory {
    pub fn list_disk_files(&self) -> Result<Vec<DiskFile>> {
        let mut files = Vec::new();
        for name in DISK_FILES {
            match self.0.join(name).metadata() {
                Ok(metadata) => files.push(DiskFile::from_metadata(name, &metadata)),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error).with_context(|| format!("cannot read the disk file {name}")),
            }
        }
        Ok(files)
    }

    /// Returns the first allocated bytes at or after `offset` in the file `name`, with their offset. Fails if the file
    /// has been modified since [`Self::list_disk_files`] reported `version`.
    pub fn read_disk_file(&self, name: &str, version: u64, offset: u64) -> Result<(u64, Vec<u8>)> {
        ensure!(DISK_FILES.contains(&name), "{name:?} is not a disk file");
        let file = File::open(self.0.join(name)).with_context(|| format!("cannot read the disk file {name}"))?;
        ensure!(
            DiskFile::from_metadata(name, &file.metadata()?).version == version,
            "the disk changed during the copy; keep the VM stopped and try again"
        );
        read_next_data(&file, offset, CHUNK_BYTES).with_context(|| format!("cannot read the disk file {name}"))
    }
}
