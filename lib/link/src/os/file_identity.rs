//! Identifies the open file behind a descriptor number.

use std::{mem::MaybeUninit, os::fd::RawFd};

/// Returns the device and inode number of `descriptor`, or `None` if it is closed. This is async-signal-safe.
pub(super) fn get_file_identity(descriptor: RawFd) -> Option<(u64, u64)> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: `fstat` accepts any number, and initializes `status` if it returns 0.
    unsafe {
        (libc::fstat(descriptor, status.as_mut_ptr()) == 0)
            .then(|| status.assume_init())
            .map(|status| (status.st_dev, status.st_ino))
    }
}
