//! Shadow copies: the contents of blocks as both sides last knew them. What differs from them was written locally.

use std::{collections::BTreeMap, io::IoSliceMut, ops::Range};

use nix::{
    errno::Errno,
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};
use zerocopy::IntoBytes;

use crate::{
    geometry::BLOCK_BYTES,
    patch::{self, Change, LINE_BYTES, Line, Patch},
};

/// How many passes [`ShadowSet::collect_patches`] makes before it stops the writers, and again before it gives up.
const MAX_PASSES: usize = 3;

/// The shadow copy of one block, with the owner's data about it.
pub struct Shadow<T> {
    /// The block's addresses in the worker.
    range: Range<usize>,
    /// The address of the first line in this process.
    local: usize,
    /// The program can unmap the memory at any time, so the kernel reads it for us.
    may_be_unmapped: bool,
    lines: Box<[Line]>,
    pub data: T,
}

impl<T> Shadow<T> {
    /// Copies the block `range`, whose first byte is at `local` in this process.
    ///
    /// # Safety
    /// `local` and `range.start` have the same offset in a page. Unless `may_be_unmapped`, the block stays mapped while
    /// the shadow exists.
    pub unsafe fn capture(range: Range<usize>, local: usize, may_be_unmapped: bool, data: T) -> Self {
        let padding = range.start % LINE_BYTES;
        let lines = vec![Line::default(); (padding + range.len()).div_ceil(LINE_BYTES)].into_boxed_slice();
        let mut shadow = Self { range, local: local - padding, may_be_unmapped, lines, data };
        let mut buffer = Vec::new();
        if let Some(source) = shadow.find_source(&mut buffer) {
            for (index, line) in shadow.lines.iter_mut().enumerate() {
                // SAFETY: `find_source` returned readable lines.
                *line = unsafe { patch::load_line(source + index * LINE_BYTES) };
            }
        }
        shadow
    }

    pub fn range(&self) -> &Range<usize> {
        &self.range
    }

    pub fn bytes(&self) -> &[u8] {
        &self.lines.as_bytes()[self.range.start % LINE_BYTES..][..self.range.len()]
    }

    /// The cost of one comparison, in bytes. A system call costs about as much as comparing one block.
    fn scan_cost(&self) -> usize {
        self.range.len() + if self.may_be_unmapped { BLOCK_BYTES } else { 0 }
    }

    fn first_line(&self) -> usize {
        self.range.start / LINE_BYTES * LINE_BYTES
    }

    /// Returns the address of the block's current lines, which may be in `buffer`, or `None` if it has been unmapped.
    fn find_source(&self, buffer: &mut Vec<Line>) -> Option<usize> {
        if !self.may_be_unmapped {
            return Some(self.local);
        }
        buffer.resize(self.lines.len(), Line::default());
        let source = RemoteIoVec { base: self.local, len: size_of_val(&*self.lines) };
        match process_vm_readv(Pid::this(), &mut [IoSliceMut::new(buffer.as_mut_bytes())], &[source]) {
            Ok(len) => (len == source.len).then_some(buffer.as_ptr() as usize),
            Err(Errno::EFAULT) => None,
            // A seccomp filter denies the call.
            Err(_) => Some(self.local),
        }
    }

    /// Returns the address of the block's current lines if they differ from the shadow copy.
    fn find_changed_source(&self, buffer: &mut Vec<Line>) -> Option<usize> {
        let (source, expected) = (self.find_source(buffer)?, self.bytes());
        let actual = source + self.range.start % LINE_BYTES;
        // SAFETY: `find_source` returned readable lines. A racing write is found now or in a later scan.
        (unsafe { libc::memcmp(actual as _, expected.as_ptr().cast(), expected.len()) } != 0).then_some(source)
    }

