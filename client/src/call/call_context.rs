//! `CallContext`: the thread, worker and CUDA context of one call. It builds the call's requests.

use outboard_calls::{
    Call, CallFlags, Class, Event, Function, Out, Status, Stream, Visitor, sys,
    table::{cuStreamCreate, outboardDiscard},
    types::{Context, Device, Handle, Location},
    wire::flag,
};

use crate::{
    call::{localize, worker_set::WorkerSet},
    error::CudaResult,
    rpc::{reply_cache::CacheScope, request::Request},
    state::{
        arena::ArenaAllocation,
        contexts::ContextState,
        streams::StreamState,
        thread::{ThreadState, ThreadWorkerState},
    },
    worker::WorkerConnection,
};

#[derive(Clone, Copy)]
pub struct CallContext<'a> {
    pub thread: &'a ThreadState,
    pub workers: &'static WorkerSet,
    /// The worker that receives the call's requests.
    pub worker: &'static WorkerConnection,
    /// The context in which they run: the thread's current one, unless the call was directed elsewhere.
    context: Option<&'static ContextState>,
    /// The exported call being served, to which the statistics attribute waiting time.
    pub(super) call_id: u16,
    /// What a null stream means to that call: `Stream::LEGACY` or `Stream::PER_THREAD`.
    default_stream: Stream,
}

/// Selecting the worker and the context.
impl<'a> CallContext<'a> {
    /// Targets the thread's current context, or the first worker if there is none.
    #[inline(always)]
    pub fn new(thread: &'a ThreadState, workers: &'static WorkerSet, call_id: u16, default_stream: Stream) -> Self {
        let context = thread.current_context();
        let worker = workers.connections[context.map_or(0, |context| context.worker_index)];
        Self { thread, workers, worker, context, call_id, default_stream }
    }

    /// Targets `worker`, with no context.
    pub fn with_worker(&self, worker: &'static WorkerConnection) -> Self {
        Self { worker, context: None, ..*self }
    }

    /// Targets `context` and its worker.
    pub fn with_context(&self, context: &'static ContextState) -> Self {
        Self { worker: self.workers.connections[context.worker_index], context: Some(context), ..*self }
    }

    #[inline]
    pub fn context(&self) -> Option<&'static ContextState> {
        self.context
    }

    /// The handle of the context, or 0.
    #[inline]
    pub fn context_handle(&self) -> Context {
        self.context.map_or(0, |context| context.handle)
    }

    /// Returns the context, or the error of a call that needs an active one.
    #[inline]
    pub fn require_context(&self) -> CudaResult<&'static ContextState> {
        let context = self.context.ok_or(Status::INVALID_CONTEXT)?;
        if context.is_active() { Ok(context) } else { Err(Status::CONTEXT_IS_DESTROYED) }
    }

    /// The calling thread's state for `worker`.
    #[inline]
    pub fn worker_state(&self) -> &'a ThreadWorkerState {
        self.thread.get_worker_state(self.worker.index)
    }

    /// Returns the worker that owns `handle`, if that is not this call's worker.
    pub fn find_foreign_owner(&self, handle: Handle) -> Option<&'static WorkerConnection> {
        self.workers.find_by_window(handle).filter(|owner| owner.index != self.worker.index)
    }

    /// Converts a device ordinal that the worker wrote at `device` to the application's ordinal.
    pub unsafe fn convert_output_device(&self, device: Out<Device>) -> CudaResult {
        device.write(self.workers.devices.to_application_ordinal(self.worker.index, device.read()?)?)
    }

    /// Like [`Self::convert_output_device`], for the device in a memory location.
    pub unsafe fn convert_output_location(&self, location: Out<Location>) -> CudaResult {
        let convert = |device| self.workers.devices.to_application_ordinal(self.worker.index, device);
        location.write(localize::convert_location(location.read()?, convert)?)
    }

    /// Logs once that `feature` is unsupported, and returns `CUDA_ERROR_NOT_SUPPORTED`.
    pub fn report_unsupported(&self, feature: &str, reason: &str) -> Status {
        self.workers.process.report_unsupported(feature, reason)
    }
}

