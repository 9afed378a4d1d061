//! Receives a base image in chunks.

use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use outboard_config::vm::ImageName;
use tempfile::NamedTempFile;

use super::images::Images;
use super::space::DiskSpace;

/// The partial image is removed if this is dropped before [`Self::commit`].
pub struct ImageUpload {
    images: Images,
    name: ImageName,
    temp_file: NamedTempFile,
    size: u64,
    written: u64,
}

impl ImageUpload {
    pub fn begin(images: Images, name: ImageName, size: u64) -> Result<Self> {
        let temp_file = images.create_temp_file(size)?;
        temp_file.as_file().set_len(size)?;
        Ok(Self { images, name, temp_file, size, written: 0 })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let end = self.written + bytes.len() as u64;
        ensure!(end <= self.size, "{} is longer than the {} bytes that were announced", self.name, self.size);
        // Raw images are mostly zeros, which are stored as holes.
        if bytes.iter().any(|&byte| byte != 0) {
            // Guests and other uploads may have used the space since the upload began.
            DiskSpace::measure(&self.images.0)?.require(bytes.len() as u64)?;
            let file = self.temp_file.as_file();
            // Each chunk is flushed, because one flush at the end could exceed the D-Bus call timeout.
            let result = file.write_all_at(bytes, self.written).and_then(|()| file.sync_data());
            result.with_context(|| format!("cannot write {}", self.name))?;
        }
        self.written = end;
        Ok(())
    }

    pub fn commit(self) -> Result<()> {
        let Self { images, name, temp_file, size, written } = self;
        ensure!(written == size, "only {written} of {name}'s {size} bytes have arrived");
        images.commit(&temp_file, &name).inspect(|()| log::info!("received the image {name}"))
    }
}
