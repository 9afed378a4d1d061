//! `org.outboard.VmStorage1`: the disks, snapshots and images on a VM host. It shares its object with `Vm1`.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use zbus::{Type, fdo, interface};

use crate::service::{Reply, send_request};
use crate::vm::Bytes;

pub const NAME: &str = "org.outboard.VmStorage1";

/// The image on which a disk is based.
pub const BASE_FILE: &str = "base";
pub const UEFI_VARIABLES_FILE: &str = "uefi-variables";
/// The qcow2 overlay, which also holds the snapshots.
pub const DISK_FILE: &str = "disk.qcow2";
/// The files that make up a disk. The overlay is last, because it depends on the others.
pub const DISK_FILES: [&str; 3] = [BASE_FILE, UEFI_VARIABLES_FILE, DISK_FILE];
/// The largest part of a disk file in one call.
pub const CHUNK_BYTES: usize = 2 << 20;

/// The values of [`FileSystemInfo::name`].
pub mod file_system {
    pub const DATA_DISK: &str = "data-disk";
    pub const STATE_PARTITION: &str = "state-partition";
}

/// The values of [`DiskInfo::state`].
pub mod disk_state {
    /// The disk belongs to the host's VM of the same name.
    pub const ATTACHED: &str = "attached";
    /// The disk's VM was removed, replaced or moved. No VM boots the disk until `AttachDisk`.
    pub const DETACHED: &str = "detached";
    /// The disk is on the state partition, and the data disk has another of the same name.
    pub const SHADOWED: &str = "shadowed";
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct FileSystemInfo {
    pub name: String,
    pub total_bytes: u64,
    /// The free space that guests may use.
    pub available_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct DiskInfo {
    pub vm: String,
    pub file_system: String,
    pub state: String,
    /// The size that the guest sees.
    pub virtual_bytes: u64,
    /// The space that the overlay and its snapshots occupy, without the base image.
    pub allocated_bytes: u64,
    /// A problem with its remedy, or an empty string.
    pub problem: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct ImageInfo {
    pub name: String,
    pub file_system: String,
    pub allocated_bytes: u64,
    /// The number of disks that share the image's blocks.
    pub disk_count: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct SnapshotInfo {
    pub name: String,
    /// Seconds since the Unix epoch.
    pub created_at: u64,
}

/// One of [`DISK_FILES`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct DiskFile {
    pub name: String,
    pub size: u64,
    pub allocated_bytes: u64,
    /// Changes whenever the file is modified or replaced.
    pub version: u64,
}

impl DiskFile {
    pub fn from_metadata(name: &str, metadata: &Metadata) -> Self {
        let modified_at = metadata.mtime().wrapping_mul(1_000_000_000).wrapping_add(metadata.mtime_nsec());
        let version = modified_at.cast_unsigned() ^ metadata.ino().rotate_left(32);
        Self { name: name.into(), size: metadata.len(), allocated_bytes: metadata.blocks() * 512, version }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum SnapshotAction {
    Create,
    Restore,
    Delete,
}

/// A method call for `vm-agent` to handle.
pub enum Request {
    ListFileSystems(Reply<Vec<FileSystemInfo>>),
    ListDisks(Reply<Vec<DiskInfo>>),
    ListImages(Reply<Vec<ImageInfo>>),
    HasDisk { vm: String, reply: Reply<bool> },
    DeleteImage { name: String, reply: Reply<()> },
    AttachDisk { vm: String, reply: Reply<()> },
    DeleteDisk { vm: String, reply: Reply<()> },
    ResetDisk { vm: String, reply: Reply<()> },
    ListSnapshots { vm: String, reply: Reply<Vec<SnapshotInfo>> },
    Snapshot { vm: String, name: String, action: SnapshotAction, reply: Reply<()> },
    ListDiskFiles { vm: String, reply: Reply<Vec<DiskFile>> },
    ReadDiskFile { vm: String, name: String, version: u64, offset: u64, reply: Reply<(u64, Vec<u8>)> },
    BeginImport { vm: String, files: Vec<DiskFile>, reply: Reply<u64> },
    WriteImport { import: u64, name: String, offset: u64, bytes: Vec<u8>, reply: Reply<()> },
    FinishImport { import: u64, reply: Reply<()> },
}

pub struct VmStorage {
    pub requests: mpsc::Sender<Request>,
}

impl VmStorage {
    async fn call_daemon<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> fdo::Result<T> {
        send_request("vm-agent", &self.requests, request).await
    }
}

#[interface(
    name = "org.outboard.VmStorage1",
    proxy(default_service = "org.outboard.Vm1", default_path = "/org/outboard/Vm1")
)]
impl VmStorage {
    /// Returns each file system that holds disks: name, total bytes, and bytes available to guests.
    pub async fn list_file_systems(&self) -> fdo::Result<Vec<FileSystemInfo>> {
        self.call_daemon(Request::ListFileSystems).await
    }

    /// Returns each disk: VM, file system, state, virtual bytes, allocated bytes, and any problem.
    pub async fn list_disks(&self) -> fdo::Result<Vec<DiskInfo>> {
        self.call_daemon(Request::ListDisks).await
    }

    /// Returns each image: name, file system, allocated bytes, and the number of disks based on it.
    pub async fn list_images(&self) -> fdo::Result<Vec<ImageInfo>> {
        self.call_daemon(Request::ListImages).await
    }

    /// Returns whether the host has a disk of the VM. Fails if the disk could be on an unavailable file system.
    pub async fn has_disk(&self, vm: String) -> fdo::Result<bool> {
        self.call_daemon(|reply| Request::HasDisk { vm, reply }).await
    }

    /// Deletes an image. Disks based on it are unaffected.
    pub async fn delete_image(&self, name: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::DeleteImage { name, reply }).await
    }

    /// Lets a VM boot the detached disk that has its name.
    pub async fn attach_disk(&self, vm: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::AttachDisk { vm, reply }).await
    }

    /// Deletes the disk, snapshots and secrets of a VM that is not running, and keeps the VM stopped.
    pub async fn delete_disk(&self, vm: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::DeleteDisk { vm, reply }).await
    }

