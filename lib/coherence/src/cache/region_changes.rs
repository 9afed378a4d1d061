//! Adds regions to the cache, and removes them.

use std::ops::Range;

use super::{
    blocks::Access,
    channel::{Transport, Update},
    pages::{self, PageTable},
    region::{Contents, Region},
    state::{ALL_ADDRESSES, Result, ScanBudget, State},
};
use crate::{
    shadow::Shadow,
    wire::{Operation, WatchMode},
};

impl<T: Transport> State<T> {
    pub fn add_region(&mut self, region: &Region, contents: Contents) -> Result {
        // An update may remain for memory that had these addresses before.
        self.apply_updates()?;
        if region.is_shared {
            self.shared_starts.push(region.range.start);
            self.release()?;
        }
        let mut paged = region.find_pageable_range();
        if paged.is_empty() || !self.try_add_paged(&region.slice(paged.clone()), contents)? {
            paged = region.range.end..region.range.end;
        }
        let edges = [region.range.start..paged.start, paged.end..region.range.end];
        edges
            .into_iter()
            .filter(|edge| !edge.is_empty())
            .try_for_each(|edge| self.add_compared(&region.slice(edge), contents))
    }

    fn try_add_paged(&mut self, region: &Region, contents: Contents) -> Result<bool> {
        let pages = region.padded_pages();
        let Some(page_table) =
            self.page_table.as_ref().filter(|table| contents != Contents::InClient || table.userfault.can_move)
        else {
            return Ok(false);
        };
        if contents == Contents::InClient && pages::populate(&pages).is_err()
            || page_table.userfault.register(&pages, true).is_err()
        {
            return Ok(false);
        }
        self.blocks.add_region(region.clone());
        if contents == Contents::InClient {
            self.insert_run(region, region.range.start, Access::Exclusive, false);
            self.write_back(&self.blocks.select(region.range.clone(), |block| block.is_transient))?;
            self.watch_resident_blocks()?;
        } else {
            // SAFETY: the worker has the contents. A neighbour's huge page may have made some pages present.
            unsafe { page_table.discard(&pages) }?;
        }
        Ok(true)
    }

    fn add_compared(&mut self, region: &Region, contents: Contents) -> Result {
        self.capture_shadows(region, None);
        if contents == Contents::InWorker {
            self.channel.request_resend(&region.range)?;
            return self.apply_updates().map(drop);
        }
        if contents == Contents::InClient {
            self.write_shadows(region.range.clone())?;
        }
        self.channel.post(Operation::Watch, WatchMode::Patched, &region.range)
    }

    /// Adds pinned memory that both sides have mapped until now, and replaces the client's pages with private ones. A
    /// concurrent write reaches either the worker's pages or the new ones, and so is never lost.
    pub fn unshare_region(&mut self, region: &Region) -> Result {
        self.apply_updates()?;
        self.capture_shadows(region, None);
        let pages = region.padded_pages();
        // SAFETY: the pages belong to the region, and the shadow copies hold its contents.
        unsafe {
            pages::replace_with_private(&pages, self.shadows.iter_range(region.range.clone()).map(Shadow::bytes))
        }?;
        let can_page = |table: &PageTable| table.userfault.can_move && table.userfault.register(&pages, true).is_ok();
        if !self.page_table.as_ref().is_some_and(can_page) {
            self.channel.request_resend(&region.range)?;
            return self.apply_updates().map(drop);
        }
        self.blocks.add_region(region.clone());
        self.insert_run(region, region.range.start, Access::Compared, false);
        self.shadows
            .iter_overlapping(region.range.clone())
            .for_each(|shadow| shadow.data = Some(ScanBudget::default()));
        let invalidated = self.blocks.select(region.range.clone(), |_| true);
        self.apply_update(Update { invalidated, ..Update::default() }).map(drop)
    }

    /// Removes the regions that start in `range`.
    pub fn remove_regions(&mut self, range: Range<usize>, contents: Contents) -> Result {
        if contents == Contents::InWorker {
            self.write_back(&[])?;
        }
        self.apply_updates()?;
        for region in self.blocks.list_regions(range.clone()) {
            if contents == Contents::InClient {
                self.fetch_absent(&region)?;
            }
            self.blocks.remove_region(&region);
            // This fails only if the program has unmapped the memory.
            let _ = self.page_table().userfault.unregister(&region.padded_pages());
        }
        self.read_ahead = None;
        self.exclusive.retain(|start| !range.contains(start));
        self.shared_starts.retain(|start| !range.contains(start));
        self.shadows.remove(range.clone());
        self.channel.post(Operation::Unwatch, WatchMode::Unwatched, &range)
    }

    /// Makes all paged memory inaccessible. Without the userfaultfd, its absent pages would read as zeros.
    pub fn revoke_paged_regions(&mut self) {
        for region in self.blocks.list_regions(ALL_ADDRESSES) {
            self.blocks.remove_region(&region);
            self.shadows.remove(region.range.clone());
            self.page_table().revoke(&region.to_local_pages(&region.range));
        }
    }
}
