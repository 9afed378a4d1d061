//! The state that CUDA keeps for each application thread.

use std::{
    cell::{Cell, OnceCell, RefCell},
    time::Instant,
};

use outboard_calls::{
    Event, Frame, Stream,
    types::{Context, Enum},
};
use outboard_session::Caller;
use rustc_hash::FxHashMap;

use crate::state::{
    contexts::{ContextGeneration, ContextState},
    timeline::ThreadProfile,
};

/// Each partial device has a worker of its own, so a process has at most this many workers.
pub const MAX_WORKERS: usize = outboard_session::MAX_PARTIAL_DEVICES;

/// Every field is a cell, because a call can re-enter the library through a destructor of the CUDA runtime.
#[derive(Default)]
pub struct ThreadState {
    current_context: Cell<Option<&'static ContextState>>,
    /// The context stack below `current_context`.
    context_stack: RefCell<Vec<&'static ContextState>>,
    pub capture_mode: Cell<Enum>,
    /// The real streams that implement the per-thread default stream, one for each context.
    pub default_streams: RefCell<Vec<(ContextGeneration, Stream)>>,
    /// Each thread has its own, so that reusing a handle never orders one thread's requests after another's.
    pub spare_events: RefCell<Vec<SpareEvents>>,
    /// The arrays last returned by `cuStreamGetCaptureInfo`, by stream and array index. Each stays valid until the next
    /// such call on its stream.
    pub capture_info_arrays: RefCell<FxHashMap<(Stream, usize), Vec<u64>>>,
    /// The previous request's frame, which is reused so that a call does not allocate.
    pub spare_frame: Cell<Option<Box<Frame>>>,
    pub profile: ThreadProfile,
    workers: [ThreadWorkerState; MAX_WORKERS],
}

/// Events that exist in the driver and that the application does not hold: created ahead of need, or destroyed by it.
pub struct SpareEvents {
    pub context: ContextGeneration,
    pub flags: u32,
    pub events: Vec<Event>,
    /// How many events the last round trip created.
    pub batch_size: usize,
}

/// A thread's state with respect to one worker.
#[derive(Default)]
pub struct ThreadWorkerState {
    /// The streams on which this thread began a capture that is still active.
    pub capturing_streams: RefCell<Vec<Stream>>,
    /// The bytes posted since the last reply.
    pub unacked_bytes: Cell<usize>,
    pub recent_sync: Cell<Option<RecentSync>>,
    pub caller: OnceCell<Caller>,
}

/// Records that the worker synchronized a stream as part of another request.
#[derive(Clone, Copy)]
pub struct RecentSync {
    pub context: Context,
    pub stream: Stream,
    /// The stream's request count afterwards, provided that no other thread made a request for it meanwhile.
    pub request_count: usize,
    pub time: Instant,
}

impl ThreadState {
    #[inline]
    pub fn get_worker_state(&self, worker_index: usize) -> &ThreadWorkerState {
        &self.workers[worker_index % MAX_WORKERS]
    }

    #[inline]
    pub fn current_context(&self) -> Option<&'static ContextState> {
        self.current_context.get()
    }

    /// Replaces the top of the context stack.
    #[inline]
    pub fn set_current_context(&self, context: &'static ContextState) {
        self.current_context.set(Some(context));
    }

    pub fn push_context(&self, context: &'static ContextState) {
        self.context_stack.borrow_mut().extend(self.current_context.replace(Some(context)));
    }

    pub fn pop_context(&self) {
        self.current_context.set(self.context_stack.borrow_mut().pop());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::contexts::ContextRegistry;

    #[test]
    fn set_current_replaces_only_the_top_of_the_stack() {
        let (thread, contexts) = (ThreadState::default(), ContextRegistry::new(0));
        thread.push_context(contexts.register(1, 0, false));
        thread.push_context(contexts.register(2, 0, false));
        thread.set_current_context(contexts.register(3, 0, false));
        for expected in [Some(3), Some(1), None] {
            assert_eq!(thread.current_context().map(|context| context.handle), expected);
            thread.pop_context();
        }
    }
}
