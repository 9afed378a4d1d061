//! How much a fault fetches, and how long a block stays. These affect speed alone.
//!
//! A resident block costs a comparison in each round (a synchronization, fetch or timer tick), and reads of it are
//! invisible. So a block is evicted once those comparisons have cost about as much as fetching it again.

use std::{ops::Range, time::Duration};

use crate::geometry::BLOCK_BYTES;

/// A run of blocks up to this size costs about one round trip to fetch.
pub const SMALL_RUN_BYTES: usize = 256 << 10;

/// An atomic patch can pause the GPU. So the timer waits this long after one, unless a kernel answers it.
pub const ATOMIC_PATCH_INTERVAL: Duration = Duration::from_millis(10);

/// Each level multiplies a block's lifetime by four.
pub const MAX_LEVEL: u8 = 6;

/// Returns how many rounds a run of `run_bytes` stays resident. `level` counts its recent premature evictions.
pub fn compute_lifetime(run_bytes: usize, level: u8) -> u64 {
    (((1 << 20) / run_bytes).clamp(4, 1024) as u64) << (2 * level)
}

/// Returns how many scans an unchanged run of `run_bytes` stays writable. They cost about as much as one write fault.
pub fn compute_scan_budget(run_bytes: usize) -> u32 {
    u32::try_from(SMALL_RUN_BYTES / run_bytes).unwrap_or(u32::MAX).min(64)
}

/// Returns the window to prefetch for a fault at `address`: the largest aligned one of which an eighth is in use.
/// `count_bytes` returns how much of a range is in use, and `total_bytes` bounds that.
pub fn choose_window(address: usize, total_bytes: usize, count_bytes: impl Fn(&Range<usize>) -> usize) -> Range<usize> {
    const MAX_WINDOW_BYTES: usize = 256 << 20;
    const DENSITY: usize = 8;
    let align = |size: usize| address / size * size..address / size * size + size;
    let sizes = std::iter::successors(Some(MAX_WINDOW_BYTES), |size| Some(size / 2));
    let mut windows =
        sizes.take_while(|&size| size > BLOCK_BYTES).filter(|size| size / DENSITY <= total_bytes).map(align);
    windows.find(|window| count_bytes(window) >= window.len() / DENSITY).unwrap_or(align(BLOCK_BYTES))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose_window_beside(address: usize, used: Range<usize>) -> Range<usize> {
        choose_window(address, used.len(), |window| (window.start.max(used.start)..window.end.min(used.end)).len())
    }

    #[test]
    fn isolated_fault_fetches_one_block() {
        assert_eq!(choose_window_beside(1 << 30, 0..1 << 20), 1 << 30..(1 << 30) + BLOCK_BYTES);
    }

    #[test]
    fn sequential_faults_grow_the_window() {
        assert_eq!(choose_window_beside(BLOCK_BYTES, 0..BLOCK_BYTES), 0..128 << 10);
        assert_eq!(choose_window_beside(1 << 20, 0..1 << 20), 0..8 << 20);
    }
}
