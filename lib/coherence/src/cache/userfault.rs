//! The kernel's userfaultfd interface. See `Documentation/admin-guide/mm/userfaultfd.rst` in Linux.
//!
//! The `userfaultfd` crate needs libclang to build, and lacks `UFFDIO_MOVE`.

use std::{
    fs::File,
    io,
    ops::Range,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use linux_raw_sys::{general::*, ioctl::*};
use nix::errno::Errno;
use outboard_link::GuardedFd;

use crate::geometry::PAGE_BYTES;

const UFFDIO_MOVE: u64 = nix::request_code_readwrite!(UFFDIO, _UFFDIO_MOVE, size_of::<uffdio_move>());
const UFFDIO_MOVE_MODE_DONTWAKE: u64 = 1;
const UFFDIO_WRITEPROTECT_MODE_WP: u64 = 1;
const USERFAULTFD_IOC_NEW: u64 = nix::request_code_none!(USERFAULTFD_IOC, 0);

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub address: usize,
    pub is_write: bool,
    /// The page was absent. Otherwise it was write-protected.
    pub is_missing: bool,
    pub thread_id: u32,
}

/// The state in which [`Userfault::install`] leaves pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InstallMode {
    Writable,
    Protected,
    /// Waiting threads sleep until the protection is removed. Waking a writer earlier would make it fault again.
    ProtectedWithoutWake,
}

/// A userfaultfd that also handles the faults of system calls.
pub struct Userfault {
    descriptor: GuardedFd,
    /// Linux 6.8 or later.
    pub can_move: bool,
}

fn to_kernel_range(range: &Range<usize>) -> uffdio_range {
    uffdio_range { start: range.start as u64, len: range.len() as u64 }
}

impl Userfault {
    /// Fails unless the process is privileged or may open `/dev/userfaultfd`, and on Linux before 5.7.
    pub fn open() -> io::Result<Self> {
        let required = UFFD_FEATURE_PAGEFAULT_FLAG_WP | UFFD_FEATURE_THREAD_ID;
        Self::open_with_features(required | UFFD_FEATURE_MOVE).or_else(|_| Self::open_with_features(required))
    }

