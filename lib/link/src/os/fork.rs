//! Fork handling. A child has none of the link's threads, and must not keep its parent's worker alive.

use std::{
    os::fd::RawFd,
    sync::{
        Once,
        atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
};

use super::file_identity::get_file_identity;

const UNUSED_ENTRY: RawFd = -1;

/// A descriptor, and the identity of its file. The fields are atomics because another thread may hold any lock at the
/// time of a fork.
struct Entry {
    descriptor: AtomicI32,
    device: AtomicU64,
    inode: AtomicU64,
}

/// The descriptors to close in a child, with capacity for a CUDA and an NVML connection to each server.
static ENTRIES: [Entry; 1024] =
    [const { Entry { descriptor: AtomicI32::new(UNUSED_ENTRY), device: AtomicU64::new(0), inode: AtomicU64::new(0) } };
        _];
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The number of forks between this process and the first ancestor that had a link.
#[inline]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Whether a [`CloseOnFork`] exists for `descriptor`.
pub(super) fn is_registered(descriptor: RawFd) -> bool {
    ENTRIES.iter().any(|entry| entry.descriptor.load(Relaxed) == descriptor)
}

/// While this guard exists, forked children close its descriptor, unless the program has replaced it with another file.
pub(crate) struct CloseOnFork(Option<&'static Entry>);

impl CloseOnFork {
    pub fn new(descriptor: RawFd) -> Self {
        static HANDLER_REGISTERED: Once = Once::new();
        // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
        HANDLER_REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) });
        let Some((device, inode)) = get_file_identity(descriptor) else { return Self(None) };
        let try_claim =
            |entry: &&Entry| entry.descriptor.compare_exchange(UNUSED_ENTRY, descriptor, Relaxed, Relaxed).is_ok();
        Self(ENTRIES.iter().find(try_claim).inspect(|entry| {
            entry.device.store(device, Relaxed);
            entry.inode.store(inode, Relaxed);
        }))
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        self.0.inspect(|entry| entry.descriptor.store(UNUSED_ENTRY, Relaxed));
    }
}

extern "C" fn close_in_child() {
    GENERATION.fetch_add(1, Relaxed);
    for entry in &ENTRIES {
        let descriptor = entry.descriptor.swap(UNUSED_ENTRY, Relaxed);
        let identity = (entry.device.load(Relaxed), entry.inode.load(Relaxed));
        if descriptor != UNUSED_ENTRY && get_file_identity(descriptor) == Some(identity) {
            // SAFETY: the link that owns the descriptor is never used or dropped in the child.
            unsafe { libc::close(descriptor) };
        }
    }
}
