//! The worker's half: executes the client's commands, and reports the GPU's writes to blocks that the client holds.
//!
//! It uses plain loads and stores, as the program's own threads would natively. So it never waits for the driver, and
//! managed memory migrates when it would natively.

use std::{
    convert::Infallible,
    ops::Range,
    time::{Duration, Instant},
};

use zerocopy::{FromBytes, IntoBytes};

use crate::{
    geometry::split_into_blocks,
    parallel::try_for_each_chunk,
    patch::Patch,
    shadow::{Shadow, ShadowSet},
    wire::{Command, MAX_INLINE_BYTES, Operation, UpdateHeader, WatchMode},
};

/// With more changed blocks than this, fetching on demand is cheaper than patching.
const MAX_PATCHED_BLOCKS: usize = 16;

/// How long a scan waits for a kernel to stop writing before it pauses the GPU, which takes about as long.
const STABLE_SNAPSHOT_TIMEOUT: Duration = Duration::from_micros(500);
/// The delay of the next periodic scan after one that paused the GPU.
const PAUSED_SCAN_INTERVAL: Duration = Duration::from_millis(20);

/// Control over the work that accesses the home memory.
pub trait Gpu {
    type Pause;

    /// Returns true if no work is running, and none can start before the current command ends. It may wait briefly.
    fn wait_until_idle(&self) -> bool;

    /// Stops all work until the result is dropped.
    fn pause(&self) -> Self::Pause;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ScanReason {
    /// The client is about to learn that some GPU work is complete.
    Synchronization,
    /// The program may be polling memory.
    Timer,
}

#[derive(Default)]
pub struct HomeMemory<G> {
    gpu: G,
    /// The input of the `QueuePatch` commands since the last `AtomicPatch`.
    queued_patches: Vec<u8>,
    /// When a scan last paused the GPU.
    last_pause: Option<Instant>,
    watched: ShadowSet<WatchMode>,
    sequence: u64,
    /// A byte that both the CPU and the GPU have written, and that no update has reported yet.
    conflict: Option<usize>,
    /// Encoded updates that the owner has yet to send.
    outbox: Vec<Vec<u8>>,
}

impl<G: Gpu> HomeMemory<G> {
    /// Whether a periodic scan would leave a kernel that never stops writing enough time to run.
    pub fn is_periodic_scan_due(&self) -> bool {
        self.last_pause.is_none_or(|instant| instant.elapsed() > PAUSED_SCAN_INTERVAL)
    }

    pub fn is_watching(&self) -> bool {
        !self.watched.is_empty()
    }

    /// Returns the messages to pass to [`crate::PageCache::receive_update`], in order and before any later reply.
    pub fn take_messages(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.outbox)
    }

    /// Queues an update with what the GPU has written, if it has written anything.
    pub fn scan(&mut self, reason: ScanReason) {
        self.scan_except(reason, &(0..0));
    }

    /// Executes `command`, and returns the sequence number of the last update. `data` is the command's input or output
    /// if it names no staging buffer.
    ///
    /// # Safety
    /// The command's range and its data are mapped. A range stays mapped for as long as it is watched.
    pub unsafe fn execute(&mut self, command: &Command, data: *mut u8) -> u64 {
        let (range, data) = (command.range(), if command.staging == 0 { data as usize } else { command.staging });
        // SAFETY: guaranteed by the caller.
        unsafe {
            match command.operation {
                Operation::Read if command.mode == WatchMode::Unwatched => copy_memory(range.start, data, command.len),
                Operation::Read => self.read_and_watch(range, command.mode, data),
                Operation::Write => {
                    self.watched.remove(range);
                    copy_memory(data, command.address, command.len);
                }
                Operation::Patch => self.apply_patches(std::slice::from_raw_parts(data as _, command.len)),
                Operation::AtomicPatch => {
                    let queued_patches = std::mem::take(&mut self.queued_patches);
                    let _pause = (!self.gpu.wait_until_idle()).then(|| self.gpu.pause());
                    self.apply_patches(&queued_patches);
                    self.apply_patches(std::slice::from_raw_parts(data as _, command.len));
                }
                Operation::QueuePatch => {
                    self.queued_patches.extend_from_slice(std::slice::from_raw_parts(data as _, command.len));
                }
                Operation::Watch => self.watch(range, command.mode),
                Operation::Resend => {
                    self.watch(range.clone(), command.mode);
                    self.scan_except(ScanReason::Synchronization, &range);
                    let patches: Vec<_> = self.watched.iter_range(range).flat_map(Shadow::to_patches).collect();
                    self.queue_update(&[], &patches);
                }
                Operation::Unwatch => self.watched.remove(range),
            }
        }
        self.sequence
    }

