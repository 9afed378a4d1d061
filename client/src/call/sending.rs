//! Posts a call's requests, or waits for their replies.

use outboard_calls::{
    Call, CallFlags, Frame, Out, Status, Stream,
    table::{cuCtxSynchronize, cuStreamSynchronize},
    wire::flag,
};
use outboard_link::FlushMode;
use outboard_session::Reply;

use crate::{
    call::call_context::CallContext,
    error::CudaResult,
    rpc::{request::Request, spill},
};

/// How much a thread may post before it waits for a reply. This bounds what a blocked worker has to queue.
const MAX_UNACKED_BYTES: usize = 4 << 20;

impl CallContext<'_> {
    /// Whether nothing about the context or the call's handles can make `request` fail.
    #[inline]
    pub fn has_valid_target(&self, request: &Request) -> bool {
        request.has_valid_handles && self.context().is_some_and(|context| context.is_healthy())
    }

    /// Whether nothing about the context, a capture or the call's handles can make `request` fail.
    #[inline]
    pub fn can_skip_validation(&self, request: &Request) -> bool {
        let captures = self.worker.captures;
        self.has_valid_target(request)
            && (!captures.is_any_active() || request.is_capturable() && captures.are_all_valid())
    }

    /// Whether `request` may be posted, provided that its other arguments are valid.
    #[inline]
    pub fn can_post(&self, request: &Request) -> bool {
        self.can_skip_validation(request)
            && self.worker_state().unacked_bytes.get() + request.frame.size() <= MAX_UNACKED_BYTES
            && request.frame.fits_in_message()
            && !self.worker.launches_block
    }

    /// Sends `request` without waiting. The caller has checked [`Self::can_post`] and the call's arguments.
    #[inline]
    pub fn post(&self, mut request: Request) -> CudaResult {
        self.worker_state().unacked_bytes.update(|bytes| bytes + request.frame.size());
        let result = self.worker.submit(self.thread, &mut request, FlushMode::Deferred);
        self.worker.request_counts.add(request.stream());
        result
    }

    /// Posts `request` if its arguments are known to be valid and nothing else prevents it. Otherwise waits for it.
    #[inline]
    pub fn post_if(&self, request: Request, has_valid_arguments: bool) -> CudaResult {
        if has_valid_arguments && self.can_post(&request) {
            return self.post(request);
        }
        self.wait(request.with_flags(if self.worker.launches_block { flag::SYNC } else { 0 }))
    }

    /// Sends `request`, waits for its reply, and delivers its outputs.
    pub fn wait(&self, mut request: Request) -> CudaResult {
        if !request.frame.fits_in_message() {
            return self.wait_spilled(request);
        }
        self.send_for_reply(&mut request, FlushMode::Immediate)?;
        self.complete(&request, &self.receive_reply()?)
    }

    #[cold]
    fn wait_spilled(&self, mut request: Request) -> CudaResult {
        let frame = std::mem::take(&mut **request.frame);
        let buffer = self.allocate_arena(frame.size())?;
        if request.needs_pointer_scan {
            self.worker.memory.map_referenced_regions(frame.body(), |_| false)?;
        }
        let reply = spill::run_spilled_request(self.worker.session, &frame, &buffer, |small_frame| {
            **request.frame = small_frame;
            self.send_for_reply(&mut request, FlushMode::Immediate)?;
            self.receive_reply()
        })?;
        **request.frame = frame;
        let result = self.complete(&request, &reply);
        // The thread would otherwise keep the large frame for reuse.
        **request.frame = Frame::default();
        result
    }

    /// Sends `request`. The caller must collect its reply with [`Self::receive_reply`].
    pub fn send_for_reply(&self, request: &mut Request, flush: FlushMode) -> CudaResult {
        request.frame.header.flags |= flag::REPLY;
        self.worker.release_freed_blocks(self.thread)?;
        self.worker.submit(self.thread, request, flush)
    }

    /// Sends `requests` together, so that they share one round trip, and returns their replies.
    pub fn exchange_batch(&self, requests: &mut [Request]) -> CudaResult<Vec<Reply>> {
        let Some((last, others)) = requests.split_last_mut() else { return Ok(Vec::new()) };
        for request in others {
            request.frame.header.flags |= flag::MORE;
            self.send_for_reply(request, FlushMode::Deferred)?;
        }
        self.send_for_reply(last, FlushMode::Immediate)?;
        requests.iter().map(|_| self.receive_reply()).collect()
    }

    /// Waits for the reply to this thread's oldest unanswered request.
    pub fn receive_reply(&self) -> CudaResult<Reply> {
        let wait = || self.worker.get_caller(self.thread).wait_for_reply(self.call_id);
        let reply = self.workers.process.timeline.record_wait(&self.thread.profile, self.call_id, wait)?;
        self.worker_state().unacked_bytes.set(0);
        if ![Status::SUCCESS, Status::NOT_READY].contains(&reply.status) {
            self.worker.captures.mark_failed_call();
        }
        if reply.status.is_sticky() {
            self.worker.memory.explain_fault(reply.status);
            self.context().inspect(|context| _ = context.set_sticky_error(reply.status));
        }
        Ok(reply)
    }

    /// Applies the effects of `reply`, delivers the outputs of `request`, and returns the call's result.
    pub fn complete(&self, request: &Request, reply: &Reply) -> CudaResult {
        let (worker, header) = (self.worker, &request.frame.header);
        worker.request_counts.add(request.stream());
        if reply.is_unsupported {
            return Err(
                self.report_unsupported(request.info.symbol(), "the server or its driver is too old for this call")
            );
        }
        if header.has_flag(flag::SYNC) && reply.status != Status::NOT_READY {
            let is_stream_local = header.stream != 0 && header.event == 0 && !worker.graphs.has_untracked_events();
            worker.coherence.acquire_after(request, reply.status, is_stream_local)?;
        }
        if request.info.flags.contains(CallFlags::INVALIDATES_CACHE) {
            worker.reply_cache.clear();
        }
        if request.info.flags.contains(CallFlags::SHARES_MEMORY) {
            worker.coherence.upload_chain.disable();
        }
        match request.frame.unpack(reply.status, &reply.results) {
            Err(Status::INVALID_CONTEXT) if header.context == 0 && self.context().is_some() => {
                Err(Status::CONTEXT_IS_DESTROYED)
            }
            Ok(()) if !request.ignores_deferred_error => {
                self.context().map_or(Ok(()), |context| context.check_deferred_error())
            }
            result => result,
        }
    }

    /// Makes `call` and waits for it, whatever its class.
    pub unsafe fn call(&self, call: impl Call) -> CudaResult {
        self.wait(self.build_request(call)?)
    }

    /// Makes the call that `make_call` builds around an output pointer, waits for it, and returns that output.
    ///
    /// # Safety
    /// The call writes one valid `T` through the pointer, and its other pointers are valid.
    pub unsafe fn query<T: Default, C: Call>(&self, make_call: impl FnOnce(Out<T>) -> C) -> CudaResult<T> {
        let mut value = T::default();
        self.call(make_call((&mut value).into()))?;
        Ok(value)
    }

    /// Waits for `stream` on the client's own account, so that captures of other streams are unaffected.
    pub fn synchronize_stream(&self, stream: Stream) -> CudaResult {
        // SAFETY: the call takes no pointers.
        self.wait(unsafe { self.build_request(cuStreamSynchronize { stream }) }?.with_relaxed_capture())
    }

    pub fn synchronize_context(&self) -> CudaResult {
        // SAFETY: the call takes no pointers.
        self.wait(unsafe { self.build_request(cuCtxSynchronize {}) }?.ignore_deferred_error())
    }
}
