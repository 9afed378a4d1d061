//! Structures that the daemon and its workers share through a memfd.

use std::{
    fs::File,
    io,
    num::NonZeroUsize,
    ops::Deref,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    libc,
    sys::{
        memfd::{MFdFlags, memfd_create},
        mman::{MapFlags, ProtFlags, mmap, munmap},
        stat::fstat,
        time::TimeSpec,
    },
};

/// # Safety
/// The type contains only atomics, so every bit pattern is valid and other processes may change it.
pub unsafe trait SharedPage: Sized + Sync {
    const BYTES: NonZeroUsize = NonZeroUsize::new(size_of::<Self>()).unwrap();
}

/// A word in a shared page, on which threads of any process can wait.
#[repr(transparent)]
pub struct Futex(AtomicU32);

impl Futex {
    #[inline]
    pub fn get(&self) -> u32 {
        self.0.load(SeqCst)
    }

    /// Stores `value`, and wakes all waiters if that changes the word.
    pub fn set(&self, value: u32) {
        if self.0.swap(value, SeqCst) != value {
            // SAFETY: the word is mapped.
            unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
        }
    }

    /// Blocks for up to `timeout` while the word equals `value`. It may return early.
    pub fn wait_while(&self, value: u32, timeout: Duration) {
        let timeout = TimeSpec::from_duration(timeout);
        // SAFETY: the word is mapped, and the other pointer refers to a local.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), libc::FUTEX_WAIT, value, timeout.as_ref()) };
    }
}

/// A shared mapping of a `T`.
pub struct PageMapping<T: SharedPage> {
    page: NonNull<T>,
    file: OwnedFd,
}

// SAFETY: the page contains only atomics.
unsafe impl<T: SharedPage> Send for PageMapping<T> {}
// SAFETY: the page contains only atomics.
unsafe impl<T: SharedPage> Sync for PageMapping<T> {}

impl<T: SharedPage> PageMapping<T> {
    /// Maps `file`, in place of the mapping `replaced` if one is given.
    fn map_file(file: BorrowedFd, replaced: Option<&Self>) -> io::Result<NonNull<T>> {
        let file_size = fstat(file)?.st_size.unsigned_abs();
        if file_size < T::BYTES.get() as u64 {
            return Err(io::Error::other(format!("accounting page has {file_size} bytes, expected {}", T::BYTES)));
        }
        let flags = MapFlags::MAP_SHARED | replaced.map_or(MapFlags::empty(), |_| MapFlags::MAP_FIXED);
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the mapping is new or replaces another page, and every bit pattern is a valid page.
        let address = unsafe { mmap(replaced.map(|old| old.page.addr()), T::BYTES, protection, flags, file, 0) }?;
        Ok(address.cast())
    }

    pub fn create() -> io::Result<Self> {
        let file = File::from(memfd_create("account", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
        file.set_len(T::BYTES.get() as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL))?;
        Self::open(file.into())
    }

    pub fn open(file: OwnedFd) -> io::Result<Self> {
        Ok(Self { page: Self::map_file(file.as_fd(), None)?, file })
    }

    /// Maps a restarted daemon's page at the same address, so that readers need no lock.
    pub fn replace(&self, file: &OwnedFd) -> io::Result<()> {
        Self::map_file(file.as_fd(), Some(self)).map(drop)
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl<T: SharedPage> Deref for PageMapping<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the page stays mapped until `self` is dropped.
        unsafe { self.page.as_ref() }
    }
}

impl<T: SharedPage> Drop for PageMapping<T> {
    fn drop(&mut self) {
        // SAFETY: no reference to the page outlives `self`.
        let _ = unsafe { munmap(self.page.cast(), T::BYTES.get()) };
    }
}
