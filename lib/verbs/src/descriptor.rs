//! Detects that the program has closed a descriptor that libibverbs owns.

use std::{mem::MaybeUninit, os::fd::RawFd};

/// A descriptor number, and the device and inode number that it had when it was opened.
///
/// Once the program has closed it, the number may refer to one of the program's files, which libibverbs would write to
/// or close. Objects that depend on such a descriptor therefore fail their operations, and are leaked on drop.
pub(crate) struct WatchedDescriptor {
    number: RawFd,
    identity: Option<(u64, u64)>,
}

impl WatchedDescriptor {
    pub fn new(number: RawFd) -> Self {
        let mut status = MaybeUninit::uninit();
        // SAFETY: `fstat` accepts any number, and initializes `status` if it returns 0.
        let status = unsafe { (libc::fstat(number, status.as_mut_ptr()) == 0).then(|| status.assume_init()) };
        Self { number, identity: status.map(|status| (status.st_dev, status.st_ino)) }
    }

    pub fn is_intact(&self) -> bool {
        Self::new(self.number).identity == self.identity
    }
}
