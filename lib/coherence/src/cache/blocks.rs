//! The table of paged regions and their resident blocks. It holds data only.

use std::{collections::BTreeMap, ops::Range};

use rangemap::RangeMap;

use super::{
    channel::MAX_TRANSFER_BYTES,
    policy,
    region::{MemoryKind, Region},
};
use crate::geometry::{BLOCK_BYTES, cover_pages, split_into_blocks};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Write-protected.
    ReadOnly,
    /// Writable, with a shadow copy that shows what the CPU has written.
    Compared,
    /// Writable while the GPU is idle. The whole block is written back, so it needs no shadow copy.
    Exclusive,
}

#[derive(Clone, Copy)]
pub struct Block {
    pub end: usize,
    pub access: Access,
    /// The worker reports the GPU's writes to it.
    pub is_watched: bool,
    /// The next submission evicts it.
    pub is_transient: bool,
    pub level: u8,
    pub expiry_round: u64,
}

#[derive(Default)]
pub struct BlockTable {
    /// By their start in the worker.
    regions: BTreeMap<usize, Region>,
    /// Each region's start in the worker, by its start in the client.
    starts_by_local: BTreeMap<usize, usize>,
    blocks: BTreeMap<usize, Block>,
    /// The level of each evicted block, and the round of its eviction.
    history: RangeMap<usize, (u8, u64)>,
    pub round: u64,
    /// No block expires before this round.
    next_expiry_round: Option<u64>,
    may_have_transient: bool,
}

impl BlockTable {
    pub fn add_region(&mut self, region: Region) {
        self.starts_by_local.insert(region.local, region.range.start);
        self.regions.insert(region.range.start, region);
    }

    pub fn remove_region(&mut self, region: &Region) {
        self.regions.remove(&region.range.start);
        self.starts_by_local.remove(&region.local);
        self.blocks.extract_if(region.range.clone(), |_, _| true).for_each(drop);
        self.history.remove(region.range.clone());
    }

    /// Returns the regions that start in `range`.
    pub fn list_regions(&self, range: Range<usize>) -> Vec<Region> {
        self.regions.range(range).map(|(_, region)| region.clone()).collect()
    }

    /// Returns the region of the resident block at `start`.
    pub fn get_region(&self, start: usize) -> &Region {
        self.regions.range(..=start).next_back().expect("a block belongs to a region").1
    }

