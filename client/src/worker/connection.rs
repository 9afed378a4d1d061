//! The connection to one worker, and the state that all application threads share for it.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use outboard_calls::{
    Call, Event, Status, Stream,
    table::{
        cuDeviceGetCount, cuLaunchHostFunc, cuMemFreeAsync, find_call, outboardAttach, outboardResume,
        outboardSetClientProcess,
    },
    types::{Address, Device, Handle, Trampolines},
    wire::{NON_BLOCKING_CALLBACK_BIT, RequestHeader, WorkerMessage, flag, notice},
};
use outboard_link::{AddressWindow, FlushMode};
use outboard_protocol::handshake::Library;
use outboard_session::{
    CallStats, Caller, Connector, DeviceIdentityMask, Session, SessionListener, WorkerAssignment,
    identify_current_process,
};

use parking_lot::RwLock;
use rustc_hash::FxHashSet;

use super::notices;
use crate::{
    callbacks::{
        barriers::CallbackBarriers,
        dispatcher::{CallbackDispatcher, CallbackRunner},
        listeners::ListenerRegistry,
        registry::{Callback, CallbackLifetime, CallbackRegistration, CallbackRegistry, OriginalParams},
    },
    error::CudaResult,
    memory::{
        coherence::Coherence,
        exported_fds::ExportedFds,
        host_memory::HostMemory,
        regions::{HostRegion, RegionRegistry},
        staging::StagingPools,
    },
    rpc::{
        connection,
        reply_cache::{CacheScope, ReplyCache},
        request::Request,
    },
    state::{
        allocations::AllocationRegistry,
        arena::{Arena, PAGE_SIZE},
        captures::CaptureRegistry,
        contexts::{ContextRegistry, ContextState},
        events::EventRegistry,
        freed_blocks::FreedBlocks,
        graphs::GraphRegistry,
        kernels::KernelRegistry,
        modules::ModuleRegistry,
        request_counts::RequestCounts,
        streams::StreamRegistry,
        thread::ThreadState,
    },
};

pub struct WorkerConnection {
    /// The position in the process's `WorkerSet`.
    pub index: usize,
    pub window: AddressWindow,
    pub identity_mask: DeviceIdentityMask,
    pub session: &'static Session,
    stats: &'static CallStats,
    pub trampolines: Trampolines,
    pub device_count: Device,
    /// `CUDA_LAUNCH_BLOCKING` is set.
    pub launches_block: bool,
    pub request_counts: RequestCounts,
    pub contexts: ContextRegistry,
    pub streams: StreamRegistry,
    pub events: EventRegistry,
    pub captures: &'static CaptureRegistry,
    pub allocations: AllocationRegistry,
    pub freed_blocks: FreedBlocks,
    pub kernels: KernelRegistry,
    pub modules: ModuleRegistry,
    pub graphs: GraphRegistry,
    pub reply_cache: ReplyCache,

    pub callbacks: CallbackRegistry,
    pub barriers: CallbackBarriers,
    pub listeners: ListenerRegistry,
    dispatcher: CallbackDispatcher,

    pub arena: Arc<Arena>,
    pub memory: &'static HostMemory,
    pub regions: &'static RegionRegistry,
    /// The memory pools that are located in host memory.
    pub host_pools: RwLock<FxHashSet<Handle>>,
    pub staging: StagingPools,
    pub coherence: Coherence,
    pub exported_fds: ExportedFds,
}

