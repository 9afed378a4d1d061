//! The client's transfer queue, which splits each transfer into chunks and runs them on several channels in parallel.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicBool, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use super::{
    channel::{BulkChannel, MAX_CHUNK_BYTES, MemoryRegistry},
    range::TransferRange,
};
use crate::{
    error::LinkError,
    os::{spin::SpinWait, thread::spawn_thread},
    rdma_counters::RdmaCounters,
    waiter::LinkWaiter,
};

/// Waking many more threads than this for one transfer costs as much as it saves. A larger transfer, or a sequence of
/// transfers, still uses every channel.
const DEFAULT_CHUNK_COUNT: usize = 4;
const MIN_CHUNK_BYTES: usize = 256 << 10;

/// Callbacks that run on the threads that perform a transfer. They are not called after a failure.
pub trait TransferObserver: Send + Sync {
    /// Called when `chunk` has arrived, while its bytes are still in this core's cache.
    fn on_chunk_complete(&self, _chunk: TransferRange) {}

    /// Called when every chunk has arrived.
    fn on_transfer_complete(&self) {}
}

struct Transfer {
    queued_chunks: AtomicUsize,
    incomplete_chunks: AtomicUsize,
    is_done: AtomicBool,
    observer: Option<Box<dyn TransferObserver>>,
}

/// A transfer that has been started.
#[derive(Clone)]
pub struct TransferHandle(Arc<Transfer>);

impl TransferHandle {
    pub fn is_done(&self) -> bool {
        self.0.is_done.load(Acquire)
    }
}

struct Queue {
    chunks: VecDeque<(TransferRange, Arc<Transfer>)>,
    free_channels: Vec<Box<dyn BulkChannel>>,
    thread_count: usize,
    idle_thread_count: usize,
}

#[derive(Default)]
struct PinnedMemory {
    /// Maps each block's start address to its end. Kept so that a new transport can register the blocks again.
    blocks: BTreeMap<usize, usize>,
    registry: Option<Arc<dyn MemoryRegistry>>,
}

pub struct BulkTransfers {
    queue: Mutex<Queue>,
    work_available: Condvar,
    transfer_completed: Condvar,
    /// A copy of `queue.chunks.len()`, for threads that spin without the lock.
    queue_len: AtomicUsize,
    channel_count: usize,
    has_failed: AtomicBool,
    waiter: Arc<LinkWaiter>,
    pinned: Mutex<PinnedMemory>,
    rdma_counters: OnceLock<Arc<RdmaCounters>>,
}

impl BulkTransfers {
    pub(crate) fn new(channels: Vec<Box<dyn BulkChannel>>, waiter: Arc<LinkWaiter>) -> Arc<Self> {
        Arc::new(Self {
            channel_count: channels.len(),
            queue: Mutex::new(Queue {
                chunks: VecDeque::new(),
                free_channels: channels,
                thread_count: 0,
                idle_thread_count: 0,
            }),
            work_available: Condvar::new(),
            transfer_completed: Condvar::new(),
            queue_len: 0.into(),
            has_failed: false.into(),
            waiter,
            pinned: Mutex::default(),
            rdma_counters: OnceLock::new(),
        })
    }

    /// Switches to a new transport's `registry`, and adds all pinned blocks to it.
    pub(crate) fn set_registry(&self, registry: Option<Arc<dyn MemoryRegistry>>) {
        let mut pinned = self.pinned.lock();
        if let Some(registry) = &registry {
            self.rdma_counters.get_or_init(|| registry.counters().clone());
            pinned.blocks.iter().for_each(|(&start, &end)| registry.add_block(start..end));
        }
        pinned.registry = registry;
    }

    /// Allows RDMA adapters to access `block` directly: in this process, and in the worker if it is in the arena.
    ///
    /// # Safety
    /// Until [`Self::unpin`], `block` keeps the same physical pages on both sides and overlaps no other pinned block.
    pub unsafe fn pin(&self, block: Range<usize>) {
        let mut pinned = self.pinned.lock();
        pinned.blocks.insert(block.start, block.end);
        pinned.registry.as_ref().inspect(|registry| registry.add_block(block));
    }

    /// Unpins the blocks that start in `range`. No transfer may be using them.
    pub fn unpin(&self, range: Range<usize>) {
        let mut pinned = self.pinned.lock();
        pinned.blocks.extract_if(range.clone(), |_, _| true).for_each(drop);
        let registry = pinned.registry.clone();
        drop(pinned);
        registry.inspect(|registry| registry.remove_block(range));
    }

    /// `None` unless the link has used RDMA.
    pub fn rdma_counters(&self) -> Option<Arc<RdmaCounters>> {
        self.rdma_counters.get().cloned()
    }

    /// Starts a transfer in the background.
    ///
    /// # Safety
    /// The local range stays valid for `range.direction` until the handle is done. The remote range is in the arena.
    pub unsafe fn start_transfer(
        self: &Arc<Self>,
        range: TransferRange,
        observer: Option<Box<dyn TransferObserver>>,
    ) -> TransferHandle {
        self.enqueue(range, observer, 0)
    }

    /// Performs a transfer and waits for it. The calling thread transfers some of the chunks.
    ///
    /// # Safety
    /// The local range is valid for `range.direction`. The remote range is in the arena.
    pub unsafe fn transfer_blocking(
        self: &Arc<Self>,
        range: TransferRange,
        observer: Option<Box<dyn TransferObserver>>,
    ) -> Result<(), LinkError> {
        self.wait(&self.enqueue(range, observer, 1))
    }

