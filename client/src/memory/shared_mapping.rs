//! Keeps part of the arena's shared mapping aside while private pages occupy its addresses.

use std::ops::Range;

use outboard_calls::Status;
use outboard_coherence::{PAGE_BYTES, cover_pages};

use crate::error::CudaResult;

pub struct SharedMapping {
    pages: Range<usize>,
    /// A second mapping of the same pages.
    alias: usize,
}

impl SharedMapping {
    /// Saves the mapping of the `len` bytes at `start`, and of the guard page after them.
    ///
    /// # Safety
    /// They lie in a shared mapping, and belong to the caller until it calls [`Self::restore`].
    pub unsafe fn save(start: usize, len: usize) -> CudaResult<Self> {
        let pages = cover_pages(&(start..start + len + PAGE_BYTES));
        // With an old size of 0, `mremap` duplicates a shared mapping.
        let alias = libc::mremap(pages.start as _, 0, pages.len(), libc::MREMAP_MAYMOVE);
        if alias == libc::MAP_FAILED { Err(Status::OUT_OF_MEMORY) } else { Ok(Self { pages, alias: alias as usize }) }
    }

    pub fn restore(self) -> CudaResult {
        let (len, flags) = (self.pages.len(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        // SAFETY: both ranges belong to `self`.
        let result = unsafe { libc::mremap(self.alias as _, len, len, flags, self.pages.start) };
        if result == libc::MAP_FAILED { Err(Status::OUT_OF_MEMORY) } else { Ok(()) }
    }
}
