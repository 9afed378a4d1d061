//! The worker's part in sharing GPU time between accounts.
//!
//! It reports whether the worker has work on the GPU, limits the launches in flight, and delays launches while the
//! daemon throttles the account. All of that is skipped while no other account uses the GPU.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use outboard_calls::{
    table::{prelude::*, *},
    wire::{RequestHeader, flag},
};
use outboard_protocol::accounting::{OUTRANKED, OUTRANKING};
use parking_lot::Mutex;

use crate::{
    daemon::{DeviceAccount, Tenant},
    driver::{self, with_relaxed_capture},
    error::CudaResult,
    process::spawn_thread,
};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(1);
/// For an account that outranks another. It counts as busy for at least this long after a launch.
const URGENT_SAMPLE_INTERVAL: Duration = Duration::from_micros(300);
const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// The target GPU time of a batch. At most two batches are in flight, which bounds the work that runs after throttling
/// starts.
const TARGET_BATCH_DURATION: Duration = Duration::from_millis(3);
const MAX_BATCH_SIZE: u32 = 128;
/// How long a launch waits for an earlier batch. The wait is bounded because that batch may depend on this launch.
const BATCH_TIMEOUT: Duration = Duration::from_millis(250);

/// A stream on which the client has launched work.
struct StreamActivity {
    context: Context,
    stream: Stream,
    account_index: usize,
    /// Launches since the stream was last sampled as idle.
    launch_count: AtomicU64,
    /// `launch_count` at the previous sample.
    sampled_launch_count: AtomicU64,
    limiter: Mutex<InFlightLimiter>,
}

impl StreamActivity {
    /// Makes the stream's context current on the calling thread, and queries the stream.
    fn is_busy(&self) -> bool {
        // SAFETY: the call takes no pointers.
        let query_stream = |()| unsafe { driver::call(cuStreamQuery { stream: self.stream }) };
        driver::set_current_context(self.context).and_then(query_stream) == Err(Status::NOT_READY)
    }
}

fn has_priority_flag(account: &DeviceAccount, flag: u32) -> bool {
    account.page.priority_flags.load(Relaxed) & flag != 0
}

fn publish_busy(account: &DeviceAccount, is_busy: bool) {
    if account.counters().busy.swap(is_busy.into(), Relaxed) != u32::from(is_busy)
        && has_priority_flag(account, OUTRANKING)
    {
        account.page.doorbell.set(account.page.doorbell.get().wrapping_add(1));
    }
}

pub struct Throttle {
    tenant: Arc<Tenant>,
    streams: Mutex<Vec<Arc<StreamActivity>>>,
    /// The streams on which a capture has begun. The sampler holds this lock while it queries streams, because a query
    /// would invalidate a capture and a stream must not be destroyed during one.
    capturing_streams: Mutex<BTreeSet<usize>>,
    /// `false` only if `capturing_streams` is empty. It can be read without the lock.
    may_be_capturing: AtomicBool,
    sampler_thread: OnceLock<Thread>,
}

impl Throttle {
    pub fn new(tenant: Arc<Tenant>) -> Self {
        Self {
            tenant,
            streams: Mutex::default(),
            capturing_streams: Mutex::default(),
            may_be_capturing: false.into(),
            sampler_thread: OnceLock::new(),
        }
    }

    /// Runs `launch` once the account is not throttled.
    #[inline]
    pub fn run_launch(self: &Arc<Self>, header: &RequestHeader, launch: impl FnOnce() -> CudaResult) -> CudaResult {
        if self.tenant.accounts.iter().all(|account| account.page.shared.load(Relaxed) == 0) {
            return launch();
        }
        let activity = self.wait_until_allowed(header);
        let result = launch();
        if activity.is_some_and(|activity| activity.launch_count.fetch_add(1, Relaxed) == 0) {
            self.wake_sampler();
        }
        result
    }

    pub fn is_capturing(&self) -> bool {
        self.may_be_capturing.load(Relaxed)
    }