    fn choose_chunk_len(&self, transfer_len: usize) -> usize {
        // A divisor of the channel count, so that a sequence of transfers leaves no channel idle in its last round.
        let chunk_count = (DEFAULT_CHUNK_COUNT..self.channel_count)
            .find(|&count| self.channel_count.is_multiple_of(count))
            .unwrap_or(self.channel_count);
        transfer_len.div_ceil(chunk_count).next_multiple_of(4096).clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES)
    }

    /// Queues the chunks of `range`, and wakes or starts a thread for each of them except `caller_chunk_count`.
    fn enqueue(
        self: &Arc<Self>,
        range: TransferRange,
        observer: Option<Box<dyn TransferObserver>>,
        caller_chunk_count: usize,
    ) -> TransferHandle {
        let chunk_len = self.choose_chunk_len(range.len);
        let chunk_count = range.len.div_ceil(chunk_len);
        let transfer = Arc::new(Transfer {
            queued_chunks: chunk_count.into(),
            incomplete_chunks: chunk_count.into(),
            is_done: (chunk_count == 0).into(),
            observer,
        });
        let mut queue = self.queue.lock();
        queue.chunks.extend(range.split(chunk_len).map(|chunk| (chunk, transfer.clone())));
        self.queue_len.store(queue.chunks.len(), Relaxed);
        let required_threads = chunk_count.saturating_sub(caller_chunk_count).min(self.channel_count);
        let missing_threads = required_threads.saturating_sub(queue.idle_thread_count);
        for _ in 0..missing_threads.min(self.channel_count - queue.thread_count) {
            let transfers = self.clone();
            match spawn_thread("outboard-bulk", move || transfers.run_transfer_thread()) {
                Ok(_) => queue.thread_count += 1,
                Err(error) if queue.thread_count == 0 => self.mark_failed(&error.into()),
                Err(_) => break,
            }
        }
        drop(queue);
        for _ in 0..required_threads {
            self.work_available.notify_one();
        }
        TransferHandle(transfer)
    }

    /// Waits until `handle` is done. Meanwhile, the calling thread transfers its chunks whenever a channel is free.
    pub fn wait(&self, handle: &TransferHandle) -> Result<(), LinkError> {
        let mut spin = SpinWait::new(Duration::from_millis(2));
        while !handle.is_done() {
            if handle.0.queued_chunks.load(Relaxed) > 0 && self.transfer_next_chunk(Some(handle)) || spin.spin_once() {
                continue;
            }
            let mut queue = self.queue.lock();
            if !handle.is_done() {
                self.transfer_completed.wait_for(&mut queue, Duration::from_millis(10));
            }
        }
        if self.has_failed.load(Acquire) { Err(LinkError::Closed) } else { Ok(()) }
    }

    fn run_transfer_thread(&self) {
        loop {
            while self.transfer_next_chunk(None) {}
            self.queue.lock().idle_thread_count += 1;
            let mut spin = SpinWait::new(Duration::from_micros(300));
            while self.queue_len.load(Relaxed) == 0 && spin.spin_once() {}
            let mut queue = self.queue.lock();
            while queue.chunks.is_empty() || queue.free_channels.is_empty() {
                self.work_available.wait(&mut queue);
            }
            queue.idle_thread_count -= 1;
        }
    }

    /// Transfers the first queued chunk, or the first that belongs to `filter`. Returns `false` if there is no such
    /// chunk or no free channel.
    fn transfer_next_chunk(&self, filter: Option<&TransferHandle>) -> bool {
        let mut queue = self.queue.lock();
        let Some(mut channel) = queue.free_channels.pop() else { return false };
        let matches_filter = |transfer| filter.is_none_or(|handle| Arc::ptr_eq(&handle.0, transfer));
        let index = queue.chunks.iter().position(|(_, transfer)| matches_filter(transfer));
        let Some((chunk, transfer)) = index.and_then(|index| queue.chunks.remove(index)) else {
            queue.free_channels.push(channel);
            return false;
        };
        transfer.queued_chunks.fetch_sub(1, Relaxed);
        self.queue_len.store(queue.chunks.len(), Relaxed);
        drop(queue);

        // After a failure the remaining chunks are skipped but still counted, so that no channel accesses the memory
        // after `wait` has returned.
        if !self.has_failed.load(Acquire) {
            // SAFETY: the caller that started the transfer guarantees its range.
            unsafe { channel.transfer(chunk) }.unwrap_or_else(|error| self.mark_failed(&error));
        }
        self.queue.lock().free_channels.push(channel);
        if filter.is_some() {
            self.work_available.notify_one();
        }
        let get_observer = || transfer.observer.as_ref().filter(|_| !self.has_failed.load(Acquire));
        get_observer().inspect(|observer| observer.on_chunk_complete(chunk));
        if transfer.incomplete_chunks.fetch_sub(1, AcqRel) == 1 {
            get_observer().inspect(|observer| observer.on_transfer_complete());
            transfer.is_done.store(true, Release);
            let _queue = self.queue.lock();
            self.transfer_completed.notify_all();
        }
        true
    }

    fn mark_failed(&self, error: &LinkError) {
        log::debug!("a bulk transfer failed: {error}");
        self.has_failed.store(true, Release);
        self.waiter.shutdown();
    }
}
