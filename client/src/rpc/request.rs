//! An encoded call that has not been sent yet.

use std::mem::ManuallyDrop;

use outboard_calls::{Call, CallFlags, CallInfo, Class, Frame, Function, Stream, sys, types::Enum, wire::flag};
use outboard_coherence::Checkpoint;

use crate::{error::CudaResult, rpc::reply_cache::CacheScope, state::thread::ThreadState};

pub struct Request<'a> {
    /// Receives `frame` for reuse when the request is dropped.
    thread: &'a ThreadState,
    pub info: &'static CallInfo,
    pub frame: ManuallyDrop<Box<Frame>>,
    /// The call's stream and event are known to be valid in its context.
    pub has_valid_handles: bool,
    pub cache_scope: CacheScope,
    /// The frame may pass pointers to host memory on to kernels.
    pub needs_pointer_scan: bool,
    /// The kernel whose parameters end the frame.
    pub launched_kernel: Option<Function>,
    /// The call can give the GPU work, which may access host memory.
    pub enqueues_work: bool,
    /// Taken when the request is sent, if it can wait for work.
    pub checkpoint: Option<Checkpoint>,
    /// The call succeeds even in a context that has a deferred error.
    pub ignores_deferred_error: bool,
    /// The request belongs to an `UploadChain`.
    pub is_chained_upload: bool,
}

impl<'a> Request<'a> {
    /// Encodes `call` in the thread's spare frame.
    ///
    /// # Safety
    /// The pointers in `call` stay valid until the request is dropped.
    #[inline(always)]
    pub unsafe fn new<C: Call>(thread: &'a ThreadState, call: C) -> CudaResult<Self> {
        let mut frame = thread.spare_frame.take().unwrap_or_default();
        frame.start(call)?;
        if C::INFO.flags.contains(CallFlags::UNORDERED) || C::INFO.class == Class::cached {
            frame.header.flags |= flag::UNORDERED;
        }
        if C::INFO.flags.contains(CallFlags::SYNC) {
            frame.header.flags |= flag::SYNC;
        }
        Ok(Self {
            thread,
            info: C::INFO,
            frame: ManuallyDrop::new(frame),
            has_valid_handles: true,
            cache_scope: CacheScope::Global,
            needs_pointer_scan: true,
            launched_kernel: None,
            enqueues_work: C::INFO.flags.contains(CallFlags::IMPLICIT_STREAM),
            checkpoint: None,
            is_chained_upload: false,
            ignores_deferred_error: C::INFO.flags.contains(CallFlags::UNORDERED),
        })
    }

    /// The stream that the call acts on, with default streams resolved.
    #[inline]
    pub fn stream(&self) -> Stream {
        Stream(self.frame.header.stream)
    }

    /// Whether the call succeeds during a valid capture. Work on the legacy stream can conflict with one.
    #[inline]
    pub fn is_capturable(&self) -> bool {
        self.info.flags.contains(CallFlags::CAPTURABLE) && self.frame.header.stream > Stream::LEGACY.0
    }

    /// Sets the resolved stream on which the call acts, or 0 for several.
    #[inline]
    pub fn set_stream(&mut self, stream: Stream) {
        self.frame.header.stream = stream.0;
        self.enqueues_work |=
            !self.info.flags.contains(CallFlags::SYNC) && !self.frame.header.has_flag(flag::UNORDERED);
    }

    #[inline]
    pub fn with_flags(mut self, flags: u16) -> Self {
        self.frame.header.flags |= flags;
        self
    }

    /// Makes the worker synchronize the call's stream before it replies, and makes the GPU's writes visible by then.
    pub fn with_stream_sync(self) -> Self {
        self.with_flags(flag::THEN_SYNC | flag::SYNC).with_relaxed_capture()
    }

    /// Allows the call while another stream is being captured, because the application did not ask for it.
    pub fn with_relaxed_capture(mut self) -> Self {
        self.frame.header.set_capture_mode(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as Enum);
        self
    }

    /// Orders the call after all earlier requests, on every stream.
    pub fn with_full_ordering(mut self) -> Self {
        let header = &mut self.frame.header;
        (header.stream, header.event, header.flags) = (0, 0, header.flags & !flag::UNORDERED);
        self
    }

    pub fn with_cache_scope(mut self, scope: CacheScope) -> Self {
        self.cache_scope = scope;
        self
    }

    /// Declares that no kernel receives the addresses in the call.
    #[inline]
    pub fn without_pointer_scan(mut self) -> Self {
        self.needs_pointer_scan = false;
        self
    }

    pub fn ignore_deferred_error(mut self) -> Self {
        self.ignores_deferred_error = true;
        self
    }
}

impl Drop for Request<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `self.frame` is not used again.
        self.thread.spare_frame.set(Some(unsafe { ManuallyDrop::take(&mut self.frame) }));
    }
}

#[cfg(test)]
mod tests {
    use outboard_calls::{
        Out,
        table::{cuCtxGetFlags, cuCtxSynchronize, cuGraphLaunch, cuStreamSynchronize},
    };

    use super::*;

    fn create_request(thread: &ThreadState, call: impl Call) -> Request<'_> {
        // SAFETY: the tests' calls have only null pointers.
        unsafe { Request::new(thread, call) }.unwrap()
    }

    #[test]
    fn frame_is_reused() {
        let thread = ThreadState::default();
        let get_frame_address = || &raw const **create_request(&thread, cuCtxSynchronize {}).frame;
        let first = get_frame_address();
        let _other_allocation = Box::<Frame>::default();
        assert_eq!(get_frame_address(), first);
    }

    #[test]
    fn waiting_on_a_stream_is_not_work() {
        let (thread, stream) = (ThreadState::default(), Stream::LEGACY);
        let mut requests = [
            create_request(&thread, cuGraphLaunch { exec: 1, stream }),
            create_request(&thread, cuStreamSynchronize { stream }),
        ];
        requests.iter_mut().for_each(|request| request.set_stream(stream));
        assert_eq!(requests.map(|request| request.enqueues_work), [true, false]);
    }

    #[test]
    fn full_ordering_overrides_the_call_class() {
        let thread = ThreadState::default();
        let request = create_request(&thread, cuCtxGetFlags { flags: Out::NULL });
        assert!(request.frame.header.has_flag(flag::UNORDERED));
        assert!(!request.with_full_ordering().frame.header.has_flag(flag::UNORDERED));
    }
}
