//! The commands that a client sends to its worker, and the updates that come back. All addresses are the worker's.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// The most input or output that one message carries. Larger data passes through the staging buffer.
pub const MAX_INLINE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u32)]
pub enum Operation {
    /// Copies the range to the output.
    Read,
    /// Copies the input over the range, and stops watching the range.
    Write,
    /// Applies the patches in the input, which has `len` bytes.
    Patch,
    /// Like `Patch`, but a running kernel sees all of the patches or none.
    AtomicPatch,
    /// Keeps the patches in the input for the next `AtomicPatch`.
    QueuePatch,
    /// Starts watching the range, which the client holds with the same contents.
    Watch,
    /// Starts watching the range, and sends all of it as an update.
    Resend,
    Unwatch,
}

/// How the worker reports the GPU's writes to a block that the client holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u32)]
pub enum WatchMode {
    /// The GPU is idle, so there is nothing to report.
    Unwatched,
    /// Always by patches, because the client cannot fetch the block on demand.
    Patched,
    /// By patches, or by invalidation when many blocks have changed.
    Paged,
    /// As `Paged`, but a periodic scan always invalidates: each scan would migrate the pages away from a running kernel.
    Migrating,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Command {
    pub operation: Operation,
    pub mode: WatchMode,
    pub address: usize,
    pub len: usize,
    /// The address of the input or output, or 0 if that is in the message.
    pub staging: usize,
}

impl Command {
    pub(crate) fn new(operation: Operation, mode: WatchMode, range: &Range<usize>) -> Self {
        Self { operation, mode, address: range.start, len: range.len(), staging: 0 }
    }

    pub(crate) fn range(&self) -> Range<usize> {
        self.address..self.address + self.len
    }
}

/// Starts each message of an update. The invalidated blocks' addresses follow, and then patches.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct UpdateHeader {
    /// Counts the worker's updates. The reply to a command has the number of the last update before it.
    pub sequence: u64,
    pub invalidated_count: u32,
    pub is_last_message: u32,
    /// A byte that the CPU and the GPU have written concurrently, or 0.
    pub conflict_address: usize,
}
