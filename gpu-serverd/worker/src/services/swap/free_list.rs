//! The free ranges of one stream-ordered pool. It makes no driver call.

use std::{collections::BTreeMap, ops::Range};

use outboard_calls::types::Address;
use rangemap::RangeMap;

/// A stream's ID. Unlike its handle, it is never reused.
pub type StreamId = u64;

#[derive(Clone, Copy, PartialEq, Eq)]
struct FreeRange {
    /// The start of the range's segment. No allocation spans two.
    segment: Address,
    /// The stream whose pending work may still use the range. Only that stream can reuse it.
    stream: Option<StreamId>,
}

#[derive(Default)]
pub struct FreeList {
    /// The end of each segment, by its start.
    segments: BTreeMap<Address, Address>,
    ranges: RangeMap<Address, FreeRange>,
    reserved_bytes: usize,
}

impl FreeList {
    pub fn reserved_bytes(&self) -> usize {
        self.reserved_bytes
    }

    pub fn add_segment(&mut self, addresses: Range<Address>) {
        self.reserved_bytes += addresses.len();
        self.segments.insert(addresses.start, addresses.end);
        self.ranges.insert(addresses.clone(), FreeRange { segment: addresses.start, stream: None });
    }

    /// Takes `size` bytes from the shortest run that `stream` may use.
    pub fn allocate(&mut self, size: usize, stream: StreamId) -> Option<Address> {
        let mut runs: Vec<(Address, Range<Address>)> = Vec::new();
        for (addresses, range) in self.ranges.iter().filter(|(_, range)| range.stream.is_none_or(|id| id == stream)) {
            match runs.last_mut() {
                Some((segment, run)) if (*segment, run.end) == (range.segment, addresses.start) => {
                    run.end = addresses.end
                }
                _ => runs.push((range.segment, addresses.clone())),
            }
        }
        let start = runs.into_iter().map(|(_, run)| run).filter(|run| run.len() >= size).min_by_key(Range::len)?.start;
        self.ranges.remove(start..start + size);
        Some(start)
    }

    pub fn free(&mut self, addresses: Range<Address>, stream: Option<StreamId>) {
        let (&segment, _) = self.segments.range(..=addresses.start).next_back().expect("an allocation is in a segment");
        self.ranges.insert(addresses, FreeRange { segment, stream });
    }

    /// Makes the ranges that were freed in `stream` available to all streams.
    pub fn complete_frees(&mut self, stream: StreamId) {
        let pending = self.ranges.iter().filter(|(_, range)| range.stream == Some(stream));
        for addresses in pending.map(|(addresses, _)| addresses.clone()).collect::<Vec<_>>() {
            self.free(addresses, None);
        }
    }

    /// Removes an unused segment without which at least `keep_bytes` stay reserved, and returns its start.
    pub fn remove_unused_segment(&mut self, keep_bytes: usize) -> Option<Address> {
        let is_removable = |(addresses, range): &(&Range<Address>, &FreeRange)| {
            range.stream.is_none()
                && self.segments.get(&addresses.start) == Some(&addresses.end)
                && self.reserved_bytes - addresses.len() >= keep_bytes
        };
        let addresses = self.ranges.iter().find(is_removable)?.0.clone();
        self.reserved_bytes -= addresses.len();
        self.ranges.remove(addresses.clone());
        self.segments.remove_entry(&addresses.start).map(|(start, _)| start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pending_free_is_reused_only_by_its_stream() {
        let mut list = FreeList::default();
        list.add_segment(100..200);
        assert_eq!(list.allocate(60, 1), Some(100));
        list.free(100..160, Some(1));
        assert_eq!(
            [list.allocate(100, 2), list.remove_unused_segment(0), list.allocate(100, 1)],
            [None, None, Some(100)]
        );
    }

    #[test]
    fn random_allocations_never_overlap() {
        let (mut rng, mut list, mut live) =
            (fastrand::Rng::with_seed(3), FreeList::default(), Vec::<Range<usize>>::new());
        (0..4).for_each(|index| list.add_segment(index * 100..(index + 1) * 100));
        for _ in 0..3000 {
            let (size, stream) = (rng.usize(1..60), rng.u64(..3));
            match list.allocate(size, stream) {
                Some(start) => {
                    assert!(live.iter().all(|other| other.end <= start || start + size <= other.start));
                    assert_eq!(start / 100, (start + size - 1) / 100);
                    live.push(start..start + size);
                }
                None if live.is_empty() || rng.bool() => list.complete_frees(stream),
                None => list.free(live.swap_remove(rng.usize(..live.len())), Some(stream)),
            }
        }
        live.into_iter().for_each(|addresses| list.free(addresses, None));
        (0..3).for_each(|stream| list.complete_frees(stream));
        assert_eq!((std::iter::from_fn(|| list.remove_unused_segment(0)).count(), list.reserved_bytes()), (4, 0));
    }
}
