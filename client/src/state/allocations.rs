//! Device allocations, and the address ranges that are reserved for them in this process.

use std::ops::Range;

use outboard_calls::types::{Address, Context, Handle};
use parking_lot::RwLock;
use rangemap::{RangeMap, RangeSet};

use crate::error::CudaResult;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AllocationKind {
    /// From `cuMemAlloc`, or imported from another process.
    Plain,
    /// From this pool of the stream-ordered allocator, or from an unknown one if it is 0.
    Pool(Handle),
    /// A global variable of this module or library.
    Variable(Handle),
    /// Mapped with the virtual memory API. A copy may span adjacent mappings.
    Mapped,
}

/// Device memory that is known to be readable and writable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// The start address, which keeps `RangeMap` from merging adjacent allocations. It is 0 for mapped memory, which
    /// should merge.
    pub base: Address,
    pub context: Context,
    pub kind: AllocationKind,
}

#[derive(Default)]
pub struct AllocationRegistry {
    allocations: RwLock<RangeMap<Address, Allocation>>,
    /// Ranges outside the worker's address window that the driver has allocated.
    reserved: RwLock<RangeSet<Address>>,
}

impl AllocationRegistry {
    /// Records an allocation. `range` must not be empty.
    pub fn insert(&self, range: Range<Address>, context: Context, kind: AllocationKind) {
        let base = if kind == AllocationKind::Mapped { 0 } else { range.start };
        self.allocations.write().insert(range, Allocation { base, context, kind });
    }

    /// Returns the allocation that contains `address`.
    pub fn get(&self, address: Address) -> Option<Allocation> {
        self.allocations.read().get(&address).copied()
    }

    /// For each of `addresses`, whether the driver certainly accepts `len` bytes there in a copy or memset in `context`.
    #[inline]
    pub fn check_ranges<const N: usize>(&self, context: Context, addresses: [Address; N], len: usize) -> [bool; N] {
        let allocations = self.allocations.read();
        addresses.map(|address| {
            allocations
                .get_key_value(&address)
                .is_some_and(|(range, allocation)| allocation.context == context && len <= range.end - address)
        })
    }

    /// Removes the allocation that starts at `base`, and returns it with its length.
    pub fn remove(&self, base: Address) -> Option<(Allocation, usize)> {
        let mut allocations = self.allocations.write();
        let (range, &allocation) =
            allocations.get_key_value(&base).filter(|(_, allocation)| allocation.base == base)?;
        let range = range.clone();
        allocations.remove(range.clone());
        Some((allocation, range.len()))
    }

    /// Removes the allocations that satisfy `should_remove`, and returns their start addresses.
    pub fn remove_if(&self, should_remove: impl Fn(&Allocation) -> bool) -> Vec<Address> {
        let mut allocations = self.allocations.write();
        let matching = allocations.iter().filter(|(_, allocation)| should_remove(allocation));
        let ranges: Vec<_> = matching.map(|(range, _)| range.clone()).collect();
        ranges.iter().for_each(|range| allocations.remove(range.clone()));
        ranges.iter().map(|range| range.start).collect()
    }

    /// Removes the mapped memory among the `len` bytes at `start`, and keeps what lies on either side.
    pub fn remove_mapped(&self, start: Address, len: usize) {
        let (end, mut allocations) = (start.saturating_add(len), self.allocations.write());
        let overlaps: Vec<_> = allocations
            .overlapping(start..end)
            .filter(|(_, allocation)| allocation.kind == AllocationKind::Mapped)
            .map(|(range, _)| range.start.max(start)..range.end.min(end))
            .collect();
        overlaps.into_iter().filter(|overlap| !overlap.is_empty()).for_each(|overlap| allocations.remove(overlap));
    }

    /// Records `range` as reserved, after calling `reserve_gap` for each part of it that is not reserved yet.
    pub fn reserve(
        &self,
        range: Range<Address>,
        mut reserve_gap: impl FnMut(Range<Address>) -> CudaResult,
    ) -> CudaResult {
        let mut reserved = self.reserved.write();
        while let Some(gap) = { reserved.gaps(&range).next() } {
            reserve_gap(gap.clone())?;
            reserved.insert(gap);
        }
        Ok(())
    }

    #[inline]
    pub fn is_reserved(&self, address: Address) -> bool {
        self.reserved.read().contains(&address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTEXT: Context = 0x10;

    fn create_adjacent_pair(kind: AllocationKind) -> AllocationRegistry {
        let registry = AllocationRegistry::default();
        registry.insert(100..200, CONTEXT, kind);
        registry.insert(200..300, CONTEXT, kind);
        registry
    }

    #[test]
    fn range_cannot_span_plain_allocations() {
        let registry = create_adjacent_pair(AllocationKind::Plain);
        assert_eq!(registry.check_ranges(CONTEXT, [99, 100, 101, 200], 100), [false, true, false, true]);
    }

    #[test]
    fn range_can_span_mappings() {
        let registry = create_adjacent_pair(AllocationKind::Mapped);
        assert_eq!(registry.check_ranges(CONTEXT, [100, 101], 200), [true, false]);
    }

    #[test]
    fn range_in_another_context_is_not_validated() {
        assert_eq!(create_adjacent_pair(AllocationKind::Plain).check_ranges(CONTEXT + 1, [100], 1), [false]);
    }

    #[test]
    fn removal_requires_the_base_address() {
        let registry = create_adjacent_pair(AllocationKind::Pool(1));
        assert_eq!(registry.remove(150), None);
        assert!(registry.remove(100).is_some());
        assert_eq!(registry.check_ranges(CONTEXT, [100, 200], 1), [false, true]);
    }

    #[test]
    fn partial_unmap_keeps_both_sides() {
        let registry = create_adjacent_pair(AllocationKind::Mapped);
        registry.remove_mapped(120, 0);
        registry.remove_mapped(150, 100);
        assert_eq!(registry.check_ranges(CONTEXT, [100, 101, 249, 250], 50), [true, false, false, true]);
    }

    #[test]
    fn only_gaps_are_reserved() {
        let (registry, mut gaps) = (AllocationRegistry::default(), Vec::new());
        for range in [20..30, 10..40, 15..35, 50..50] {
            registry
                .reserve(range, |gap| {
                    gaps.push(gap);
                    Ok(())
                })
                .unwrap();
        }
        assert_eq!(gaps, [20..30, 10..20, 30..40]);
    }
}
