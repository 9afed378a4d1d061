//! Memory mappings, and the files through which processes share simulated GPU objects.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::abi::Address;
use crate::error::{INVALID_HANDLE, INVALID_VALUE, OPERATING_SYSTEM, OUT_OF_MEMORY, Result, Status, require};
use crate::sync::POLL_INTERVAL;

pub const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
pub const PAGE_BYTES: usize = 4096;

/// # Safety
/// With `MAP_FIXED`, the caller owns the range that is replaced.
unsafe fn map(address: Address, bytes: usize, protection: i32, flags: i32, fd: i32, offset: usize) -> Result<Address> {
    let offset = offset.try_into().or(Err(INVALID_VALUE))?;
    // SAFETY: guaranteed by the caller.
    let start = unsafe { libc::mmap(address as _, bytes, protection, flags, fd, offset) };
    require(start != libc::MAP_FAILED, OUT_OF_MEMORY).and(Ok(start as Address))
}

/// Maps zeroed private memory, at `hint` if that range is free.
pub fn map_anonymous(hint: Address, bytes: usize, protection: i32) -> Result<Address> {
    // SAFETY: the mapping replaces nothing.
    unsafe { map(hint, bytes, protection, ANONYMOUS, -1, 0) }
}

pub fn map_file(file: &File, bytes: usize) -> Result<Address> {
    // SAFETY: the mapping replaces nothing.
    unsafe { map(0, bytes, READ_WRITE, libc::MAP_SHARED, file.as_raw_fd(), 0) }
}

/// Replaces the memory at `start` with `file` from `offset` on.
///
/// # Safety
/// The caller owns the range.
pub unsafe fn remap_to_file(start: Address, bytes: usize, protection: i32, file: &File, offset: usize) -> Status {
    // SAFETY: guaranteed by the caller.
    unsafe { map(start, bytes, protection, libc::MAP_SHARED | libc::MAP_FIXED, file.as_raw_fd(), offset) }.map(drop)
}

/// Replaces the memory at `start` with an inaccessible reservation.
///
/// # Safety
/// The caller owns the range.
pub unsafe fn remap_to_reservation(start: Address, bytes: usize) -> Status {
    // SAFETY: guaranteed by the caller.
    unsafe { map(start, bytes, libc::PROT_NONE, ANONYMOUS | libc::MAP_FIXED, -1, 0) }.map(drop)
}

/// A memfd that represents an object which is exported by file descriptor. It holds a header page and then the data.
pub struct ExportableFile(pub File);

impl ExportableFile {
    pub const DATA_OFFSET: usize = PAGE_BYTES;

    pub fn create(header: [u128; 4], data_bytes: usize) -> Result<Self> {
        // SAFETY: the name is NUL-terminated.
        let fd = unsafe { libc::memfd_create(c"outboard-sim".as_ptr(), libc::MFD_CLOEXEC) };
        require(fd >= 0, OPERATING_SYSTEM)?;
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(data_bytes.saturating_add(Self::DATA_OFFSET) as u64).or(Err(OUT_OF_MEMORY))?;
        file.write_all_at(header.map(u128::to_le_bytes).as_flattened(), 0).or(Err(OPERATING_SYSTEM))?;
        Ok(Self(file))
    }

    /// Returns a new descriptor, which the caller of the export call owns.
    pub fn export(&self) -> Result<i32> {
        self.0.try_clone().map(std::os::fd::IntoRawFd::into_raw_fd).or(Err(OPERATING_SYSTEM))
    }

    /// Duplicates the caller's descriptor `fd`, and reads its header.
    pub fn import(fd: usize) -> Result<(Self, [u128; 4])> {
        let fd = i32::try_from(fd).or(Err(INVALID_VALUE))?;
        // SAFETY: `fd` is not -1, and the caller keeps it open during the call.
        let file = File::from(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().or(Err(INVALID_VALUE))?);
        let mut header = [[0; 16]; 4];
        file.read_exact_at(header.as_flattened_mut(), 0).or(Err(INVALID_VALUE))?;
        Ok((Self(file), header.map(u128::from_le_bytes)))
    }
}

pub fn generate_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// A file in `/dev/shm` that other processes open by `id`. It is locked while its creator lives.
pub struct IpcFile {
    pub id: u64,
    pub file: File,
}

impl IpcFile {
    const DIRECTORY: &str = "/dev/shm";
    const PREFIX: &str = "outboard-sim.ipc-";

    fn get_path(id: u64) -> PathBuf {
        format!("{}/{}{id:016x}", Self::DIRECTORY, Self::PREFIX).into()
    }

    pub fn create(bytes: usize) -> Result<Self> {
        Self::remove_orphans();
        let id = generate_id();
        let created = Self { id, file: File::create_new(Self::get_path(id)).or(Err(OPERATING_SYSTEM))? };
        created.file.lock().and_then(|()| created.file.set_len(bytes as u64)).or(Err(OPERATING_SYSTEM))?;
        Ok(created)
    }

    pub fn open(id: u64) -> Result<File> {
        File::options().read(true).write(true).open(Self::get_path(id)).or(Err(INVALID_HANDLE))
    }

    /// Removes the files of processes that exited without freeing them. An empty file may not be locked yet.
    fn remove_orphans() {
        let entries = fs::read_dir(Self::DIRECTORY).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(Self::PREFIX)) {
            let is_orphan = |file: File| file.metadata().is_ok_and(|data| data.len() > 0) && file.try_lock().is_ok();
            if File::open(entry.path()).is_ok_and(is_orphan) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

impl Drop for IpcFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(Self::get_path(self.id));
    }
}

/// The state of an interprocess event: the sequence numbers of its last record and of its last completed record.
pub struct SharedEvent {
    address: Address,
    /// `None` in an importing process.
    pub file: Option<IpcFile>,
}

impl SharedEvent {
    pub fn create() -> Result<Self> {
        let file = IpcFile::create(PAGE_BYTES)?;
        Ok(Self { address: map_file(&file.file, PAGE_BYTES)?, file: Some(file) })
    }

    pub fn open(id: u64) -> Result<Self> {
        Ok(Self { address: map_file(&IpcFile::open(id)?, PAGE_BYTES)?, file: None })
    }

    fn counters(&self) -> &[AtomicU64; 2] {
        // SAFETY: the page stays mapped until `self` is dropped, and every process accesses it atomically.
        unsafe { &*(self.address as *const _) }
    }

    /// Returns the sequence number of a new record.
    pub fn begin_record(&self) -> u64 {
        self.counters()[0].fetch_add(1, SeqCst) + 1
    }

    pub fn complete_record(&self, sequence: u64) {
        self.counters()[1].fetch_max(sequence, SeqCst);
    }

    pub fn last_record(&self) -> u64 {
        self.counters()[0].load(SeqCst)
    }

    pub fn is_complete(&self, sequence: u64) -> bool {
        self.counters()[1].load(SeqCst) >= sequence
    }

    pub fn wait_for_record(&self, sequence: u64) {
        while !self.is_complete(sequence) {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

impl Drop for SharedEvent {
    fn drop(&mut self) {
        // SAFETY: the mapping belongs to `self`.
        unsafe { libc::munmap(self.address as _, PAGE_BYTES) };
    }
}