    fn open_with_features(features: u32) -> io::Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK;
        // SAFETY: both calls take only flags, and return a new descriptor.
        let descriptor = unsafe {
            OwnedFd::from_raw_fd(match libc::syscall(libc::SYS_userfaultfd, flags) {
                -1 => {
                    Errno::result(libc::ioctl(File::open("/dev/userfaultfd")?.as_raw_fd(), USERFAULTFD_IOC_NEW, flags))?
                }
                descriptor => i32::try_from(descriptor).map_err(io::Error::other)?,
            })
        };
        let userfault = Self { descriptor: GuardedFd::new(descriptor), can_move: features & UFFD_FEATURE_MOVE != 0 };
        userfault.control(
            UFFDIO_API.into(),
            &mut uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 },
        )?;
        Ok(userfault)
    }

    fn control<T>(&self, request: u64, argument: &mut T) -> nix::Result<()> {
        // SAFETY: each caller passes the structure of its request.
        Errno::result(unsafe { libc::ioctl(self.as_fd().as_raw_fd(), request, std::ptr::from_mut(argument)) }).map(drop)
    }

    /// Reports writes to protected pages of `range`, and with `reports_missing` every access to an absent page.
    pub(super) fn register(&self, range: &Range<usize>, reports_missing: bool) -> nix::Result<()> {
        let mode = UFFDIO_REGISTER_MODE_WP | if reports_missing { UFFDIO_REGISTER_MODE_MISSING } else { 0 };
        self.control(
            UFFDIO_REGISTER.into(),
            &mut uffdio_register { range: to_kernel_range(range), mode: mode.into(), ioctls: 0 },
        )
    }

    pub(super) fn unregister(&self, range: &Range<usize>) -> nix::Result<()> {
        self.control(UFFDIO_UNREGISTER.into(), &mut to_kernel_range(range))
    }

    pub(super) fn wake(&self, range: &Range<usize>) -> nix::Result<()> {
        self.control(UFFDIO_WAKE.into(), &mut to_kernel_range(range))
    }

    /// Removing the protection wakes the threads that wait for it. Fails if the range is no longer registered.
    pub(super) fn set_write_protection(&self, range: &Range<usize>, is_protected: bool) -> nix::Result<()> {
        let mode = if is_protected { UFFDIO_WRITEPROTECT_MODE_WP } else { 0 };
        self.control(UFFDIO_WRITEPROTECT.into(), &mut uffdio_writeprotect { range: to_kernel_range(range), mode })
    }

    /// Fills the absent pages `target` from the address `source`, and wakes the threads that wait for them.
    pub(super) fn install(&self, target: &Range<usize>, source: usize, install_mode: InstallMode) -> nix::Result<()> {
        let mode = u64::from(match install_mode {
            InstallMode::Writable => 0,
            InstallMode::Protected => UFFDIO_COPY_MODE_WP,
            InstallMode::ProtectedWithoutWake => UFFDIO_COPY_MODE_WP | UFFDIO_COPY_MODE_DONTWAKE,
        });
        let mut request =
            uffdio_copy { dst: target.start as u64, src: source as u64, len: target.len() as u64, mode, copy: 0 };
        loop {
            match self.control(UFFDIO_COPY.into(), &mut request) {
                Err(Errno::EAGAIN) => {
                    let copied = u64::try_from(request.copy).unwrap_or(0);
                    (request.dst, request.src, request.len) =
                        (request.dst + copied, request.src + copied, request.len - copied);
                }
                // One request cannot span two mappings, and a program's own memory can consist of several.
                Err(Errno::ENOENT) if target.len() > PAGE_BYTES => {
                    let mut pages =
                        (0..target.len()).step_by(PAGE_BYTES).map(|offset| (target.start + offset, source + offset));
                    return pages
                        .try_for_each(|(page, source)| self.install(&(page..page + PAGE_BYTES), source, install_mode));
                }
                result => return result,
            }
        }
    }

    /// Moves the pages `source` to the absent, registered pages at `target`, and returns how many bytes moved. It stops
    /// at a page that a device can reach by DMA, or that is shared with a forked child.
    pub(super) fn move_pages(&self, source: &Range<usize>, target: usize) -> usize {
        let mut moved = 0;
        while moved < source.len() {
            let [src, dst, len] =
                [source.start + moved, target + moved, source.len() - moved].map(|value| value as u64);
            let mut request = uffdio_move { dst, src, len, mode: UFFDIO_MOVE_MODE_DONTWAKE, move_: 0 };
            let result = self.control(UFFDIO_MOVE, &mut request);
            moved += usize::try_from(request.move_).unwrap_or(0);
            if result != Err(Errno::EAGAIN) {
                break;
            }
        }
        moved
    }

    /// Returns the next fault, if a thread is waiting.
    pub(super) fn read_fault(&self) -> nix::Result<Option<Fault>> {
        let mut bytes = [0; size_of::<uffd_msg>()];
        match nix::unistd::read(&self.descriptor, &mut bytes) {
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(None),
            Err(errno) => Err(errno),
            Ok(_) => {
                // SAFETY: the message is plain data, and page faults are the only events that were requested.
                let fault = unsafe { bytes.as_ptr().cast::<uffd_msg>().read_unaligned().arg.pagefault };
                let has_flag = |flag: u32| fault.flags & u64::from(flag) != 0;
                Ok(Some(Fault {
                    address: usize::try_from(fault.address).map_err(|_| Errno::EFAULT)?,
                    is_write: has_flag(UFFD_PAGEFAULT_FLAG_WRITE),
                    is_missing: !has_flag(UFFD_PAGEFAULT_FLAG_WP),
                    // SAFETY: the union has one field.
                    thread_id: unsafe { fault.feat.ptid },
                }))
            }
        }
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