    unsafe fn watch(&mut self, range: Range<usize>, mode: WatchMode) {
        for block in split_into_blocks(range) {
            // SAFETY: guaranteed by the caller of `execute`.
            self.watched.insert(unsafe { Shadow::capture(block.clone(), block.start, false, mode) });
        }
    }

    /// The range may hold a flag for data in another block, so it is read in one snapshot with all watched blocks.
    unsafe fn read_and_watch(&mut self, range: Range<usize>, mode: WatchMode, output: usize) {
        // SAFETY: guaranteed by the caller of `execute`. The first copy migrates and populates pages in parallel.
        unsafe {
            copy_memory(range.start, output, range.len());
            self.watch(range.clone(), mode);
        }
        self.scan_except(ScanReason::Synchronization, &range);
        for shadow in self.watched.iter_range(range.clone()) {
            let (bytes, target) = (shadow.bytes(), output + (shadow.range().start - range.start));
            // SAFETY: the block lies in the range, whose length the output has.
            unsafe { bytes.as_ptr().copy_to_nonoverlapping(target as _, bytes.len()) };
        }
    }

    fn apply_patches(&mut self, bytes: &[u8]) {
        for patch in bytes.chunks_exact(size_of::<Patch>()).filter_map(|bytes| Patch::read_from_bytes(bytes).ok()) {
            let mut unwatched_mask = patch.mask;
            for shadow in self.watched.iter_overlapping(patch.range()) {
                self.conflict = shadow.apply(&patch).or(self.conflict);
                unwatched_mask &= !crate::patch::mask_range(patch.address, shadow.range());
            }
            if unwatched_mask != 0 {
                // SAFETY: the client patches only memory that is mapped here.
                unsafe { crate::patch::store_line(patch.address, unwatched_mask, &patch.words) };
            }
        }
    }

    /// Scans all watched blocks. Those in `excluded` are brought up to date, but left out of the update.
    fn scan_except(&mut self, reason: ScanReason, excluded: &Range<usize>) {
        let mut invalidated = self.watched.list_changed();
        if invalidated.is_empty() && self.conflict.is_none() {
            return;
        }
        let is_bulk_change = invalidated.len() > MAX_PATCHED_BLOCKS;
        invalidated.retain(|&start| {
            let may_invalidate = |shadow: &Shadow<WatchMode>| match shadow.data {
                WatchMode::Unwatched | WatchMode::Patched => false,
                WatchMode::Paged => is_bulk_change,
                WatchMode::Migrating => is_bulk_change || reason == ScanReason::Timer,
            };
            !excluded.contains(&start) && self.watched.iter_range(start..start + 1).all(may_invalidate)
        });
        invalidated.iter().for_each(|&start| self.watched.remove(start..start + 1));
        let start = Instant::now();
        let pause_gpu = || {
            (start.elapsed() > STABLE_SNAPSHOT_TIMEOUT).then(|| {
                self.last_pause = Some(Instant::now());
                self.gpu.pause()
            })
        };
        let mut patches = self.watched.collect_patches(|_| {}, pause_gpu);
        patches.retain(|patch| !excluded.contains(&patch.first_byte()));
        if !invalidated.is_empty() || !patches.is_empty() || self.conflict.is_some() {
            self.queue_update(&invalidated, &patches);
        }
    }

    fn queue_update(&mut self, mut invalidated: &[usize], mut patches: &[Patch]) {
        self.sequence += 1;
        loop {
            let addresses = split_off_message(&mut invalidated);
            let message_patches = split_off_message(&mut patches);
            let is_last_message = invalidated.is_empty() && patches.is_empty();
            let header = UpdateHeader {
                sequence: self.sequence,
                invalidated_count: u32::try_from(addresses.len()).expect("a message has few addresses"),
                is_last_message: is_last_message.into(),
                conflict_address: self.conflict.take().unwrap_or(0),
            };
            self.outbox.push([header.as_bytes(), addresses.as_bytes(), message_patches.as_bytes()].concat());
            if is_last_message {
                return;
            }
        }
    }
}

/// Removes as many leading items from `items` as one message holds, and returns them.
fn split_off_message<'a, T>(items: &mut &'a [T]) -> &'a [T] {
    items.split_off(..items.len().min(MAX_INLINE_BYTES / size_of::<T>())).unwrap_or_default()
}

/// # Safety
/// Both ranges are mapped, and do not overlap.
unsafe fn copy_memory(source: usize, target: usize, len: usize) {
    let Ok(()) = try_for_each_chunk::<Infallible>(len, |chunk| {
        // SAFETY: guaranteed by the caller.
        unsafe {
            std::ptr::copy_nonoverlapping((source + chunk.start) as *const u8, (target + chunk.start) as _, chunk.len())
        };
        Ok(())
    });
}
