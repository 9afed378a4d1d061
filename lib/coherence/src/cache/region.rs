//! The ranges of memory that are kept coherent.

use std::ops::Range;

use crate::geometry::{PAGE_BYTES, cover_pages};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// Private anonymous pages of the client's, starting at a page boundary. Other devices may use them for DMA.
    Pinned,
    /// Whole private anonymous pages of the client's, for memory that migrates in the worker.
    Managed,
    /// The program's own memory. It shares its first and last page with other data, and can be unmapped at any time.
    Registered,
}

/// Where a region's contents are when it is added, or must be when it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Both sides hold zeros, or the contents are no longer needed.
    Empty,
    InClient,
    InWorker,
}

#[derive(Clone, Debug)]
pub struct Region {
    /// The addresses in the worker.
    pub range: Range<usize>,
    /// The address of the first byte in the client. It has the same offset in its page as `range.start`.
    pub local: usize,
    pub kind: MemoryKind,
    /// Other processes can write to it, so it is watched even while this process has no work on the GPU.
    pub is_shared: bool,
    /// Unused bytes after the last page. They are registered with it, so that adjacent regions share one kernel mapping.
    pub padding: usize,
}

impl Region {
    pub(super) fn to_local(&self, address: usize) -> usize {
        self.local + (address - self.range.start)
    }

    /// Returns the client's pages for the part `range`.
    pub(super) fn to_local_pages(&self, range: &Range<usize>) -> Range<usize> {
        cover_pages(&(self.to_local(range.start)..self.to_local(range.end)))
    }

    pub(super) fn padded_pages(&self) -> Range<usize> {
        let pages = self.to_local_pages(&self.range);
        pages.start..pages.end + self.padding
    }

    pub(super) fn slice(&self, range: Range<usize>) -> Self {
        Self { local: self.to_local(range.start), range, ..*self }
    }

    /// Returns the part that can be paged, which may be empty. Paging small registered ranges would cost more than
    /// comparing them.
    pub(super) fn find_pageable_range(&self) -> Range<usize> {
        const MIN_PAGED_REGISTERED_BYTES: usize = 16 << 10;
        match self.kind {
            MemoryKind::Pinned | MemoryKind::Managed => self.range.clone(),
            MemoryKind::Registered if self.range.len() <= MIN_PAGED_REGISTERED_BYTES => self.range.end..self.range.end,
            MemoryKind::Registered => {
                self.range.start.next_multiple_of(PAGE_BYTES)..self.range.end / PAGE_BYTES * PAGE_BYTES
            }
        }
    }
}