    /// Appends the lines at `source` that differ to `changes`, and copies them.
    fn record_changes(&mut self, source: usize, skips_flags: bool, changes: &mut Vec<Change>) {
        let first_line = self.first_line();
        for (index, old) in self.lines.iter_mut().enumerate() {
            let address = first_line + index * LINE_BYTES;
            // SAFETY: `source` came from `find_source`.
            let new = unsafe { patch::load_line(source + index * LINE_BYTES) };
            let mask = patch::diff_lines(old, &new) & patch::mask_range(address, &self.range);
            if mask != 0 {
                let change = Change::new(self.range.start, address, mask, old, &new);
                if !(skips_flags && change.is_probable_flag()) {
                    changes.push(change);
                    *old = new;
                }
            }
        }
    }

    /// Copies the part of `patch` that is new to this block. Returns the mask of that part, and the address of a byte in
    /// it that has also been written locally. `current` holds the line's contents in memory.
    pub fn merge(&mut self, patch: &Patch, current: &Line) -> (u64, Option<usize>) {
        let index = (patch.address - self.first_line()) / LINE_BYTES;
        let line = &mut self.lines[index];
        let mask = patch.mask & patch::mask_range(patch.address, &self.range) & patch::diff_lines(line, &patch.words);
        let conflicting = mask & patch::diff_lines(line, current);
        patch::merge_line(line, mask, &patch.words);
        (mask, (conflicting != 0).then(|| patch.address + conflicting.trailing_zeros() as usize))
    }

    /// Writes `patch` to the shadow copy and to memory. Returns the address of a locally written byte that it replaced.
    pub fn apply(&mut self, patch: &Patch) -> Option<usize> {
        // SAFETY: the line is mapped, by the contract of `capture` or by the caller's check of `is_mapped`.
        unsafe { self.apply_at(patch, self.local + (patch.address - self.first_line())) }
    }

    /// Like [`Self::apply`], while the patch's line is at the address `line`.
    ///
    /// # Safety
    /// `line` is writable.
    pub unsafe fn apply_at(&mut self, patch: &Patch, line: usize) -> Option<usize> {
        // SAFETY: guaranteed by the caller.
        unsafe {
            let (mask, conflict) = self.merge(patch, &patch::load_line(line));
            patch::store_line(line, mask, &patch.words);
            conflict
        }
    }

    pub fn is_mapped(&self) -> bool {
        self.find_source(&mut Vec::new()).is_some()
    }

    /// Returns patches that cover the whole block.
    pub fn to_patches(&self) -> impl Iterator<Item = Patch> {
        let addresses = (self.first_line()..).step_by(LINE_BYTES);
        let to_patch = |(address, &words)| Patch { address, mask: patch::mask_range(address, &self.range), words };
        addresses.zip(&self.lines).map(to_patch)
    }
}

/// Disjoint shadow copies, by their start in the worker.
pub struct ShadowSet<T> {
    shadows: BTreeMap<usize, Shadow<T>>,
    scan_cost: usize,
    buffer: Vec<Line>,
}

impl<T> Default for ShadowSet<T> {
    fn default() -> Self {
        Self { shadows: BTreeMap::new(), scan_cost: 0, buffer: Vec::new() }
    }
}

impl<T> ShadowSet<T> {
    pub fn is_empty(&self) -> bool {
        self.shadows.is_empty()
    }

    pub fn scan_cost(&self) -> usize {
        self.scan_cost
    }

    pub fn insert(&mut self, shadow: Shadow<T>) {
        self.scan_cost += shadow.scan_cost();
        self.scan_cost -= self.shadows.insert(shadow.range.start, shadow).map_or(0, |old| old.scan_cost());
    }

    /// Removes the shadows that start in `range`.
    pub fn remove(&mut self, range: Range<usize>) {
        self.scan_cost -= self.shadows.extract_if(range, |_, _| true).map(|(_, old)| old.scan_cost()).sum::<usize>();
    }

