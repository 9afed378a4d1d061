//! The allocator of the arena: host memory that has the same address in the client and the worker.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use outboard_link::AddressWindow;
use parking_lot::Mutex;
use rangemap::RangeSet;

use crate::error::CudaResult;

pub const PAGE_SIZE: usize = 4096;
const HUGE_PAGE_SIZE: usize = 2 << 20;
/// Allocations start at this offset. The low 32 bits of an address then read as a large negative integer or a tiny
/// float, so application data is rarely mistaken for an arena address.
const FIRST_ALLOCATION_OFFSET: usize = 0x8040_0000;

pub struct Arena {
    free_ranges: Mutex<RangeSet<usize>>,
    /// Allocations that were dropped, but whose pages the worker has not yet discarded.
    dropped: Mutex<Vec<Range<usize>>>,
    has_dropped: AtomicBool,
}

/// A zero-initialized block of the arena. Dropping it queues it for [`Arena::reclaim`].
pub struct ArenaAllocation {
    pub address: usize,
    pub len: usize,
    arena: Arc<Arena>,
}

impl Arena {
    pub fn new(window: AddressWindow) -> Arc<Self> {
        let (addresses, mut free_ranges) = (window.arena(), RangeSet::new());
        free_ranges.insert(addresses.start + FIRST_ALLOCATION_OFFSET..addresses.end);
        Arc::new(Self { free_ranges: free_ranges.into(), dropped: Mutex::default(), has_dropped: false.into() })
    }

    /// Returns an address that is ordinary host memory in the worker and is never allocated.
    pub fn get_unallocated_address(window: AddressWindow) -> usize {
        window.arena().start + PAGE_SIZE
    }

    /// Allocates whole pages, followed by a guard page so that the end of one block is never the start of another.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Option<ArenaAllocation> {
        let padded_len = len.checked_next_multiple_of(PAGE_SIZE)?.checked_add(PAGE_SIZE)?;
        let alignment = if len >= HUGE_PAGE_SIZE { HUGE_PAGE_SIZE } else { PAGE_SIZE };
        let mut free_ranges = self.free_ranges.lock();
        let address = free_ranges.iter().find_map(|range| {
            let start = range.start.next_multiple_of(alignment);
            (range.end.saturating_sub(start) >= padded_len).then_some(start)
        })?;
        free_ranges.remove(address..address + padded_len);
        Some(ArenaAllocation { address, len, arena: self.clone() })
    }

    /// Calls `discard_pages` for each dropped allocation, with no lock held, and frees those for which it succeeds.
    #[inline]
    pub fn reclaim(&self, mut discard_pages: impl FnMut(Range<usize>) -> CudaResult) {
        if !self.has_dropped.load(Relaxed) {
            return;
        }
        let dropped = {
            let mut dropped = self.dropped.lock();
            self.has_dropped.store(false, Relaxed);
            std::mem::take(&mut *dropped)
        };
        for pages in dropped {
            if discard_pages(pages.clone()).is_ok() {
                self.free_ranges.lock().insert(pages.start..pages.end + PAGE_SIZE);
            }
        }
    }
}

impl ArenaAllocation {
    /// The addresses of the allocation, rounded up to whole pages.
    pub fn pages(&self) -> Range<usize> {
        self.address..self.address + self.len.next_multiple_of(PAGE_SIZE)
    }
}

impl Drop for ArenaAllocation {
    fn drop(&mut self) {
        let mut dropped = self.arena.dropped.lock();
        dropped.push(self.pages());
        self.arena.has_dropped.store(true, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use outboard_calls::Status;

    use super::*;

    fn create_arena() -> Arc<Arena> {
        Arena::new(AddressWindow::default())
    }

    /// Allocates, drops and reclaims at random, and calls `check` with each new allocation and the live ones.
    fn run_random_operations(arena: &Arc<Arena>, check: impl Fn(&ArenaAllocation, &[ArenaAllocation])) {
        let (mut rng, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
        for _ in 0..3000 {
            if rng.bool() && !live.is_empty() {
                live.swap_remove(rng.usize(..live.len()));
                arena.reclaim(|_| Ok(()));
            } else {
                let allocation = arena.allocate(rng.usize(..1 << 30) >> rng.usize(..30)).unwrap();
                check(&allocation, &live);
                live.push(allocation);
            }
        }
    }

    #[test]
    fn allocations_are_never_adjacent() {
        run_random_operations(&create_arena(), |new, live| {
            assert!(live.iter().all(|old| old.address + old.len < new.address || new.address + new.len < old.address));
        });
    }

    #[test]
    fn all_space_is_reclaimed() {
        let arena = create_arena();
        run_random_operations(&arena, |_, _| {});
        arena.reclaim(|_| Ok(()));
        assert_eq!(*arena.free_ranges.lock(), *create_arena().free_ranges.lock());
    }

    #[test]
    fn address_is_reused_only_after_its_pages_are_discarded() {
        let arena = create_arena();
        let address = arena.allocate(1).unwrap().address;
        assert_ne!(arena.allocate(1).unwrap().address, address);
        arena.reclaim(|_| Err(Status::DEVICE_UNAVAILABLE));
        assert_ne!(arena.allocate(1).unwrap().address, address);
    }

    #[test]
    fn oversized_allocation_fails() {
        assert!(create_arena().allocate(usize::MAX).is_none());
    }
}
