//! Sends the CPU's writes to the worker, and evicts blocks.

use std::{ops::Range, time::Instant};

use super::{
    blocks::Access,
    channel::Transport,
    pages, policy,
    region::Region,
    state::{ALL_ADDRESSES, Result, ScanBudget, State, choose_watch_mode},
};
use crate::{
    geometry::BLOCK_BYTES,
    patch,
    shadow::Shadow,
    wire::{Operation, WatchMode},
};

impl<T: Transport> State<T> {
    /// Prepares for work on the GPU: sends the CPU's writes, and has the worker watch what stays resident.
    pub fn release(&mut self) -> Result {
        self.read_ahead = None;
        let mut victims = self.blocks.take_victims(true);
        victims.extend(std::mem::take(&mut self.atomic_starts));
        victims.sort_unstable();
        victims.dedup();
        let result = self.write_back(&victims);
        self.is_idle = false;
        result?;
        self.watch_resident_blocks()
    }

    /// Exchanges writes with a kernel that may be running. Returns whether there were any.
    pub fn tick(&mut self) -> Result<bool> {
        self.channel.0.poll();
        let has_received = self.apply_updates()?;
        if self.last_atomic_patch.is_some_and(|instant| instant.elapsed() < policy::ATOMIC_PATCH_INTERVAL) {
            return Ok(has_received);
        }
        self.blocks.round += 1;
        let victims = self.blocks.take_victims(false);
        Ok(self.write_back(&victims)? | has_received)
    }

    pub fn watch_resident_blocks(&mut self) -> Result {
        if !self.is_idle && std::mem::take(&mut self.may_have_unwatched) {
            for run in self.blocks.group_runs(&self.blocks.select(ALL_ADDRESSES, |block| !block.is_watched), |_| true) {
                self.channel.post(Operation::Watch, choose_watch_mode(&run), &run.range)?;
                self.blocks.update(run.range, |block| block.is_watched = true);
            }
        }
        Ok(())
    }

    /// Sends all that the CPU has written, and evicts the blocks at the ascending `victims` where possible. Returns
    /// whether a compared block had changed.
    pub fn write_back(&mut self, victims: &[usize]) -> Result<bool> {
        let mut exclusive = std::mem::take(&mut self.exclusive);
        exclusive.sort_unstable();
        let mut demoted = [victims, &exclusive].concat();
        for shadow in self.shadows.iter_mut() {
            match &mut shadow.data {
                Some(budget) if budget.remaining == 0 => {
                    budget.remaining = policy::compute_scan_budget(1);
                    demoted.push(shadow.range().start);
                }
                Some(budget) => budget.remaining -= 1,
                None => {}
            }
        }
        demoted.sort_unstable();
        demoted.dedup();
        self.protect_blocks(&demoted)?;
        self.write_exclusive_blocks(&exclusive)?;
        let renew_budget = |shadow: &mut Shadow<Option<ScanBudget>>| {
            shadow.data.iter_mut().for_each(|budget| budget.remaining = budget.remaining.max(budget.initial));
        };
        let stop_writers = || {
            let writable = self.blocks.select(ALL_ADDRESSES, |block| block.access == Access::Compared);
            let runs = self.blocks.group_runs(&writable, |_| true);
            let pages = runs.iter().map(|run| run.to_local_pages(&run.range)).collect();
            Some(self.page_table.as_ref().map(|table| table.block_writes(pages)))
        };
        let patches = self.shadows.collect_patches(renew_budget, stop_writers);
        let is_atomic = !self.is_idle
            && !patch::is_single_store(&patches)
            && patches.iter().any(|patch| self.channel.0.may_be_polled(patch.first_byte()));
        if is_atomic {
            self.last_atomic_patch = Some(Instant::now());
        }
        self.channel.send_patches(&patches, is_atomic)?;
        for run in self.blocks.group_runs(&demoted, |block| block.access == Access::ReadOnly) {
            self.shadows.remove(run.range);
        }
        for run in self.blocks.group_runs(victims, |block| block.access == Access::ReadOnly) {
            self.evict_run(&run)?;
        }
        Ok(!patches.is_empty())
    }

    /// Makes the blocks at the ascending `starts` read-only, apart from those that a device may be writing to. Their
    /// shadow copies remain.
    pub fn protect_blocks(&mut self, starts: &[usize]) -> Result {
        for run in self.blocks.group_runs(starts, |block| block.access != Access::ReadOnly) {
            let mut start = run.range.start;
            while start < run.range.end {
                let mut end = self.protect_prefix(&run.slice(start..run.range.end))?;
                if end == start {
                    // A fork leaves pages shared, and a run can span two mappings.
                    end = run.range.end.min((start + 1).next_multiple_of(BLOCK_BYTES));
                    let pages = run.to_local_pages(&(start..end));
                    if self.page_table().userfault.can_move && pages::populate(&pages).is_ok() {
                        self.protect_prefix(&run.slice(start..end))?;
                    }
                }
                start = end;
            }
        }
        Ok(())
    }

    /// Makes as many leading blocks of `run` read-only as it can, and returns the address at which they end.
    fn protect_prefix(&mut self, run: &Region) -> Result<usize> {
        let pages = run.to_local_pages(&run.range);
        let protected_end = run.range.start + self.page_table().protect(&pages, run.kind)?;
        let whole_blocks_end = run.range.start.max(protected_end / BLOCK_BYTES * BLOCK_BYTES);
        let end = if protected_end >= run.range.end { run.range.end } else { whole_blocks_end };
        if end < protected_end && end < run.range.end {
            self.page_table().userfault.set_write_protection(&run.to_local_pages(&(end..protected_end)), false)?;
        }
        self.blocks.update(run.range.start..end, |block| block.access = Access::ReadOnly);
        Ok(end)
    }

    fn write_exclusive_blocks(&mut self, starts: &[usize]) -> Result {
        for run in self.blocks.group_runs(starts, |block| block.access == Access::ReadOnly) {
            // SAFETY: the pages are present and write-protected.
            let bytes = unsafe { std::slice::from_raw_parts(run.local as _, run.range.len()) };
            self.channel.write(run.range.start, bytes)?;
        }
        for run in self.blocks.group_runs(starts, |block| block.access == Access::Exclusive) {
            self.make_compared(&run);
            self.write_shadows(run.range)?;
        }
        starts.iter().for_each(|&start| self.blocks.update(start..start + 1, |block| block.is_watched = false));
        self.may_have_unwatched |= !starts.is_empty();
        Ok(())
    }

    pub fn write_shadows(&self, range: Range<usize>) -> Result {
        self.shadows.iter_range(range).try_for_each(|shadow| self.channel.write(shadow.range().start, shadow.bytes()))
    }

    fn evict_run(&mut self, run: &Region) -> Result {
        let pages = run.to_local_pages(&run.range);
        if self.page_table().is_still_mapped(&pages, run.kind) {
            // SAFETY: the run is read-only, and its changes have been sent.
            unsafe { self.page_table().discard(&pages) }?;
        }
        let is_watched = !self.blocks.select(run.range.clone(), |block| block.is_watched).is_empty();
        self.blocks.remove_run(run.range.clone());
        if is_watched { self.channel.post(Operation::Unwatch, WatchMode::Unwatched, &run.range) } else { Ok(()) }
    }
}
