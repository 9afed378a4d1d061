//! Memory mappings and their backing files.

use std::{
    io,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE};
use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    sys::memfd::{MFdFlags, memfd_create},
};
use outboard_protocol::AddressWindow;

/// A file and a byte offset in it.
pub(crate) type FileOffset<'a> = (BorrowedFd<'a>, usize);

/// Maps `file` shared, or anonymous private memory if `file` is `None`. Returns the start address.
///
/// # Safety
/// If `flags` has `MAP_FIXED`, the range is not in use.
unsafe fn map_memory(
    address: usize,
    len: usize,
    protection: i32,
    flags: i32,
    file: Option<FileOffset>,
) -> io::Result<usize> {
    let (sharing, fd, offset) = file.map_or((MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), |(file, offset)| {
        (MAP_SHARED, file.as_raw_fd(), offset.cast_signed())
    });
    // SAFETY: a new mapping replaces existing memory only with `MAP_FIXED`, which the caller's guarantee covers.
    let start = unsafe { libc::mmap(address as _, len, protection, flags | sharing | MAP_NORESERVE, fd, offset as _) };
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(start as usize) }
}

/// Maps `range` with no access, so that no other mapping is placed there. Fails if any part of it is already mapped.
pub fn reserve_address_range(range: Range<usize>) -> io::Result<()> {
    // SAFETY: `MAP_FIXED_NOREPLACE` never replaces a mapping.
    let start = unsafe { map_memory(range.start, range.len(), PROT_NONE, libc::MAP_FIXED_NOREPLACE, None) }?;
    if start != range.start {
        // Kernels before 4.17 treat the address as a hint.
        // SAFETY: this is the unused mapping created above.
        unsafe { libc::munmap(start as _, range.len()) };
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    Ok(())
}

/// Backs the arena of `window` with `file`, or with private memory if `file` is `None`.
///
/// # Safety
/// The arena is reserved and unused.
pub(crate) unsafe fn map_arena(window: AddressWindow, file: Option<BorrowedFd>) -> io::Result<()> {
    let arena = window.arena();
    let add_context = |error: io::Error| {
        let remedy = "raise the data size limit (ulimit -d), and set vm.overcommit_memory to 0 or 1";
        io::Error::new(error.kind(), format!("cannot map the address range for pinned memory: {error}; {remedy}"))
    };
    // SAFETY: the caller guarantees that the range is unused, and the advice does not change its contents.
    unsafe {
        map_memory(arena.start, arena.len(), PROT_READ | PROT_WRITE, MAP_FIXED, file.map(|file| (file, 0)))
            .map_err(add_context)?;
        // A core dump of a shared file would allocate every page of it.
        libc::madvise(arena.start as _, arena.len(), libc::MADV_DONTDUMP);
        libc::madvise(arena.start as _, arena.len(), libc::MADV_HUGEPAGE);
    }
    Ok(())
}

/// Creates a sparse memfd of `len` bytes, sealed so that neither side can shrink it while the other has it mapped.
pub(crate) fn create_memory_file(name: &str, len: usize) -> io::Result<OwnedFd> {
    let file = std::fs::File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
    file.set_len(len as u64)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
    Ok(file.into())
}

/// Zeroed private memory or a shared file mapping, unmapped on drop. A forked child does not inherit it.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the type only exposes an address. Its users synchronize their own accesses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(len: usize, file: Option<FileOffset>) -> io::Result<Self> {
        // `MAP_POPULATE` keeps page faults off the path of a posted call.
        // SAFETY: the mapping is not fixed.
        let start = unsafe { map_memory(0, len, PROT_READ | PROT_WRITE, libc::MAP_POPULATE, file) }?;
        // SAFETY: the advice does not change the contents.
        unsafe { libc::madvise(start as _, len, libc::MADV_DONTFORK) };
        Ok(Self { start: NonNull::new(start as _).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.start.as_ptr() as usize;
        start..start + self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `self` owns the range.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
