//! Keeps VM disks from filling the state partition, which the node's services and upgrades also need.
//!
//! Guests whose disks are on that partition are paused while its free space is below [`STATE_RESERVE_BYTES`]. A fast
//! writer can exhaust that margin between two polls, so the agent also holds preallocated space in a [`ReserveFile`].

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::fcntl::posix_fallocate;
use nix::sys::statvfs::statvfs;

use crate::util::ignore_not_found;

/// Guests are paused while the state partition has less free space than this.
pub const STATE_RESERVE_BYTES: u64 = 128 << 20;
/// The lower limit for a guest that is shutting down, which must be able to flush its file systems.
pub const SHUTDOWN_RESERVE_BYTES: u64 = 32 << 20;
/// Free space that images, imports and snapshots may not use on any file system, because running guests need it.
const TRANSFER_RESERVE_BYTES: u64 = 256 << 20;
const RESERVE_FILE_BYTES: u32 = 64 << 20;
/// The number of consecutive updates with low space after which the guests are known to be paused.
const UPDATES_BEFORE_RELEASE: u32 = 3;

pub struct DiskSpace {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl DiskSpace {
    /// Measures the file system that contains `path`.
    pub fn measure(path: &Path) -> Result<Self> {
        let stats = statvfs(path).with_context(|| format!("cannot measure the file system of {}", path.display()))?;
        let block_size = stats.fragment_size();
        Ok(Self { total_bytes: stats.blocks() * block_size, free_bytes: stats.blocks_available() * block_size })
    }

    /// Returns the space that an image, an import or a snapshot may use.
    pub fn transfer_limit(&self) -> u64 {
        self.free_bytes.saturating_sub(TRANSFER_RESERVE_BYTES)
    }

    pub fn require(&self, size: u64) -> Result<()> {
        ensure!(
            size <= self.transfer_limit(),
            "insufficient space: {} MiB needed, {} MiB available; `outboard vm disks` and `outboard image list` show \
             what can be deleted",
            size.div_ceil(1 << 20),
            self.transfer_limit() >> 20
        );
        Ok(())
    }
}

/// A preallocated file that is deleted when the file system is full, and created again when it has space.
pub struct ReserveFile {
    path: PathBuf,
    low_space_count: u32,
}

impl ReserveFile {
    pub fn new(directory: &Path) -> Self {
        Self { path: directory.join("reserve"), low_space_count: 0 }
    }

    /// Call once a second with the file system's current free space.
    pub fn update(&mut self, free_bytes: u64) -> Result<()> {
        let is_low = free_bytes < SHUTDOWN_RESERVE_BYTES;
        self.low_space_count = if is_low { self.low_space_count.saturating_add(1) } else { 0 };
        let size = self.path.metadata().map_or(0, |metadata| metadata.len());
        let result = if self.low_space_count >= UPDATES_BEFORE_RELEASE {
            ignore_not_found(fs::remove_file(&self.path))
        } else if size < RESERVE_FILE_BYTES.into() && free_bytes >= TRANSFER_RESERVE_BYTES {
            File::create(&self.path).and_then(|file| Ok(posix_fallocate(file, 0, RESERVE_FILE_BYTES.into())?))
        } else {
            Ok(())
        };
        result.with_context(|| format!("cannot update {}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn reserve_file_is_released_after_sustained_low_space() {
        let directory = tempfile::tempdir().unwrap();
        let mut reserve = ReserveFile::new(directory.path());
        let mut update = |free_mib: u64| {
            reserve.update(free_mib << 20).unwrap();
            reserve.path.metadata().map_or(0, |metadata| (metadata.blocks() * 512) >> 20)
        };
        let free_mib = [100, 1000, 0, 0, 100, 0, 0, 0, 100, 1000];
        assert_eq!(free_mib.map(&mut update), [0, 64, 64, 64, 64, 64, 64, 0, 0, 64]);
    }
}
