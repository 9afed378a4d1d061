//! What a profiler records about the application's threads.

use std::{
    cell::{Cell, OnceCell, RefCell},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use nix::time::ClockId;
use outboard_calls::types::Handle;
use parking_lot::Mutex;

/// Returns the time on the clock that all profiling uses, in nanoseconds.
pub fn read_monotonic_clock() -> u64 {
    ClockId::CLOCK_MONOTONIC.now().map_or(0, |now| Duration::from(now).as_nanos().try_into().unwrap_or(u64::MAX))
}

#[derive(Default)]
pub struct ThreadProfile {
    /// Identifies the outermost call in progress, or is 0 if no call is being profiled.
    pub correlation_id: Cell<u32>,
    /// The start time of each call in progress, from the outermost.
    pub call_starts: RefCell<Vec<u64>>,
    /// The application's stacks of external correlation IDs, as pairs of a kind and an ID.
    pub external_ids: RefCell<Vec<(u32, u64)>>,
    /// The thread is running a callback of the application's, whose own calls are not reported.
    pub is_in_callback: Cell<bool>,
    /// CUPTI's IDs of the graph objects that the running callback describes.
    pub graph_ids: RefCell<Vec<(Handle, u64)>>,
    /// What `cuptiGetLastError` returns.
    pub last_error: Cell<u32>,
    system_id: OnceCell<u32>,
}

impl ThreadProfile {
    /// Must be called on the thread itself.
    pub fn get_system_id(&self) -> u32 {
        *self.system_id.get_or_init(|| nix::unistd::gettid().as_raw().cast_unsigned())
    }
}

/// A call, or a wait for a reply within one.
pub struct Span {
    pub call_id: u16,
    pub is_wait: bool,
    pub thread_id: u32,
    pub correlation_id: u32,
    pub start: u64,
    pub end: u64,
}

/// The spans that have yet to be written to the trace file.
#[derive(Default)]
pub struct Timeline {
    is_enabled: AtomicBool,
    spans: Mutex<Vec<Span>>,
}

impl Timeline {
    pub fn enable(&self) {
        self.is_enabled.store(true, Relaxed);
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.is_enabled.load(Relaxed)
    }

    /// Records a span of the calling thread that ends now.
    pub fn record_span(&self, thread: &ThreadProfile, call_id: u16, is_wait: bool, start: u64) {
        let (thread_id, correlation_id) = (thread.get_system_id(), thread.correlation_id.get());
        let span = Span { call_id, is_wait, thread_id, correlation_id, start, end: read_monotonic_clock() };
        self.spans.lock().push(span);
    }

    /// Runs `wait`, and records it if it is part of a call that is being traced.
    #[inline]
    pub fn record_wait<T>(&self, thread: &ThreadProfile, call_id: u16, wait: impl FnOnce() -> T) -> T {
        let start = (thread.correlation_id.get() != 0 && self.is_enabled()).then(read_monotonic_clock);
        let result = wait();
        start.inspect(|&start| self.record_span(thread, call_id, true, start));
        result
    }

    pub fn take_spans(&self) -> Vec<Span> {
        std::mem::take(&mut self.spans.lock())
    }
}
