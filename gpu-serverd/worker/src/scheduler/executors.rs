//! The threads that read and run requests.
//!
//! Normally one executor reads a request, runs it, and reads the next. Any driver call can block, so a standby executor
//! takes over reading when requests are pending and no executor is reading them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use outboard_calls::wire::flag;
use outboard_link::{LinkWaiter, MessageReceiver, SpinWait, TrafficCounters};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    capture_thread::CaptureThreads,
    job::{Job, ThreadState},
    queue::{RequestId, RequestQueue},
};
use crate::{
    dispatch::Dispatcher,
    process::{exit_on_link_error, spawn_thread},
    services::gpu_pause::with_exclusive_driver,
};

/// How long the reader spins for the next request before it sleeps.
const READER_SPIN_TIMEOUT: Duration = Duration::from_millis(5);
/// How often the standby checks for unread requests.
const STANDBY_POLL_INTERVAL: Duration = Duration::from_micros(250);
/// How long the standby spins instead of sleeping, after a synchronizing call has delayed another client thread.
const STANDBY_SPIN_DURATION: Duration = Duration::from_millis(20);
/// How long a spinning standby lets a synchronizing call run before it takes over.
const TAKEOVER_TIMEOUT: Duration = Duration::from_micros(5);

struct SharedState {
    receiver: Box<dyn MessageReceiver>,
    queue: RequestQueue,
    has_reader: bool,
    is_reader_asleep: bool,
}

impl SharedState {
    fn has_message(&mut self) -> bool {
        self.receiver.has_message().unwrap_or_else(|error| exit_on_link_error(&error))
    }

    /// Moves the next message into `job`. Returns `false` if none has arrived.
    #[inline]
    fn receive_job(&mut self, job: &mut Job) -> bool {
        let is_received = self.receiver.receive(&mut job.message).unwrap_or_else(|error| exit_on_link_error(&error));
        if is_received {
            job.parse_header();
        }
        is_received
    }
}

pub struct Executors {
    state: Mutex<SharedState>,
    dispatcher: Arc<Dispatcher>,
    capture_threads: CaptureThreads,
    waiter: Arc<LinkWaiter>,
    traffic: Arc<TrafficCounters>,
    reader_woke: Condvar,
    /// Locked by the standby, so other idle executors block on it. Holds the time until which the standby spins.
    standby: Mutex<Option<Instant>>,
    idle_count: AtomicUsize,
    /// Incremented when an executor starts or stops reading, and odd while there is no reader. The standby polls this
    /// instead of locking `state`.
    reader_generation: AtomicU64,
    /// The last reader stopped reading to run a synchronizing call.
    is_reader_synchronizing: AtomicBool,
    /// A synchronizing call has delayed another client thread since the standby's last poll.
    has_delayed_request: AtomicBool,
}

impl Executors {
    pub fn new(
        dispatcher: Arc<Dispatcher>,
        receiver: Box<dyn MessageReceiver>,
        waiter: Arc<LinkWaiter>,
        traffic: Arc<TrafficCounters>,
    ) -> Self {
        let state =
            SharedState { receiver, queue: RequestQueue::default(), has_reader: false, is_reader_asleep: false };
        Self {
            state: state.into(),
            dispatcher,
            capture_threads: CaptureThreads::default(),
            waiter,
            traffic,
            reader_woke: Condvar::new(),
            standby: Mutex::new(None),
            idle_count: 0.into(),
            reader_generation: 1.into(),
            is_reader_synchronizing: false.into(),
            has_delayed_request: false.into(),
        }
    }

    /// Starts the first executor thread.
    pub fn start(self: Arc<Self>) {
        spawn_thread("executor", move || self.run_executor());
    }

    /// If no executor is reading, queues received requests up to the first `IMMEDIATE` one, and runs that. A driver
    /// thread that waits for such a request calls this to avoid the standby's latency.
    pub fn read_ahead(&self) {
        if self.reader_generation.load(Relaxed).is_multiple_of(2) {
            return;
        }
        let Some(mut state) = self.state.try_lock() else { return };
        if state.has_reader || !state.has_message() {
            return;
        }
        let mut job = Job::default();
        while state.receive_job(&mut job) {
            if job.header.has_flag(flag::IMMEDIATE) {
                return self.dispatcher.dispatch(&mut job.message);
            }
            state.queue.enqueue(&job.header, &job.message);
        }
    }

    fn run_executor(self: Arc<Self>) {
        let mut thread_state = ThreadState::default();
        loop {
            if self.idle_count.load(Relaxed) == 0 {
                self.idle_count.fetch_add(1, Relaxed);
                let executors = self.clone();
                spawn_thread("executor", move || {
                    executors.wait_for_takeover();
                    executors.run_executor();
                });
            }
            self.run_requests(&mut thread_state);
            self.idle_count.fetch_add(1, Relaxed);
            self.wait_for_takeover();
        }
    }

