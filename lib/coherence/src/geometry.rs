//! Pages and blocks.

use std::ops::Range;

pub const PAGE_BYTES: usize = 4096;

/// The unit of residency and of comparison. Blocks are aligned in the worker, and clipped to their region.
pub const BLOCK_BYTES: usize = 16 << 10;

/// Splits `range` at each multiple of [`BLOCK_BYTES`].
pub fn split_into_blocks(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let first = if range.is_empty() { range.end } else { range.start / BLOCK_BYTES * BLOCK_BYTES };
    (first..range.end).step_by(BLOCK_BYTES).map(move |start| start.max(range.start)..range.end.min(start + BLOCK_BYTES))
}

/// Returns the whole pages that `range` touches.
pub fn cover_pages(range: &Range<usize>) -> Range<usize> {
    range.start / PAGE_BYTES * PAGE_BYTES..range.end.next_multiple_of(PAGE_BYTES)
}