impl WorkerConnection {
    /// Connects to a worker for `assignment`. The result is never freed, because background threads use it.
    pub fn connect(
        connector: &'static Connector,
        stats: &'static CallStats,
        index: usize,
        assignment: &WorkerAssignment,
        window: AddressWindow,
    ) -> CudaResult<&'static Self> {
        let handler: &MessageHandler = Box::leak(Box::default());
        let session = connector.open_session(Library::Cuda, assignment, window, Some(handler))?;
        let (mut trampolines, mut device_count) = (Trampolines::default(), 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            session.call(outboardAttach { trampolines: (&mut trampolines).into() })?;
            session.call(outboardSetClientProcess { process: (&identify_current_process()).into() })?;
            session.call(cuDeviceGetCount { count: (&mut device_count).into() })?;
        }
        let arena = Arena::new(window);
        let captures: &CaptureRegistry = Box::leak(Box::default());
        let memory = &*Box::leak(Box::new(HostMemory::new(session, arena.clone(), captures)));
        let worker = Box::leak(Box::new(Self {
            index,
            window,
            identity_mask: assignment.identity_mask,
            session,
            stats,
            trampolines,
            device_count,
            launches_block: std::env::var_os("CUDA_LAUNCH_BLOCKING").is_some_and(|value| value == "1"),
            request_counts: RequestCounts::default(),
            contexts: ContextRegistry::new(index),
            streams: StreamRegistry::default(),
            events: EventRegistry::default(),
            captures,
            allocations: AllocationRegistry::default(),
            freed_blocks: FreedBlocks::default(),
            kernels: KernelRegistry::default(),
            modules: ModuleRegistry::default(),
            graphs: GraphRegistry::default(),
            reply_cache: ReplyCache::default(),
            callbacks: CallbackRegistry::default(),
            barriers: CallbackBarriers::default(),
            listeners: ListenerRegistry::default(),
            dispatcher: CallbackDispatcher::default(),
            arena,
            memory,
            regions: memory.regions(),
            host_pools: RwLock::default(),
            staging: StagingPools::default(),
            coherence: Coherence::new(memory),
            exported_fds: ExportedFds::default(),
        }));
        Ok(handler.worker.get_or_init(|| worker))
    }

    /// Returns the mailbox in which `thread` receives this worker's replies.
    #[inline]
    pub fn get_caller<'a>(&self, thread: &'a ThreadState) -> &'a Caller {
        thread.get_worker_state(self.index).caller.get_or_init(|| self.session.new_caller())
    }

    /// Fills in the fields of `header` that identify the calling thread and its state.
    #[inline]
    pub fn set_origin(&self, thread: &ThreadState, context: Option<&ContextState>, header: &mut RequestHeader) {
        header.thread = self.get_caller(thread).id;
        header.context = context.filter(|context| context.has_valid_handle()).map_or(0, |context| context.handle);
        header.set_capture_mode(thread.capture_mode.get());
        header.correlation_id = thread.profile.correlation_id.get();
        if !thread.get_worker_state(self.index).capturing_streams.borrow().is_empty() {
            header.flags |= flag::DEDICATED_THREAD;
        }
    }

    /// Sends `request`, preceded by the callback barriers and the CPU's writes that it must observe.
    #[inline]
    pub fn submit(&'static self, thread: &ThreadState, request: &mut Request, flush: FlushMode) -> CudaResult {
        assert!(request.frame.pop_deferred().is_none(), "{} has an unpacked nested argument", request.info.symbol());
        if self.barriers.may_apply_to(&request.frame.header) {
            self.insert_barriers(thread, &request.frame.header)?;
        }
        if request.needs_pointer_scan {
            self.memory
                .map_referenced_regions(request.frame.body(), |offset| self.is_in_large_parameter(request, offset))?;
        }
        self.coherence.send(request, flush, |request| self.post_download_barrier(thread, &request.frame.header))
    }

    /// Posts the frees that have been withheld, each on behalf of the thread that made it.
    #[inline]
    pub fn release_freed_blocks(&'static self, thread: &ThreadState) -> CudaResult {
        self.freed_blocks.release_all(|block| {
            self.reply_cache.invalidate(CacheScope::Memory(block.address));
            let call = cuMemFreeAsync { address: block.address, stream: Stream(block.header.stream) };
            // SAFETY: the call takes no pointers into this process.
            let mut request = unsafe { Request::new(thread, call) }?.without_pointer_scan();
            request.frame.header = block.header;
            self.submit(thread, &mut request, FlushMode::Deferred)
        })
    }

    /// Whether `offset` in the body of `request` lies in a large kernel parameter. Such a structure usually has unused
    /// fields, which hold whatever was on the stack.
    #[cold]
    fn is_in_large_parameter(&self, request: &Request, offset: usize) -> bool {
        const MAX_SMALL_PARAMETER_BYTES: usize = 128;
        request.launched_kernel.and_then(|function| self.kernels.get(function)).is_some_and(|kernel| {
            let offset = (offset + kernel.parameter_bytes).wrapping_sub(request.frame.body().len());
            let mut large = kernel.parameters.iter().filter(|parameter| parameter.size > MAX_SMALL_PARAMETER_BYTES);
            large.any(|parameter| (parameter.offset..parameter.offset + parameter.size).contains(&offset))
        })
    }

    /// Posts a no-op host function before the request with `header`. Its callback waits for the downloads that the
    /// stream follows, and sends their bytes to the worker as the CPU's writes.
    #[cold]
    fn post_download_barrier(&'static self, thread: &ThreadState, header: &RequestHeader) -> CudaResult {
        // A captured request runs only when its graph is launched, which gets a barrier of its own.
        if header.has_flag(flag::DEDICATED_THREAD) {
            return Ok(());
        }
        let stream = Stream(header.stream.max(Stream::LEGACY.0));
        let (mut request, barrier) = self.build_barrier(thread, stream)?;
        request.frame.header = RequestHeader {
            call: cuLaunchHostFunc::INFO.id,
            flags: header.flags & (flag::NON_BLOCKING | flag::CAPTURE_MODE),
            stream: stream.0,
            thread: header.thread,
            context: header.context,
            ..RequestHeader::default()
        };
        self.session.send(&mut request.frame, FlushMode::Deferred).map(|()| _ = barrier.detach())
    }

    /// Returns a request for a blocking no-op host function on `stream`, and its callback.
    fn build_barrier<'a>(
        &'static self,
        thread: &'a ThreadState,
        stream: Stream,
    ) -> CudaResult<(Request<'a>, CallbackRegistration)> {
        let barrier = self.callbacks.register(self.create_callback(CallbackLifetime::Once, false, |_| ()));
        let call = cuLaunchHostFunc { stream, function: self.trampolines.host_function, data: barrier.id };
        // SAFETY: the call takes no pointers into this process.
        let mut request = unsafe { Request::new(thread, call) }?;
        request.set_stream(stream);
        Ok((request, barrier))
    }

    /// Posts a blocking no-op host function behind each unfinished non-blocking one that `header`'s request follows.
    #[inline(never)]
    fn insert_barriers(&'static self, thread: &ThreadState, header: &RequestHeader) -> CudaResult {
        self.barriers.insert_before(header, |stream, trailing| {
            if !trailing.non_blocking_id.is_some_and(|id| self.callbacks.contains(id)) || !trailing.context.is_healthy()
            {
                return Ok(());
            }
            let (mut request, barrier) = self.build_barrier(thread, stream)?;
            request.frame.header.flags |= flag::NON_BLOCKING;
            self.set_origin(thread, Some(trailing.context), &mut request.frame.header);
            self.coherence.send(&mut request, FlushMode::Deferred, |_| Ok(()))?;
            self.request_counts.add(stream);
            barrier.detach();
            Ok(())
        })
    }

    /// Wraps `action` in a callback that keeps the link's reader thread active while it exists. If the action
    /// `writes_host_memory`, uploads that are queued meanwhile read their source only when the stream reaches them.
    pub fn create_callback(
        &'static self,
        lifetime: CallbackLifetime,
        writes_host_memory: bool,
        action: impl Fn(Status) + Send + Sync + 'static,
    ) -> Callback {
        let guards =
            (self.session.keep_reader_active(), writes_host_memory.then(|| self.coherence.add_host_dependency()));
        let action = Box::new(move |status| {
            let _guards = &guards;
            action(status);
        });
        Callback { action, lifetime, original_params: OriginalParams::None }
    }

    /// Returns the active context that owns a handle or address, or else any active context.
    pub fn find_owning_context(&self, handle_or_address: usize) -> Option<&'static ContextState> {
        let candidates = [
            Some(handle_or_address),
            self.streams.get(Stream(handle_or_address)).map(|stream| stream.context),
            self.events.get(Event(handle_or_address)).map(|event| event.context),
            self.allocations.get(handle_or_address).map(|allocation| allocation.context),
        ];
        let mut owners = candidates.into_iter().flatten().filter_map(|handle| self.contexts.get(handle));
        owners.find(|context| context.is_active()).or_else(|| self.contexts.find_active(|_| true))
    }

    /// Removes all kernel information and the cached replies about kernels.
    pub fn invalidate_kernels(&self) {
        self.kernels.clear();
        self.reply_cache.invalidate_if(|scope| matches!(scope, CacheScope::Function(_)));
    }

    /// Keeps this process from using `len` bytes of device addresses at `address`. The driver places pools and virtual
    /// memory outside the worker's address window.
    pub fn reserve_device_addresses(&self, address: Address, len: usize) -> CudaResult {
        let pages = address / PAGE_SIZE * PAGE_SIZE..(address + len).next_multiple_of(PAGE_SIZE);
        if self.window.addresses().contains(&pages.start) {
            return Ok(());
        }
        self.allocations.reserve(pages, |gap| {
            outboard_link::reserve_address_range(gap.clone()).map_err(|error| {
                log::error!(
                    "GPU address range {gap:x?} is already mapped in this process ({error}); run the program again"
                );
                Status::OUT_OF_MEMORY
            })
        })
    }

    /// Removes `region`, and frees its memory. No work on the GPU may still use it.
    pub fn remove_region(&self, region: &HostRegion) -> CudaResult {
        self.reply_cache.invalidate(CacheScope::Memory(region.driver_address()));
        self.memory.remove_region(region.local)
    }

    /// Like [`Self::remove_region`], for the regions that satisfy `should_remove`.
    pub fn remove_regions(&self, should_remove: impl Fn(&HostRegion) -> bool) {
        // A failure has closed the connection.
        self.regions.list(should_remove).iter().for_each(|region| _ = self.remove_region(region));
    }

    fn on_posted_call_failure(&self, message: &WorkerMessage) {
        self.memory.explain_fault(message.status);
        if notices::record_posted_failure(&self.contexts, self.captures, message) {
            self.stats.record_posted_call_failure();
            let symbol = u16::try_from(message.detail).ok().and_then(find_call).map_or("call", |info| info.symbol());
            log::error!("posted {symbol} failed with {}; later calls in its context return that error", message.status);
        }
    }
}