    /// Iterates over the shadows that start in `range`.
    pub fn iter_range(&self, range: Range<usize>) -> impl Iterator<Item = &Shadow<T>> {
        self.shadows.range(range).map(|(_, shadow)| shadow)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Shadow<T>> {
        self.shadows.values_mut()
    }

    /// Iterates over the shadows that overlap `range`, from the last. Small registered ranges can share a line.
    pub fn iter_overlapping(&mut self, range: Range<usize>) -> impl Iterator<Item = &mut Shadow<T>> {
        let candidates = self.shadows.range_mut(..range.end).rev().map(|(_, shadow)| shadow);
        candidates.take_while(move |shadow| shadow.range.end > range.start)
    }

    /// Combines `patches`, of which later ones take precedence, into what they change, in the order in which to apply it.
    pub fn reorder_patches(&mut self, patches: &[Patch]) -> Vec<Patch> {
        let mut combined = BTreeMap::<usize, Patch>::new();
        for patch in patches {
            let entry = combined.entry(patch.address).or_insert(*patch);
            entry.mask |= patch.mask;
            patch::merge_line(&mut entry.words, patch.mask, &patch.words);
        }
        let to_change = |patch: &Patch| {
            // A byte with no shadow copy counts as changed.
            let mut old = patch.words.map(|word| !word);
            for shadow in self.iter_overlapping(patch.range()) {
                let line = &shadow.lines[(patch.address - shadow.first_line()) / LINE_BYTES];
                patch::merge_line(&mut old, patch::mask_range(patch.address, &shadow.range), line);
            }
            Change::new(0, patch.address, patch.mask & patch::diff_lines(&old, &patch.words), &old, &patch.words)
        };
        let changes: Vec<_> = combined.values().map(to_change).filter(|change| change.mask != 0).collect();
        let to_patch = |change: Change| Patch { mask: change.mask, ..combined[&change.address] };
        patch::order_for_delivery(&changes).into_iter().map(to_patch).collect()
    }

    /// Returns the start of each block that differs from its shadow copy.
    pub fn list_changed(&mut self) -> Vec<usize> {
        let changed = self.shadows.values().filter(|shadow| shadow.find_changed_source(&mut self.buffer).is_some());
        changed.map(|shadow| shadow.range.start).collect()
    }

    /// Returns what has been written locally since the last call, in the order in which to apply it. Calls
    /// `on_change` with each shadow that it updates.
    ///
    /// A pass can miss data and still see the flag that was written after it. So passes repeat until one finds nothing,
    /// which makes the result a consistent snapshot. If writes go on, it calls `stop_writers` after each pass until that
    /// returns a guard. If they still go on, the last pass leaves probable flags for later.
    pub fn collect_patches<Guard>(
        &mut self,
        mut on_change: impl FnMut(&mut Shadow<T>),
        mut stop_writers: impl FnMut() -> Option<Guard>,
    ) -> Vec<Patch> {
        let mut changes = Vec::new();
        let mut is_stable = |skips_flags| {
            let known_count = changes.len();
            for shadow in self.shadows.values_mut() {
                if let Some(source) = shadow.find_changed_source(&mut self.buffer) {
                    shadow.record_changes(source, skips_flags, &mut changes);
                    on_change(shadow);
                }
            }
            changes.len() == known_count
        };
        for pass in 1.. {
            if is_stable(false) {
                break;
            }
            if let Some(_guard) = (pass >= MAX_PASSES).then(&mut stop_writers).flatten() {
                let _ = (1..=MAX_PASSES).any(|pass| is_stable(pass == MAX_PASSES));
                break;
            }
        }
        if changes.is_empty() {
            return Vec::new();
        }
        patch::combine_changes(&mut changes);
        let mut shadow = &self.shadows[&changes[0].block];
        let to_patch = |Change { block, address, mask, .. }| {
            if shadow.range.start != block {
                shadow = &self.shadows[&block];
            }
            Patch { address, mask, words: shadow.lines[(address - shadow.first_line()) / LINE_BYTES] }
        };
        patch::order_for_delivery(&changes).into_iter().map(to_patch).collect()
    }
}