    /// Deletes any disk and snapshots of a VM that is not running, so that its next start creates a new disk.
    pub async fn reset_disk(&self, vm: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::ResetDisk { vm, reply }).await
    }

    /// Returns each snapshot of a VM's disk: name, and creation time in seconds since the Unix epoch.
    pub async fn list_snapshots(&self, vm: String) -> fdo::Result<Vec<SnapshotInfo>> {
        self.call_daemon(|reply| Request::ListSnapshots { vm, reply }).await
    }

    /// Takes a snapshot of the disk of a VM that is not running.
    pub async fn create_snapshot(&self, vm: String, name: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Snapshot { vm, name, action: SnapshotAction::Create, reply }).await
    }

    /// Reverts the disk of a VM that is not running to a snapshot.
    pub async fn restore_snapshot(&self, vm: String, name: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Snapshot { vm, name, action: SnapshotAction::Restore, reply }).await
    }

    /// Deletes a snapshot of a VM that is not running.
    pub async fn delete_snapshot(&self, vm: String, name: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Snapshot { vm, name, action: SnapshotAction::Delete, reply }).await
    }

    /// Returns each file of the disk of a VM that is not running: name, size, allocated bytes and version.
    pub async fn list_disk_files(&self, vm: String) -> fdo::Result<Vec<DiskFile>> {
        self.call_daemon(|reply| Request::ListDiskFiles { vm, reply }).await
    }

    /// Returns the first allocated bytes at or after `offset` and where they start, or the file's size and no bytes.
    /// Fails if the file no longer has `version`.
    #[zbus(out_args("start", "bytes"))]
    pub async fn read_disk_file(
        &self,
        vm: String,
        name: String,
        version: u64,
        offset: u64,
    ) -> fdo::Result<(u64, Bytes)> {
        let (start, bytes) =
            self.call_daemon(|reply| Request::ReadDiskFile { vm, name, version, offset, reply }).await?;
        Ok((start, Bytes(bytes)))
    }

    /// Starts the import of a disk for a VM that has none, and returns the import's ID.
    pub async fn begin_import(&self, vm: String, files: Vec<DiskFile>) -> fdo::Result<u64> {
        self.call_daemon(|reply| Request::BeginImport { vm, files, reply }).await
    }

    /// Writes part of a file. Offsets must increase, skipped ranges are zeros, and the last write of each file must end
    /// at its size, if necessary with no bytes.
    pub async fn write_import(&self, import: u64, name: String, offset: u64, bytes: Bytes) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::WriteImport { import, name, offset, bytes: bytes.0, reply }).await
    }

    /// Verifies a complete import and makes it the VM's disk.
    pub async fn finish_import(&self, import: u64) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::FinishImport { import, reply }).await
    }
}