    fn change_captures(&self, change: impl FnOnce(&mut BTreeSet<usize>) -> bool) -> bool {
        let mut streams = self.capturing_streams.lock();
        let has_changed = change(&mut streams);
        self.may_be_capturing.store(!streams.is_empty(), Relaxed);
        has_changed
    }

    pub fn begin_capture(&self, stream: Stream, begin: impl FnOnce() -> CudaResult) -> CudaResult {
        let was_inserted = self.change_captures(|streams| streams.insert(stream.0));
        let result = begin();
        if result.is_err() && was_inserted {
            self.change_captures(|streams| streams.remove(&stream.0));
        }
        result
    }

    pub fn end_capture(&self, stream: Stream, end: impl FnOnce() -> CudaResult) -> CudaResult {
        let result = end();
        if driver::is_stream_executing(stream) {
            self.change_captures(|streams| streams.remove(&stream.0));
        }
        result
    }

    pub fn destroy_stream(&self, stream: Stream, destroy: impl FnOnce() -> CudaResult) -> CudaResult {
        self.remove_streams(|activity| activity.stream == stream);
        destroy()?;
        self.change_captures(|streams| streams.remove(&stream.0));
        Ok(())
    }

    /// Must precede any call that can destroy a context. Surviving streams are tracked again from their next launch.
    pub fn remove_all_streams(&self) {
        self.remove_streams(|_| true);
    }

    fn remove_streams(&self, should_remove: impl Fn(&StreamActivity) -> bool) {
        let _sampler_excluded = self.capturing_streams.lock();
        let removed: Vec<_> = self.streams.lock().extract_if(.., |activity| should_remove(activity)).collect();
        // Dropping calls the driver, so it happens after `streams` is unlocked.
        drop(removed);
    }

    /// Returns the request's stream, or `None` if the launch will not execute on the GPU.
    fn wait_until_allowed(&self, header: &RequestHeader) -> Option<Arc<StreamActivity>> {
        let stream = if header.stream == 0 { Stream::LEGACY } else { Stream(header.stream) };
        // Outside a capture, the client posts only launches that are valid.
        if (header.has_flag(flag::REPLY) || self.may_be_capturing.load(Relaxed)) && !driver::is_stream_executing(stream)
        {
            return None;
        }
        let activity = self.get_or_add_stream(header.context, stream)?;
        let account = &self.tenant.accounts[activity.account_index];
        if account.page.contended_until.is_active() {
            if let Some(mut limiter) = activity.limiter.try_lock() {
                limiter.admit_launch(stream, has_priority_flag(account, OUTRANKED));
            }
            if account.page.throttled_until.is_active() {
                while account.page.throttled_until.is_active() {
                    account.counters().waiting.store(1, Relaxed);
                    thread::sleep(POLL_INTERVAL);
                }
                account.counters().waiting.store(0, Relaxed);
            }
        }
        if has_priority_flag(account, OUTRANKING) {
            publish_busy(account, true);
        }
        Some(activity)
    }

    fn get_or_add_stream(&self, context: Context, stream: Stream) -> Option<Arc<StreamActivity>> {
        let matches = |activity: &&Arc<StreamActivity>| activity.stream == stream && activity.context == context;
        if let Some(activity) = self.streams.lock().iter().find(matches) {
            return Some(activity.clone());
        }
        let device = driver::get_stream_device(stream).ok()?;
        let account_index = usize::try_from(device).ok().filter(|&index| index < self.tenant.accounts.len())?;
        let limiter = InFlightLimiter::new().into();
        let activity = Arc::new(StreamActivity {
            context,
            stream,
            account_index,
            launch_count: 0.into(),
            sampled_launch_count: 0.into(),
            limiter,
        });
        self.streams.lock().push(activity.clone());
        Some(activity)
    }

    fn wake_sampler(self: &Arc<Self>) {
        let start = || {
            let throttle = self.clone();
            let run = move || {
                loop {
                    let is_urgent =
                        throttle.tenant.accounts.iter().any(|account| has_priority_flag(account, OUTRANKING));
                    let interval = if is_urgent { URGENT_SAMPLE_INTERVAL } else { SAMPLE_INTERVAL };
                    if throttle.sample_streams() { thread::sleep(interval) } else { thread::park() }
                }
            };
            spawn_thread("sampler", run).thread().clone()
        };
        self.sampler_thread.get_or_init(start).unpark();
    }

