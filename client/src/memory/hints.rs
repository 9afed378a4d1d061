//! The advice and prefetch locations that are recorded for managed memory.

use std::ops::Range;

use outboard_calls::types::{Device, Location};
use rangemap::RangeMap;

use crate::state::arena::PAGE_SIZE;

/// The hints of one page.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct PageHints {
    pub is_read_mostly: bool,
    pub preferred_location: Location,
    pub prefetch_location: Location,
    pub accessed_by: Vec<Device>,
}

/// The hints of one region, by page number. Pages without an entry have the default hints.
#[derive(Default)]
pub struct MemoryHints(RangeMap<usize, PageHints>);

impl MemoryHints {
    /// Returns the hints of the pages that `addresses` touches, as runs of pages with equal hints.
    pub fn list_runs(&self, addresses: Range<usize>) -> Vec<(Range<usize>, PageHints)> {
        let pages = addresses.start / PAGE_SIZE..addresses.end.div_ceil(PAGE_SIZE);
        let recorded = self.0.overlapping(&pages);
        let recorded = recorded.map(|(run, hints)| (run.start.max(pages.start)..run.end.min(pages.end), hints.clone()));
        recorded.chain(self.0.gaps(&pages).map(|gap| (gap, PageHints::default()))).collect()
    }

    /// Applies `change` to the pages that `addresses` touches.
    pub fn update(&mut self, addresses: Range<usize>, change: impl Fn(&mut PageHints)) {
        for (pages, mut hints) in self.list_runs(addresses) {
            change(&mut hints);
            self.0.insert(pages, hints);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn update_covers_every_touched_page() {
        let mut hints = MemoryHints::default();
        hints.update(PAGE_SIZE + 1..2 * PAGE_SIZE + 1, |hints| hints.is_read_mostly = true);
        let is_read_mostly = |page| hints.list_runs(page * PAGE_SIZE..page * PAGE_SIZE + 1)[0].1.is_read_mostly;
        assert_eq!([0, 1, 2, 3].map(is_read_mostly), [false, true, true, false]);
    }
}
