//! What a kind of link provides for bulk transfers.

use std::{ops::Range, ptr, sync::Arc};

use super::range::{Direction, TransferRange};
use crate::{error::LinkError, rdma_counters::RdmaCounters};

/// The largest range that is passed to [`BulkChannel::transfer`].
pub(crate) const MAX_CHUNK_BYTES: usize = 2 << 20;

/// Transfers one range at a time. A link has several channels, which run in parallel.
pub(crate) trait BulkChannel: Send {
    /// Returns when the bytes have reached their destination.
    ///
    /// # Safety
    /// `range` is not empty, its local range is valid for `range.direction`, and its remote range is in the arena.
    unsafe fn transfer(&mut self, range: TransferRange) -> Result<(), LinkError>;
}

/// Tracks the pinned blocks that an RDMA adapter may access directly.
pub(crate) trait MemoryRegistry: Send + Sync {
    fn add_block(&self, block: Range<usize>);
    fn remove_block(&self, block: Range<usize>);
    fn counters(&self) -> &Arc<RdmaCounters>;
}

/// The channel of a link whose arena is shared: a plain memory copy.
pub(crate) struct SharedMemoryChannel;

impl BulkChannel for SharedMemoryChannel {
    unsafe fn transfer(&mut self, range: TransferRange) -> Result<(), LinkError> {
        let (source, destination) = match range.direction {
            Direction::ToWorker => (range.local, range.remote),
            Direction::ToClient => (range.remote, range.local),
        };
        // SAFETY: the caller guarantees the local range, and the arena is mapped in this process too.
        unsafe { ptr::copy_nonoverlapping(source as *const u8, destination as *mut u8, range.len) };
        Ok(())
    }
}