    /// Runs requests until none is runnable and another executor is reading.
    fn run_requests(&self, thread_state: &mut ThreadState) {
        let (mut job, mut finished) = (Job::default(), None);
        while let Some(id) = self.take_request(finished, &mut job) {
            if CaptureThreads::is_required(&job.header) {
                job = self.capture_threads.run_job(&self.dispatcher, job);
            } else {
                thread_state.apply(&job.header);
                self.dispatcher.dispatch(&mut job.message);
            }
            finished = Some(id);
        }
    }

    /// Marks `finished` as complete and moves the next runnable request into `job`, reading from the link if none is
    /// queued. Returns `None` if none is queued and another executor is reading.
    fn take_request(&self, finished: Option<RequestId>, job: &mut Job) -> Option<RequestId> {
        let mut state = self.state.lock();
        if let Some(id) = finished {
            state.queue.finish(id);
        }
        if let Some(id) = self.take_queued_request(&mut state, job) {
            return Some(id);
        }
        if state.has_reader {
            return None;
        }
        state.has_reader = true;
        self.advance_reader_generation();
        let id = self.read_until_runnable(&mut state, job);
        state.has_reader = false;
        self.is_reader_synchronizing.store(job.header.has_flag(flag::SYNC), Relaxed);
        self.advance_reader_generation();
        Some(id)
    }

    /// Called only with `state` locked, so it needs no atomic read-modify-write.
    #[inline]
    fn advance_reader_generation(&self) {
        self.reader_generation.store(self.reader_generation.load(Relaxed) + 1, Relaxed);
    }

    /// On entry `job` holds this executor's previous request.
    #[inline]
    fn read_until_runnable(&self, state: &mut MutexGuard<SharedState>, job: &mut Job) -> RequestId {
        let mut spin = SpinWait::new(READER_SPIN_TIMEOUT);
        let mut just_synchronized = job.header.has_flag(flag::SYNC).then_some(job.header.thread);
        loop {
            let synchronized_thread = just_synchronized.take();
            if state.receive_job(job) {
                spin = SpinWait::new(READER_SPIN_TIMEOUT);
                if job.header.has_flag(flag::IMMEDIATE) {
                    let is_capturing = self.dispatcher.services().throttle.is_capturing();
                    let request_count = state.queue.get_count_if_none_running().filter(|_| !is_capturing);
                    with_exclusive_driver(request_count, || self.dispatcher.dispatch(&mut job.message));
                } else {
                    // Over TCP a takeover costs more than a short delay, so only shared memory makes the standby spin.
                    if synchronized_thread.is_some_and(|thread| thread != job.header.thread)
                        && self.dispatcher.services().connection.kind.shares_memory()
                    {
                        self.has_delayed_request.store(true, Relaxed);
                    }
                    if let Some(id) = state.queue.start_or_enqueue(&job.header, &job.message) {
                        return id;
                    }
                }
            } else if !MutexGuard::unlocked(state, || spin.spin_once()) {
                state.is_reader_asleep = true;
                MutexGuard::unlocked(state, || self.waiter.wait_for_message(None));
                state.is_reader_asleep = false;
                self.reader_woke.notify_one();
            }
            if let Some(id) = self.take_queued_request(state, job) {
                return id;
            }
        }
    }

    fn take_queued_request(&self, state: &mut SharedState, job: &mut Job) -> Option<RequestId> {
        let id = state.queue.start_next(&mut job.message)?;
        job.parse_header();
        if state.is_reader_asleep && state.queue.has_runnable() {
            self.waiter.interrupt();
        }
        Some(id)
    }

    /// Returns when a request is pending that no other executor will take.
    fn wait_for_takeover(&self) {
        let mut spin_deadline = self.standby.lock();
        loop {
            let generation = self.reader_generation.load(Relaxed);
            if self.has_delayed_request.swap(false, Relaxed) {
                *spin_deadline = Some(Instant::now() + STANDBY_SPIN_DURATION);
            }
            if spin_deadline.is_some_and(|deadline| Instant::now() < deadline) {
                let is_synchronizing = !generation.is_multiple_of(2) && self.is_reader_synchronizing.load(Relaxed);
                let mut spin = SpinWait::new(if is_synchronizing { TAKEOVER_TIMEOUT } else { STANDBY_POLL_INTERVAL });
                while spin.spin_once() && self.reader_generation.load(Relaxed) == generation {}
            } else {
                thread::sleep(STANDBY_POLL_INTERVAL);
            }
            self.dispatcher.services().tenant.publish_traffic(self.traffic.totals());
            if self.reader_generation.load(Relaxed) != generation {
                continue;
            }
            let mut state = self.state.lock();
            if state.is_reader_asleep {
                self.reader_woke.wait(&mut state);
            } else if !state.has_reader && (state.queue.has_runnable() || state.has_message()) {
                self.has_delayed_request.fetch_or(self.is_reader_synchronizing.load(Relaxed), Relaxed);
                self.idle_count.fetch_sub(1, Relaxed);
                return;
            }
        }
    }
}
