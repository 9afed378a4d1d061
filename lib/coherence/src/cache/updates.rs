//! Applies the GPU's writes, which the worker reports as updates.

use std::collections::BTreeMap;

use zerocopy::IntoBytes;

use super::{
    blocks::Access,
    channel::{Transport, Update},
    region::{MemoryKind, Region},
    state::{Result, State},
    userfault::InstallMode,
};
use crate::{
    geometry::{PAGE_BYTES, split_into_blocks},
    patch::{self, LINE_BYTES, Line, Patch},
};

#[derive(PartialEq, Eq)]
pub enum Applied {
    Nothing,
    UpToLimit,
    /// Later updates had to be applied too, so a snapshot at the limit is outdated.
    PastLimit,
}

impl<T: Transport> State<T> {
    /// Makes the GPU's writes that the worker has reported visible. Returns whether there were any.
    pub fn apply_updates(&mut self) -> Result<bool> {
        Ok(self.apply_updates_through(u64::MAX)? != Applied::Nothing)
    }

    pub fn apply_updates_through(&mut self, max_sequence: u64) -> Result<Applied> {
        let mut update = Update::default();
        if !self.inbox.drain_into(&mut update, max_sequence) {
            return Ok(Applied::Nothing);
        }
        self.apply_update(update)
    }

    pub fn apply_update(&mut self, mut update: Update) -> Result<Applied> {
        let mut retained = Vec::new();
        while !update.invalidated.is_empty() {
            let mut victims = std::mem::take(&mut update.invalidated);
            victims.append(&mut retained);
            victims.sort_unstable();
            victims.dedup();
            let runs = self.blocks.group_runs(&victims, |_| true);
            self.write_back(&victims)?;
            runs.into_iter().for_each(|run| self.blocks.clear_history(run.range));
            // A block that cannot be evicted gets its new contents as patches.
            for run in self.blocks.group_runs(&victims, |_| true) {
                self.channel.request_resend(&run.range)?;
                retained.extend(split_into_blocks(run.range).map(|block| block.start));
                self.inbox.drain_into(&mut update, u64::MAX);
                update.has_resent = true;
            }
        }
        if update.has_resent {
            update.patches = self.shadows.reorder_patches(&update.patches);
        }
        self.channel.0.wait_for_downloads();
        self.last_atomic_patch = None;
        self.apply_patches(&update.patches, &mut update.conflicts)?;
        update.conflicts.iter().for_each(|&address| self.channel.0.report_conflict(address));
        Ok(if update.has_resent { Applied::PastLimit } else { Applied::UpToLimit })
    }

    /// Appends an address for each patch that replaces a write of the CPU's to `conflicts`.
    ///
    /// Paged blocks are absent while they change, so that no thread sees a flag before its data.
    fn apply_patches(&mut self, patches: &[Patch], conflicts: &mut Vec<usize>) -> Result {
        let find_block = |patch: &Patch| self.blocks.find_start(patch.address);
        let mut starts: Vec<_> = patches.iter().filter_map(find_block).collect();
        starts.sort_unstable();
        starts.dedup();
        let is_single_store = patch::is_single_store(patches);
        if is_single_store {
            for run in self.blocks.group_runs(&starts, |block| block.access == Access::ReadOnly) {
                if self.page_table().is_still_mapped(&run.to_local_pages(&run.range), run.kind) {
                    self.make_writable(&run, false)?;
                }
            }
        } else {
            self.protect_blocks(&starts)?;
        }
        let mut replacements = self.detach_blocks(&starts)?;
        let relocated = if is_single_store { Vec::new() } else { self.relocate_blocks(&starts) };
        let mut last_mapped = None;
        for patch in patches {
            if let Some((run, lines)) = replacements.range_mut(..=patch.address).next_back().map(|(_, entry)| entry)
                && run.range.contains(&patch.address)
            {
                let line = &mut lines[(patch.address - run.range.start) / LINE_BYTES];
                let shadow = self.shadows.iter_overlapping(patch.range()).next();
                let (mask, conflict) = shadow.map_or((patch.mask, None), |shadow| shadow.merge(patch, line));
                patch::merge_line(line, mask, &patch.words);
                conflicts.extend(conflict);
                continue;
            }
            let relocation = relocated.iter().find(|(run, _)| run.range.contains(&patch.address));
            for shadow in self.shadows.iter_overlapping(patch.range()) {
                if let Some((run, address)) = relocation {
                    // SAFETY: the run's pages are at `address`.
                    conflicts.extend(unsafe { shadow.apply_at(patch, address + (patch.address - run.range.start)) });
                } else if last_mapped == Some(shadow.range().start) || shadow.is_mapped() {
                    last_mapped = Some(shadow.range().start);
                    conflicts.extend(shadow.apply(patch));
                }
            }
        }
        for (run, address) in relocated {
            // SAFETY: `relocate_blocks` returned both.
            unsafe { self.page_table().restore(&run.to_local_pages(&run.range), address) }?;
        }
        for (run, lines) in replacements.into_values() {
            let is_compared = self.shadows.iter_range(run.range.clone()).next().is_some();
            self.page_table().userfault.install(
                &run.to_local_pages(&run.range),
                lines.as_ptr() as usize,
                if is_compared { InstallMode::Writable } else { InstallMode::Protected },
            )?;
            self.blocks.update(run.range, |block| {
                block.access = if is_compared { Access::Compared } else { Access::ReadOnly }
            });
        }
        Ok(())
    }

    /// Moves the pinned blocks at `starts` that could not be made read-only, and returns each run with its new address.
    /// Registered memory stays, because it may belong to a file.
    fn relocate_blocks(&self, starts: &[usize]) -> Vec<(Region, usize)> {
        let runs = self.blocks.group_runs(starts, |block| block.access == Access::Compared).into_iter();
        let relocate = |run: Region| {
            // SAFETY: the caller restores the pages, and holds the lock that a fault needs.
            let address = unsafe { self.page_table().relocate(&run.to_local_pages(&run.range)) };
            Some((run, address.ok()?))
        };
        runs.filter(|run| run.kind == MemoryKind::Pinned).filter_map(relocate).collect()
    }

    /// Removes the pages of the read-only blocks at `starts`, and returns each block with its contents.
    fn detach_blocks(&self, starts: &[usize]) -> Result<BTreeMap<usize, (Region, Vec<Line>)>> {
        let mut contents = BTreeMap::new();
        for run in self.blocks.group_runs(starts, |block| block.access == Access::ReadOnly) {
            let pages = run.to_local_pages(&run.range);
            if !self.page_table().is_still_mapped(&pages, run.kind) {
                continue;
            }
            for block in split_into_blocks(run.range.clone()).map(|range| run.slice(range)) {
                let mut lines = vec![Line::default(); block.range.len().next_multiple_of(PAGE_BYTES) / LINE_BYTES];
                let bytes = lines.as_mut_bytes();
                // SAFETY: the pages are present and write-protected.
                unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(block.local as _, bytes.len()) };
                contents.insert(block.range.start, (block, lines));
            }
            // SAFETY: the caller installs the contents again.
            unsafe { self.page_table().discard(&pages) }?;
        }
        Ok(contents)
    }
}
