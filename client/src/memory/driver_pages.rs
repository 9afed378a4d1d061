//! This process's pages for memory that the driver allocated in the worker. Small allocations share pages there.

use std::ops::Range;

use outboard_coherence::{PAGE_BYTES, cover_pages};
use rustc_hash::FxHashMap;

/// How many allocations use each segment, by its start. A segment is a page that an allocation covers in part, or all the
/// pages that it covers whole.
#[derive(Default)]
pub struct DriverPages(FxHashMap<usize, usize>);

fn split_into_segments(addresses: &Range<usize>) -> Vec<Range<usize>> {
    let pages = cover_pages(addresses);
    let mut bounds = vec![
        pages.start,
        addresses.start.next_multiple_of(PAGE_BYTES),
        addresses.end / PAGE_BYTES * PAGE_BYTES,
        pages.end,
    ];
    bounds.sort_unstable();
    bounds.dedup();
    bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

impl DriverPages {
    /// Records an allocation, and returns the segments that no other uses.
    pub fn insert(&mut self, addresses: &Range<usize>) -> Vec<Range<usize>> {
        let is_first_use =
            |segment: &Range<usize>| *self.0.entry(segment.start).and_modify(|count| *count += 1).or_insert(1) == 1;
        split_into_segments(addresses).into_iter().filter(is_first_use).collect()
    }

    /// Removes an allocation, and returns the segments that no other uses.
    pub fn remove(&mut self, addresses: &Range<usize>) -> Vec<Range<usize>> {
        let is_last_use = |segment: &Range<usize>| {
            let remaining = self.0.remove(&segment.start).map_or(0, |count| count - 1);
            self.0.extend((remaining > 0).then_some((segment.start, remaining)));
            remaining == 0
        };
        split_into_segments(addresses).into_iter().filter(is_last_use).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_page_lasts_until_its_last_allocation() {
        let mut pages = DriverPages::default();
        let (small, large) = (0x1100..0x1200, 0x1200..0x4100);
        assert_eq!(pages.insert(&small).pop(), Some(0x1000..0x2000));
        assert_eq!(pages.insert(&large), [0x2000..0x4000, 0x4000..0x5000]);
        assert_eq!(pages.remove(&small), []);
        assert_eq!(pages.remove(&large), [0x1000..0x2000, 0x2000..0x4000, 0x4000..0x5000]);
    }
}