    /// Returns the region whose pages hold the client's address `local`, and the start of the block for that address.
    pub fn find_by_local(&self, local: usize) -> Option<(Region, usize)> {
        let region = &self.regions[self.starts_by_local.range(..=local).next_back()?.1];
        let address = region.range.start + (local - region.local);
        let start = region.range.start.max(address / BLOCK_BYTES * BLOCK_BYTES);
        cover_pages(&region.range).contains(&address).then(|| (region.clone(), start))
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    pub fn get(&self, start: usize) -> Option<&Block> {
        self.blocks.get(&start)
    }

    /// Returns the start of the resident block that holds `address`.
    pub fn find_start(&self, address: usize) -> Option<usize> {
        self.blocks.range(..=address).next_back().filter(|(_, block)| address < block.end).map(|(&start, _)| start)
    }

    /// Returns the start of each resident block in `range` that satisfies `predicate`.
    pub fn select(&self, range: Range<usize>, predicate: impl Fn(&Block) -> bool) -> Vec<usize> {
        self.blocks.range(range).filter(|(_, block)| predicate(block)).map(|(&start, _)| start).collect()
    }

    pub fn update(&mut self, range: Range<usize>, change: impl Fn(&mut Block)) {
        self.blocks.range_mut(range).for_each(|(_, block)| change(block));
    }

    /// Joins the resident blocks among the ascending `starts` that satisfy `predicate` into runs within one region.
    pub fn group_runs(&self, starts: &[usize], predicate: impl Fn(&Block) -> bool) -> Vec<Region> {
        let mut runs: Vec<Region> = Vec::new();
        for &start in starts {
            let Some(block) = self.get(start).filter(|block| predicate(block)) else { continue };
            match runs.last_mut().filter(|run| run.range.end == start && !self.regions.contains_key(&start)) {
                Some(run) => run.range.end = block.end,
                None => runs.push(self.get_region(start).slice(start..block.end)),
            }
        }
        runs
    }

    /// Makes `run` resident. `is_active` says whether the GPU may be running.
    pub fn insert_run(&mut self, run: &Region, fault_start: usize, access: Access, is_active: bool) {
        let (len, is_managed) = (run.range.len(), run.kind == MemoryKind::Managed);
        let is_cheap_to_watch = !is_managed && len <= policy::SMALL_RUN_BYTES;
        let is_premature = |&&(level, round): &&(u8, u64)| self.round - round <= policy::compute_lifetime(len, level);
        let previous = self.history.get(&fault_start).filter(is_premature).filter(|_| is_active || is_cheap_to_watch);
        let level = previous.map_or(0, |(level, _)| policy::MAX_LEVEL.min(level + 1));
        let (is_transient, expiry_round) =
            (level == 0 && !is_cheap_to_watch, self.round + policy::compute_lifetime(len, level));
        let block = |end| Block { end, access, is_watched: is_active, is_transient, level, expiry_round };
        self.blocks.extend(split_into_blocks(run.range.clone()).map(|range| (range.start, block(range.end))));
        self.may_have_transient |= is_transient;
        self.next_expiry_round = Some(self.next_expiry_round.unwrap_or(u64::MAX).min(expiry_round));
    }

    pub fn remove_run(&mut self, range: Range<usize>) {
        let level = self.blocks.extract_if(range.clone(), |_, _| true).map(|(_, block)| block.level).max();
        self.history.insert(range, (level.unwrap_or(0), self.round));
    }

    /// Forgets that the blocks in `range` were evicted, so that their next fault starts at level 0.
    pub fn clear_history(&mut self, range: Range<usize>) {
        self.history.remove(range);
    }

    /// Whether [`Self::take_victims`] might return any.
    pub fn may_have_victims(&self, includes_transient: bool) -> bool {
        includes_transient && self.may_have_transient || self.next_expiry_round.is_some_and(|round| round <= self.round)
    }

    /// Returns the start of each block that is due for eviction. One that cannot be evicted gets a new lifetime.
    pub fn take_victims(&mut self, includes_transient: bool) -> Vec<usize> {
        let mut victims = Vec::new();
        if self.may_have_victims(includes_transient) {
            for (&start, block) in &mut self.blocks {
                if block.expiry_round <= self.round || includes_transient && block.is_transient {
                    victims.push(start);
                    (block.is_transient, block.expiry_round) = (false, self.round + policy::compute_lifetime(1, 0));
                }
            }
            self.next_expiry_round = self.blocks.values().map(|block| block.expiry_round).min();
            self.may_have_transient &= !includes_transient;
        }
        victims
    }

    /// Returns the run of absent blocks to fetch for a fault in the block at `start`, and the absent blocks after it
    /// that are worth reading ahead.
    pub fn plan_fetch(&self, region: &Region, start: usize) -> (Region, Region) {
        let window = self.choose_window(region, start, |_| true);
        let gap_start = self.blocks.range(window.start..start).next_back().map_or(window.start, |(_, block)| block.end);
        let gap_end = self.blocks.range(start..window.end).next().map_or(window.end, |(&next, _)| next);
        let latest_start = gap_end.saturating_sub(MAX_TRANSFER_BYTES).next_multiple_of(BLOCK_BYTES);
        let run_start = start.min(latest_start).max(gap_start);
        let run_end = gap_end.min((run_start + MAX_TRANSFER_BYTES) / BLOCK_BYTES * BLOCK_BYTES);
        (region.slice(run_start..run_end), region.slice(run_end..gap_end))
    }

    /// Returns the run of read-only blocks to make writable for a write fault in the block at `start`.
    pub fn plan_write(&self, region: &Region, start: usize) -> Region {
        let window = self.choose_window(region, start, |block| block.access != Access::ReadOnly);
        let candidates = self.select(start..window.end.min(start + MAX_TRANSFER_BYTES), |_| true);
        self.group_runs(&candidates, |block| block.access == Access::ReadOnly).swap_remove(0)
    }

    fn choose_window(&self, region: &Region, start: usize, is_in_use: impl Fn(&Block) -> bool) -> Range<usize> {
        let clip = |window: &Range<usize>| window.start.max(region.range.start)..window.end.min(region.range.end);
        let count_bytes = |window: &Range<usize>| {
            BLOCK_BYTES * self.blocks.range(clip(window)).filter(|(_, block)| is_in_use(block)).count()
        };
        clip(&policy::choose_window(start, BLOCK_BYTES * self.blocks.len(), count_bytes))
    }

    /// Returns the absent parts of `region`, in runs that one command can read.
    pub fn list_absent_runs(&self, region: &Region) -> Vec<Region> {
        let mut runs: Vec<Region> = Vec::new();
        for block in split_into_blocks(region.range.clone()).filter(|block| self.get(block.start).is_none()) {
            match runs
                .last_mut()
                .filter(|run| run.range.end == block.start && block.end - run.range.start <= MAX_TRANSFER_BYTES)
            {
                Some(run) => run.range.end = block.end,
                None => runs.push(region.slice(block)),
            }
        }
        runs
    }
}
