//! A completion queue and its event channel.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Read, Write},
    os::fd::FromRawFd,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use ibverbs_sys::ibv_wc;
use parking_lot::Mutex;

use crate::clock::read_clock;

/// The queue pair that produces a queue's completions.
pub trait CompletionSource: Send + Sync {
    /// Called at the start of each poll of `queue`.
    fn on_poll(&self, queue: &CompletionQueue);

    /// Frees the work queue slots of a completion that has been polled.
    fn retire(&self, serial: Option<u64>);

    fn adjust_armed_count(&self, delta: i32);

    /// Called after a queue has been armed.
    fn on_arm(&self, has_completions: bool);
}

pub struct PendingCompletion {
    /// The completion is hidden until this time.
    pub due_time: u64,
    pub completion: ibv_wc,
    /// The serial number of the send request, which also completes all earlier ones. `None` for a receive.
    pub serial: Option<u64>,
}

pub struct CompletionQueue {
    entries: Mutex<VecDeque<PendingCompletion>>,
    /// A copy of `entries.len()`, for polling without the lock.
    len: AtomicUsize,
    is_armed: AtomicBool,
    pub event_file: File,
    pub source: OnceLock<Weak<dyn CompletionSource>>,
}

impl CompletionQueue {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointers.
        let event_file = match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) } {
            -1 => return Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, so nothing else owns it.
            descriptor => unsafe { File::from_raw_fd(descriptor) },
        };
        Ok(Self {
            entries: Mutex::default(),
            len: 0.into(),
            is_armed: false.into(),
            event_file,
            source: OnceLock::new(),
        })
    }

    fn get_source(&self) -> Option<Arc<dyn CompletionSource>> {
        self.source.get()?.upgrade()
    }

    /// Returns whether the queue is armed, in which case a thread may be blocked on it.
    pub fn push(&self, entry: PendingCompletion) -> bool {
        let mut entries = self.entries.lock();
        entries.push_back(entry);
        self.len.store(entries.len(), SeqCst);
        self.is_armed.load(SeqCst)
    }

    /// Moves due completions to `output`, and returns their number. The calling thread also processes incoming packets,
    /// so that receiving a message needs no second thread.
    pub fn poll(&self, output: &mut [ibv_wc]) -> usize {
        let Some(source) = self.get_source() else { return 0 };
        source.on_poll(self);
        if self.len.load(SeqCst) == 0 {
            return 0;
        }
        let (mut entries, now, mut count) = (self.entries.lock(), read_clock(), 0);
        while let Some(entry) = entries.pop_front_if(|entry| count < output.len() && entry.due_time <= now) {
            source.retire(entry.serial);
            output[count] = entry.completion;
            count += 1;
        }
        self.len.store(entries.len(), SeqCst);
        if count > 0 {
            self.signal_event(&*source);
        }
        count
    }

    pub fn arm(&self) {
        let Some(source) = self.get_source() else { return };
        let entries = self.entries.lock();
        if !self.is_armed.swap(true, SeqCst) {
            source.adjust_armed_count(1);
        }
        source.on_arm(!entries.is_empty());
    }

    /// Signals the event and disarms the queue, if it is armed. The caller holds the lock on `entries`.
    fn signal_event(&self, source: &dyn CompletionSource) {
        if self.is_armed.load(SeqCst) {
            self.is_armed.store(false, SeqCst);
            source.adjust_armed_count(-1);
            let _ = (&self.event_file).write(&1u64.to_ne_bytes());
        }
    }

    /// If the queue is armed, signals the event for a due completion, or returns the time when the first one is due.
    pub fn signal_event_if_due(&self, source: &dyn CompletionSource) -> Option<u64> {
        let entries = self.is_armed.load(SeqCst).then(|| self.entries.lock())?;
        let due_time = entries.front()?.due_time;
        if due_time > read_clock() {
            return Some(due_time);
        }
        self.signal_event(source);
        None
    }

    pub fn take_event(&self) -> bool {
        (&self.event_file).read(&mut [0; 8]).is_ok()
    }
}
