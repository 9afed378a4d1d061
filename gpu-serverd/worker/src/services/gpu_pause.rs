//! Keeps kernels from running while host memory changes. Finding that none is running is far cheaper than a pause.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use outboard_calls::table::{prelude::*, *};
use outboard_coherence::Gpu;

use crate::{
    driver::{
        self,
        channels::{CHANNELS, Pause},
    },
    error::CudaResult,
};

/// About the time that a pause takes.
const IDLE_TIMEOUT: Duration = Duration::from_millis(1);

thread_local! {
    /// See [`with_exclusive_driver`].
    static REQUEST_COUNT: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Runs `run`. With a `request_count`, which counts the requests so far, no other request is running or can start
/// meanwhile and no stream is capturing. Only then can a query neither block nor invalidate a capture.
pub fn with_exclusive_driver(request_count: Option<u64>, run: impl FnOnce()) {
    REQUEST_COUNT.set(request_count);
    run();
    REQUEST_COUNT.set(None);
}

#[derive(Default)]
pub struct GpuPause {
    /// The number of requests when a wait last timed out. Without a later one, the same work is probably still running.
    timed_out_request_count: AtomicU64,
}

/// Waits for all work in the current context.
fn wait_for_context(timeout: Duration) -> CudaResult {
    // SAFETY: `green` is the only pointer.
    if unsafe { driver::query(|green| cuStreamGetGreenCtx { stream: Stream::LEGACY, green }) }? != 0 {
        // Its events do not cover the primary context.
        return Err(Status::NOT_SUPPORTED);
    }
    let (context, event, start) = (driver::get_current_context()?, driver::create_event()?, Instant::now());
    // SAFETY: the call takes no pointers.
    let result = unsafe { driver::call(cuCtxRecordEvent { context, event: event.0 }) }.and_then(|()| {
        while driver::query_event(event) == Err(Status::NOT_READY) && start.elapsed() < timeout {}
        driver::query_event(event)
    });
    driver::destroy_event(event);
    result
}

impl Gpu for GpuPause {
    type Pause = Pause<'static>;

    fn wait_until_idle(&self) -> bool {
        let Some(request_count) = REQUEST_COUNT.get().filter(|_| CHANNELS.count_contexts() == 1) else { return false };
        let is_same_work = self.timed_out_request_count.load(Relaxed) == request_count;
        let is_idle = wait_for_context(if is_same_work { Duration::ZERO } else { IDLE_TIMEOUT }).is_ok();
        if !is_idle {
            self.timed_out_request_count.store(request_count, Relaxed);
        }
        is_idle
    }

    fn pause(&self) -> Self::Pause {
        CHANNELS.pause()
    }
}