impl CallbackRunner for WorkerConnection {
    fn poll_link(&self) {
        self.session.poll();
    }

    /// An error here means that the connection is lost, which the application's next call reports.
    fn run_callback(&self, message: &WorkerMessage) {
        if self.coherence.acquire().is_ok() {
            self.callbacks.run(message.subject & !NON_BLOCKING_CALLBACK_BIT, message.status);
        }
        if message.subject & NON_BLOCKING_CALLBACK_BIT == 0 && self.coherence.flush_host_writes().is_ok() {
            let resume = outboardResume { token: message.detail };
            // SAFETY: the call takes no pointers.
            let _ = unsafe { connection::send_immediate(self.session, resume, FlushMode::Immediate) };
        }
    }
}

/// Handles the worker's messages other than replies. The session needs it before the connection can be constructed.
#[derive(Default)]
struct MessageHandler {
    worker: OnceLock<&'static WorkerConnection>,
}

impl SessionListener for MessageHandler {
    fn on_notice(&self, message: &WorkerMessage, payload: &[u8]) {
        let Some(&worker) = self.worker.get() else { return };
        match message.kind {
            notice::FAILED => worker.on_posted_call_failure(message),
            notice::CALLBACK => {
                if let Err(error) = worker.dispatcher.enqueue(worker, *message) {
                    let _ = worker.session.mark_disconnected(error);
                }
            }
            notice::DOWNLOAD_COMPLETE => worker.coherence.on_download_complete(message, payload),
            notice::MEMORY_UPDATE => worker.memory.cache.receive_update(payload),
            notice::OUTPUT => notices::print_driver_output(message.subject, payload),
            notice::LISTENER_EVENT => worker.listeners.notify(message.subject, message.detail, payload),
            _ => {}
        }
    }

    fn on_tick(&self) -> Option<Duration> {
        self.worker.get()?.coherence.on_tick()
    }

    fn on_disconnect(&self) {
        self.worker.get().inspect(|worker| worker.callbacks.cancel_all());
    }
}
