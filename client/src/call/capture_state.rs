//! Queries the capture state of a stream.

use outboard_calls::{
    Out, Status, Stream,
    sys::CUstreamCaptureStatus,
    table::{cuStreamGetCaptureInfo_v3, cuStreamIsCapturing},
    types::{Enum, Handle},
};

use crate::{
    call::{call_context::CallContext, dispatch},
    error::CudaResult,
    rpc::{reply_cache::CacheScope, request::Request},
};

pub const NOT_CAPTURING: Enum = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as Enum;

/// Waits for `request`, which queries a stream's capture state apart from its dependencies. Only beginning, joining or
/// ending a capture changes that state, unless a failed call invalidates the capture.
pub fn wait_for_state(cx: &CallContext, request: Request) -> CudaResult {
    if cx.worker.captures.is_any_active() && cx.worker.captures.are_all_valid() {
        dispatch::wait_cached(cx, request.with_cache_scope(CacheScope::Captures))
    } else {
        cx.wait(request)
    }
}

/// Whether work that is queued on `stream` now goes into a graph.
#[inline]
pub fn is_capturing(cx: &CallContext, stream: Stream) -> CudaResult<bool> {
    let mut state = NOT_CAPTURING;
    if cx.worker.captures.is_any_active() {
        // SAFETY: the call's only pointer is to a local.
        wait_for_state(cx, unsafe { cx.build_request(cuStreamIsCapturing { stream, state: (&mut state).into() }) }?)?;
    }
    Ok(state != NOT_CAPTURING)
}

/// Returns the graph into which `stream` is being captured.
pub fn get_capture_graph(cx: &CallContext, stream: Stream) -> CudaResult<Handle> {
    let (mut graph, id, after, edges, count) = (0, Out::NULL, Out::NULL, Out::NULL, Out::NULL);
    // SAFETY: the pointers are null or to locals.
    let state = unsafe {
        cx.query(|state| cuStreamGetCaptureInfo_v3 {
            stream,
            state,
            id,
            graph: (&mut graph).into(),
            after,
            edges,
            count,
        })
    }?;
    if state == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as Enum {
        Ok(graph)
    } else {
        Err(Status::CAPTURE_INVALIDATED)
    }
}
