//! Descriptors in the process of a program that may close them, for example with `closefrom(3)`.

use std::{
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::resource::{Resource, getrlimit},
};

use super::{
    file_identity::get_file_identity,
    fork::{self, CloseOnFork},
};

/// An owned descriptor that never closes a file that the program has since opened under the same number. Forked
/// children do not inherit it.
pub struct GuardedFd {
    descriptor: ManuallyDrop<OwnedFd>,
    identity: Option<(u64, u64)>,
    close_on_fork: Option<CloseOnFork>,
}

impl GuardedFd {
    /// Moves `descriptor` to a high number. The kernel allocates the lowest free number, so if the program closes this
    /// one, system calls on it fail with `EBADF` instead of reaching the next file that the program opens.
    pub fn new(descriptor: OwnedFd) -> Self {
        Self::in_place(duplicate_to_high_number(&descriptor).unwrap_or(descriptor))
    }

    /// Keeps the number of `descriptor`. Check [`Self::is_intact`] before every use.
    pub(crate) fn in_place(descriptor: OwnedFd) -> Self {
        let number = descriptor.as_raw_fd();
        let (identity, close_on_fork) = (get_file_identity(number), Some(CloseOnFork::new(number)));
        Self { descriptor: ManuallyDrop::new(descriptor), identity, close_on_fork }
    }

    /// Whether the number still refers to the original file. This makes one system call.
    pub fn is_intact(&self) -> bool {
        get_file_identity(self.descriptor.as_raw_fd()) == self.identity
    }
}

impl AsFd for GuardedFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for GuardedFd {
    fn drop(&mut self) {
        self.close_on_fork = None;
        if self.is_intact() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.descriptor) };
        }
    }
}

/// Uses the top quarter of the default limit of 1024, or of a lower limit. Higher numbers would only enlarge the
/// descriptor table, which every `fork` copies. Returns `None` if no such number is free.
fn duplicate_to_high_number(descriptor: &OwnedFd) -> Option<OwnedFd> {
    let (soft_limit, _) = getrlimit(Resource::RLIMIT_NOFILE).ok()?;
    let mut minimum = RawFd::try_from(soft_limit.min(1024) * 3 / 4).ok()?;
    loop {
        let number = fcntl(descriptor, FcntlArg::F_DUPFD_CLOEXEC(minimum)).ok()?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let duplicate = unsafe { OwnedFd::from_raw_fd(number) };
        // A free number that is still registered was closed by the program, and an older link may still use it.
        if !fork::is_registered(number) {
            return Some(duplicate);
        }
        minimum = number + 1;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn replaced_descriptor_is_not_closed() {
        let (socket, replacement) = UnixStream::pair().unwrap();
        let guarded = GuardedFd::new(socket.into());
        let number = guarded.as_fd().as_raw_fd();
        assert!(guarded.is_intact());
        // SAFETY: `guarded` tolerates the replacement, and then no longer owns the number.
        let _duplicate = unsafe { OwnedFd::from_raw_fd(libc::dup2(replacement.as_raw_fd(), number)) };
        assert!(!guarded.is_intact());
        drop(guarded);
        assert_eq!(get_file_identity(number), get_file_identity(replacement.as_raw_fd()));
    }
}