/// Building requests.
impl<'a> CallContext<'a> {
    /// Encodes `call`. If it has a `Nested` argument, use `api::nested` instead, which also packs that.
    ///
    /// # Safety
    /// The pointers in `call` stay valid until the request is dropped.
    #[inline(always)]
    pub unsafe fn build_request<C: Call>(&self, mut call: C) -> CudaResult<Request<'a>> {
        let mut handles =
            HandleCollector { cx: self, stream: Ok(Stream(0)), stream_count: 0, event: Event(0), function: None };
        call.visit(&mut handles);
        let request = Request::new(self.thread, call)?;
        // Only posted calls are frequent enough to justify an inlined copy each.
        if C::INFO.class == Class::posted {
            self.fill_header(request, &handles)
        } else {
            self.fill_header_outlined(request, &handles)
        }
    }

    #[inline(never)]
    unsafe fn fill_header_outlined(&self, request: Request<'a>, handles: &HandleCollector) -> CudaResult<Request<'a>> {
        self.fill_header(request, handles)
    }

    #[inline(always)]
    unsafe fn fill_header(&self, mut request: Request<'a>, handles: &HandleCollector) -> CudaResult<Request<'a>> {
        let (worker, stream) = (self.worker, handles.stream?);
        let header = &mut request.frame.header;
        worker.set_origin(self.thread, self.context, header);
        if handles.event.0 != 0 {
            header.event = handles.event.0;
            let event = worker.events.get(handles.event);
            request.has_valid_handles &=
                event.is_some_and(|event| event.context == header.context && !event.is_interprocess);
        }
        // A call on several streams is ordered after all earlier requests.
        if handles.stream_count > 0 {
            self.set_stream(&mut request, if handles.stream_count > 1 { Stream(0) } else { stream });
        }
        // A posted update may still have to read the graph that this call modifies.
        if request.info.flags.contains(CallFlags::MODIFIES_GRAPH) && worker.graphs.invalidate_updates() {
            request.frame.header.flags &= !flag::UNORDERED;
        }
        if let Some(function) = handles.function {
            request.cache_scope = CacheScope::Function(function);
        }
        if self.workers.needs_routing {
            let is_foreign = |handle| self.find_foreign_owner(handle).is_some();
            localize::localize_arguments(
                &self.workers.devices,
                worker.index,
                request.info,
                &mut request.frame,
                &is_foreign,
            )?;
        }
        Ok(request)
    }

    /// Sets the resolved stream on which `request` acts, for a call that has no stream argument.
    #[inline]
    pub fn set_stream(&self, request: &mut Request, stream: Stream) {
        request.set_stream(stream);
        if stream.0 > Stream::LEGACY.0 {
            let state = self.worker.streams.get(stream);
            request.has_valid_handles &= state.is_some_and(|state| state.context == request.frame.header.context);
            if state.is_some_and(|state| state.is_non_blocking) {
                request.frame.header.flags |= flag::NON_BLOCKING;
            }
            request.cache_scope = CacheScope::Stream(stream);
        }
    }

    /// Returns the stream that the worker is to use for `stream`. The worker's threads are not the application's, so
    /// each application thread gets a real stream as its per-thread default stream.
    #[inline]
    pub fn resolve_stream(&self, stream: Stream) -> CudaResult<Stream> {
        match if stream == Stream::DEFAULT { self.default_stream } else { stream } {
            Stream::PER_THREAD => self.get_per_thread_stream(),
            resolved => Ok(resolved),
        }
    }

    fn get_per_thread_stream(&self) -> CudaResult<Stream> {
        let generation = self.require_context()?.generation();
        if let Some(&(_, stream)) = self.thread.default_streams.borrow().iter().find(|(owner, _)| *owner == generation)
        {
            return Ok(stream);
        }
        let stream = self.create_stream(0)?;
        self.thread.default_streams.borrow_mut().push((generation, stream));
        Ok(stream)
    }

    /// Creates a stream for the client's own use.
    pub fn create_stream(&self, flags: u32) -> CudaResult<Stream> {
        // SAFETY: the call's only pointer is the output.
        let stream = unsafe { self.query(|created| cuStreamCreate { created, flags }) }?;
        self.register_stream(stream, flags).map(|()| stream)
    }

    /// Records a stream that was just created in this context with `flags`.
    pub fn register_stream(&self, stream: Stream, flags: u32) -> CudaResult {
        let is_non_blocking = flags & sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32 != 0;
        self.worker.streams.insert(stream, StreamState { context: self.require_context()?.handle, is_non_blocking });
        Ok(())
    }
}

/// Arena memory.
impl CallContext<'_> {
    /// Allocates `len` zeroed bytes that have the same address in this process and the worker.
    pub fn allocate_arena(&self, len: usize) -> CudaResult<ArenaAllocation> {
        self.reclaim_arenas();
        let allocation = self.worker.arena.allocate(len).ok_or(Status::OUT_OF_MEMORY)?;
        // SAFETY: the pages belong to the allocation, and `reclaim_arenas` unpins them before it discards them.
        unsafe { self.worker.session.bulk.pin(allocation.pages()) };
        Ok(allocation)
    }

    /// Discards the pages of dropped arena allocations on both sides, and makes their addresses reusable. It blocks if
    /// there are any, so it runs before each allocation and at the end of each blocking call.
    pub fn reclaim_arenas(&self) {
        for &worker in &self.workers.connections {
            worker.arena.reclaim(|pages| {
                let (cx, address, len) = (self.with_worker(worker), pages.start, pages.len());
                worker.session.bulk.unpin(pages);
                // SAFETY: the allocation was dropped, so nothing uses its pages.
                unsafe {
                    // Not posted, because the next owner may write to the pages over a bulk channel.
                    cx.wait(cx.build_request(outboardDiscard { address, len })?.without_pointer_scan())?;
                    libc::madvise(address as _, len, libc::MADV_DONTNEED);
                }
                Ok(())
            });
        }
    }
}

/// Collects the handles among a call's arguments, and resolves its default streams in place.
struct HandleCollector<'a> {
    cx: &'a CallContext<'a>,
    /// The last stream, or the first error in resolving one.
    stream: CudaResult<Stream>,
    stream_count: usize,
    event: Event,
    function: Option<Function>,
}

impl Visitor for HandleCollector<'_> {
    #[inline]
    fn stream(&mut self, stream: &mut Stream) {
        self.stream = self.stream.and_then(|_| self.cx.resolve_stream(*stream));
        *stream = self.stream.unwrap_or_default();
        self.stream_count += 1;
    }

    #[inline]
    fn event(&mut self, event: Event) {
        self.event = event;
    }

    #[inline]
    fn function(&mut self, function: Function) {
        self.function = Some(function);
    }
}
