//! Stream capture. While no capture is active, the client answers capture queries without the worker.

use outboard_calls::{Call, Out, Status, Stream, sys::CUstreamCaptureMode::*, table::*, types::Enum, wire::flag};

use crate::{
    call::{
        call_context::CallContext,
        capture_state::{self, NOT_CAPTURING},
        remote,
    },
    error::CudaResult,
    rpc::reply_cache::CacheScope,
};

pub unsafe fn exchange_mode(cx: &CallContext, call: cuThreadExchangeStreamCaptureMode) -> CudaResult {
    let mode = call.mode.read()?;
    if mode > CU_STREAM_CAPTURE_MODE_RELAXED as Enum {
        return Err(Status::INVALID_VALUE);
    }
    Out(call.mode.0).write(cx.thread.capture_mode.replace(mode))
}

/// The driver ties a capture to the thread that began it, so the worker dedicates a thread to this one until it ends.
pub unsafe fn begin(cx: &CallContext, call: impl Call) -> CudaResult {
    let request = cx.build_request(call)?.with_flags(flag::DEDICATED_THREAD);
    let (stream, context) = (request.stream(), request.frame.header.context);
    let result = cx.worker.captures.begin(stream, context, || cx.wait(request));
    cx.worker.reply_cache.invalidate(CacheScope::Captures);
    match result {
        Ok(()) => cx.worker_state().capturing_streams.borrow_mut().push(stream),
        Err(_) => release_dedicated_thread(cx)?,
    }
    result
}

pub unsafe fn begin_v1(cx: &CallContext, call: cuStreamBeginCapture) -> CudaResult {
    begin(cx, cuStreamBeginCapture_v2 { stream: call.stream, mode: CU_STREAM_CAPTURE_MODE_GLOBAL as Enum })
}

pub unsafe fn end(cx: &CallContext, call: cuStreamEndCapture) -> CudaResult {
    let stream = cx.resolve_stream(call.stream)?;
    let result = cx.call(call);
    cx.worker.reply_cache.invalidate(CacheScope::Captures);
    if result.is_ok() || capture_state::is_capturing(cx, stream) != Ok(true) {
        unregister_capture(cx, stream)?;
    }
    result
}

/// Records that the capture that began on `stream`, if any, has ended.
pub fn unregister_capture(cx: &CallContext, stream: Stream) -> CudaResult {
    cx.worker.captures.remove(stream);
    let capturing_streams = &cx.worker_state().capturing_streams;
    if capturing_streams.borrow().is_empty() {
        return Ok(());
    }
    capturing_streams.borrow_mut().retain(|&stream| cx.worker.captures.contains(stream));
    release_dedicated_thread(cx)
}

/// Releases the worker's thread for this thread's captures, unless one is still active.
fn release_dedicated_thread(cx: &CallContext) -> CudaResult {
    if !cx.worker_state().capturing_streams.borrow().is_empty() {
        return Ok(());
    }
    // SAFETY: the call takes no pointers.
    cx.post(unsafe { cx.build_request(outboardFence {}) }?.with_flags(flag::DEDICATED_THREAD | flag::RELEASE_THREAD))
}

#[inline]
pub unsafe fn get_status(cx: &CallContext, call: cuStreamIsCapturing) -> CudaResult {
    let request = cx.build_request(call)?;
    if cx.can_skip_validation(&request) {
        call.state.write(NOT_CAPTURING)
    } else {
        capture_state::wait_for_state(cx, request)
    }
}

pub unsafe fn get_info_v1(
    cx: &CallContext,
    cuStreamGetCaptureInfo { stream, state, id }: cuStreamGetCaptureInfo,
) -> CudaResult {
    get_info_v2(
        cx,
        cuStreamGetCaptureInfo_v2 { stream, state, id, graph: Out::NULL, after: Out::NULL, count: Out::NULL },
    )
}

pub unsafe fn get_info_v2(cx: &CallContext, call: cuStreamGetCaptureInfo_v2) -> CudaResult {
    let cuStreamGetCaptureInfo_v2 { stream, state, id, graph, after, count } = call;
    get_info(cx, cuStreamGetCaptureInfo_v3 { stream, state, id, graph, after, edges: Out::NULL, count })
}

pub unsafe fn get_info(cx: &CallContext, call: cuStreamGetCaptureInfo_v3) -> CudaResult {
    let mut count = 0;
    let request = cx.build_request(cuStreamGetCaptureInfo_v3 { count: (&mut count).into(), ..call })?;
    if cx.can_skip_validation(&request) {
        return call.state.write(NOT_CAPTURING);
    }
    if call.after.0.is_null() && call.edges.0.is_null() && call.count.0.is_null() {
        return capture_state::wait_for_state(cx, request);
    }
    cx.wait(request)?;
    call.count.write_if_non_null(count);
    // The driver returned addresses in the worker. Both arrays have 8-byte elements.
    for (array_index, output) in [call.after, call.edges].into_iter().enumerate() {
        if let Ok(address @ 1..) = output.read() {
            let array = remote::read_array(cx, address, count)?;
            output.write(array.as_ptr() as usize)?;
            cx.thread.capture_info_arrays.borrow_mut().insert((call.stream, array_index), array);
        }
    }
    Ok(())
}