    /// Updates each account's `busy` counter. Returns `false` if no stream had launches to sample.
    fn sample_streams(&self) -> bool {
        let capturing_streams = self.capturing_streams.lock();
        let mut active: Vec<_> =
            self.streams.lock().iter().filter(|activity| activity.launch_count.load(Relaxed) > 0).cloned().collect();
        let has_launches = !active.is_empty();
        active.retain(|activity| {
            let launch_count = activity.launch_count.load(Relaxed);
            let account = &self.tenant.accounts[activity.account_index];
            let is_shared = account.page.shared.load(Relaxed) != 0;
            // A program that is limited by its launch rate would otherwise lose the GPU between its kernels.
            let is_launching = activity.sampled_launch_count.swap(launch_count, Relaxed) != launch_count;
            (is_launching && has_priority_flag(account, OUTRANKING))
                || (capturing_streams.is_empty() && is_shared && activity.is_busy())
                || activity.launch_count.compare_exchange(launch_count, 0, Relaxed, Relaxed).is_err()
        });
        for (index, account) in self.tenant.accounts.iter().enumerate() {
            let is_busy = active.iter().any(|activity| activity.account_index == index);
            publish_busy(account, is_busy);
        }
        has_launches
    }
}

/// Limits a stream to two batches of launches in flight.
struct InFlightLimiter {
    /// Events recorded at the starts of the last two batches, oldest first.
    batch_events: [Event; 2],
    batch_size: u32,
    remaining_launches: u32,
    batch_start: Instant,
}

impl InFlightLimiter {
    fn new() -> Self {
        Self { batch_events: Default::default(), batch_size: 1, remaining_launches: 0, batch_start: Instant::now() }
    }

    /// If the account `is_outranked`, only two launches are in flight, since nothing can preempt them.
    fn admit_launch(&mut self, stream: Stream, is_outranked: bool) {
        if self.remaining_launches == 0 {
            with_relaxed_capture(|| self.begin_batch(stream, is_outranked));
        }
        self.remaining_launches -= 1;
    }

    fn begin_batch(&mut self, stream: Stream, is_outranked: bool) {
        let (mut event, wait_start) = (self.batch_events[0], Instant::now());
        if event == Event::default() {
            event = driver::create_event().unwrap_or_default();
        }
        let awaited_event = if is_outranked { self.batch_events[1] } else { event };
        while awaited_event != Event::default() && driver::query_event(awaited_event) == Err(Status::NOT_READY) {
            if wait_start.elapsed() > BATCH_TIMEOUT {
                self.batch_size += 1;
                self.remaining_launches = self.batch_size;
                return;
            }
            if is_outranked && wait_start.elapsed() < TARGET_BATCH_DURATION {
                thread::yield_now()
            } else {
                thread::sleep(POLL_INTERVAL)
            }
        }
        // If recording fails, the stream only has more launches in flight.
        // SAFETY: the call takes no pointers.
        let _ = unsafe { driver::call(cuEventRecord { event, stream }) };
        self.batch_events = [self.batch_events[1], event];
        self.batch_size = match std::mem::replace(&mut self.batch_start, Instant::now()).elapsed() {
            duration if duration < TARGET_BATCH_DURATION => self.batch_size * 2,
            duration if duration > 2 * TARGET_BATCH_DURATION => self.batch_size / 2,
            _ => self.batch_size,
        }
        .clamp(1, if is_outranked { 1 } else { MAX_BATCH_SIZE });
        self.remaining_launches = self.batch_size;
    }
}

impl Drop for InFlightLimiter {
    fn drop(&mut self) {
        for event in self.batch_events.into_iter().filter(|&event| event != Event::default()) {
            with_relaxed_capture(|| driver::destroy_event(event));
        }
    }
}
