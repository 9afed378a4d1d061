//! The thread that executes a stream, and its queue of pending work.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, OnceLock};

use crate::error::{Error, OUT_OF_MEMORY, Result, Status};
use crate::sync::lock;

/// The number of pending operations on a stream at which the next submission blocks.
pub const QUEUE_DEPTH: u64 = 1024;

thread_local! {
    /// Host functions run on stream threads, and must not call CUDA.
    pub static IS_STREAM_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// The first fault in a context, which every later call returns.
#[derive(Default)]
pub struct StickyError(OnceLock<Error>);

impl StickyError {
    pub fn check(&self) -> Status {
        self.0.get().map_or(Ok(()), |&error| Err(error))
    }
}

/// One stream operation. A graph runs the same one many times.
#[derive(Clone)]
pub struct Work(Arc<dyn Fn(&StickyError) + Send + Sync>);

impl Work {
    /// Creates work that is skipped after a fault, and whose own failure becomes the context's sticky error.
    pub fn new(body: impl Fn(&StickyError) -> Status + Send + Sync + 'static) -> Self {
        Self::new_unconditional(move |sticky_error| {
            if let Err(error) = sticky_error.check().and_then(|()| body(sticky_error)) {
                sticky_error.0.get_or_init(|| error);
            }
        })
    }

    /// Creates work that runs even after a fault.
    pub fn new_unconditional(body: impl Fn(&StickyError) + Send + Sync + 'static) -> Self {
        Self(Arc::new(body))
    }

    /// Creates work that does nothing, and drops `value` when it completes.
    pub fn keep_alive(value: impl Send + Sync + 'static) -> Self {
        Self::new_unconditional(move |_| _ = std::hint::black_box(&value))
    }

    pub fn run(&self, sticky_error: &StickyError) {
        (self.0)(sticky_error);
    }
}

#[derive(Default)]
struct QueueState {
    /// Each operation, with the fences that it waits for.
    pending: VecDeque<(Vec<Fence>, Work)>,
    submitted_count: u64,
    completed_count: u64,
    is_closed: bool,
}

pub struct Queue {
    state: Mutex<QueueState>,
    work_submitted: Condvar,
    work_completed: Condvar,
    sticky_error: Arc<StickyError>,
}

impl Queue {
    pub fn start(sticky_error: Arc<StickyError>) -> Result<Arc<Self>> {
        let (work_submitted, work_completed) = (Condvar::new(), Condvar::new());
        let queue = Arc::new(Self { state: Mutex::default(), work_submitted, work_completed, sticky_error });
        let thread_queue = queue.clone();
        std::thread::Builder::new().spawn(move || thread_queue.run_until_closed()).map_err(|_| OUT_OF_MEMORY)?;
        Ok(queue)
    }

    fn run_until_closed(&self) {
        IS_STREAM_THREAD.set(true);
        while let Some((dependencies, work)) = self.wait_for_work() {
            dependencies.iter().for_each(Fence::wait);
            work.run(&self.sticky_error);
            // Resources that the work owns, such as memory freed in stream order, are released before it completes.
            drop(work);
            lock(&self.state).completed_count += 1;
            self.work_completed.notify_all();
        }
    }

    fn wait_for_work(&self) -> Option<(Vec<Fence>, Work)> {
        let is_idle = |state: &mut QueueState| state.pending.is_empty() && !state.is_closed;
        self.work_submitted.wait_while(lock(&self.state), is_idle).ok()?.pending.pop_front()
    }

    /// Queues `work` to run after all `dependencies` are signaled.
    pub fn push(self: &Arc<Self>, dependencies: Vec<Fence>, work: Work) -> Fence {
        let mut state = lock(&self.state);
        state.pending.push_back((dependencies, work));
        state.submitted_count += 1;
        self.work_submitted.notify_one();
        Fence { queue: self.clone(), position: state.submitted_count }
    }

    /// Returns a fence for all work submitted so far.
    pub fn create_fence(self: &Arc<Self>) -> Fence {
        Fence { queue: self.clone(), position: lock(&self.state).submitted_count }
    }

    /// Makes the thread exit after the pending work.
    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.work_submitted.notify_one();
    }
}

/// A position in a queue. It is signaled when all work up to that position has run.
#[derive(Clone)]
pub struct Fence {
    queue: Arc<Queue>,
    position: u64,
}

impl Fence {
    pub fn is_signaled(&self) -> bool {
        lock(&self.queue.state).completed_count >= self.position
    }

    pub fn wait(&self) {
        let is_pending = |state: &mut QueueState| state.completed_count < self.position;
        drop(self.queue.work_completed.wait_while(lock(&self.queue.state), is_pending));
    }

    /// Returns the sticky error of the queue's context.
    pub fn check_context(&self) -> Status {
        self.queue.sticky_error.check()
    }

    /// Blocks until the operation at this position fits in a hardware queue of [`QUEUE_DEPTH`].
    pub fn wait_for_capacity(self) {
        Self { position: self.position.saturating_sub(QUEUE_DEPTH), ..self }.wait();
    }
}

/// Waits for all `fences`, and returns the first sticky error of their contexts.
pub fn synchronize_fences(fences: &[Fence]) -> Status {
    fences.iter().for_each(Fence::wait);
    fences.iter().try_for_each(Fence::check_context)
}
