//! Streams.

use outboard_calls::{
    Call, Out, Status, Stream,
    table::{
        cuStreamCreate, cuStreamCreateWithPriority, cuStreamDestroy_v2, cuStreamGetDevice, cuStreamSynchronize,
        cuStreamWaitEvent, cuStreamWriteValue32_v2,
    },
};

use crate::{
    api::{capture, event},
    call::{
        call_context::CallContext,
        dispatch,
        resource_callbacks::{STREAM_CREATED, STREAM_DESTROY_STARTING, report_resource},
    },
    error::CudaResult,
    memory::regions::{HostRegion, RegionKind, Sharing},
    multi_worker::cross_worker,
    rpc::{reply_cache::CacheScope, request::Request},
    state::events::Progress,
    transfer::recent_sync,
};

/// Makes `call`, which writes a stream with `flags` to `created`.
unsafe fn create_with(cx: &CallContext, call: impl Call, created: Out<Stream>, flags: u32) -> CudaResult {
    cx.call(call)?;
    cx.register_stream(created.read()?, flags)?;
    report_resource(cx, STREAM_CREATED, cx.context_handle(), created.read()?);
    Ok(())
}

pub unsafe fn create(cx: &CallContext, call: cuStreamCreate) -> CudaResult {
    create_with(cx, call, call.created, call.flags)
}

pub unsafe fn create_with_priority(cx: &CallContext, call: cuStreamCreateWithPriority) -> CudaResult {
    create_with(cx, call, call.created, call.flags)
}

pub unsafe fn destroy(cx: &CallContext, call: cuStreamDestroy_v2) -> CudaResult {
    if call.stream.0 <= Stream::PER_THREAD.0 {
        return Err(Status::INVALID_HANDLE);
    }
    report_resource(cx, STREAM_DESTROY_STARTING, cx.context_handle(), call.stream);
    let request = cx.build_request(call)?;
    // Before the request is sent, because the driver can then give the handle to another thread.
    cx.worker.streams.remove(call.stream);
    cx.worker.reply_cache.invalidate(CacheScope::Stream(call.stream));
    cx.worker.release_freed_blocks(cx.thread)?;
    let result = post_or_change_captures(cx, request, true);
    capture::unregister_capture(cx, call.stream).and(result)
}

/// Destroys the per-thread default streams of a thread that is exiting.
pub fn destroy_default_streams(cx: &CallContext) -> CudaResult {
    for (generation, stream) in cx.thread.default_streams.take() {
        if let Some(context) = cx.workers.find_live_context(generation) {
            // SAFETY: the call takes no pointers.
            unsafe { destroy(&cx.with_context(context), cuStreamDestroy_v2 { stream }) }?;
        }
    }
    Ok(())
}

pub unsafe fn synchronize(cx: &CallContext, call: cuStreamSynchronize) -> CudaResult {
    let request = cx.build_request(call)?;
    if recent_sync::take_recent_sync(cx, &request) && cx.can_skip_validation(&request) {
        cx.worker.session.check_connected()
    } else {
        cx.wait(request)
    }
}

pub unsafe fn wait_event(cx: &CallContext, call: cuStreamWaitEvent) -> CudaResult {
    if cx.workers.needs_routing
        && let Some(owner) = cx.find_foreign_owner(call.event.0)
    {
        return cross_worker::wait_for_foreign_event(cx, call.stream, call.event, owner, |cx, stream| {
            wait_local_event(cx, cuStreamWaitEvent { stream, ..call })
        });
    }
    wait_local_event(cx, call)
}

#[inline]
unsafe fn wait_local_event(cx: &CallContext, call: cuStreamWaitEvent) -> CudaResult {
    if call.flags != 0 {
        cx.worker.graphs.mark_event_or_alloc_node();
    }
    let request = cx.build_request(call)?;
    // The driver may still have a record from an earlier use of the handle.
    let is_unrecorded =
        event::get_tracked_state(cx, call.event).is_some_and(|event| event.progress == Progress::Unrecorded);
    if is_unrecorded && cx.has_valid_target(&request) {
        return Ok(());
    }
    cx.worker.memory.transfers().mark_cross_stream_dependency();
    let is_valid = call.flags == 0 && cx.worker.events.get(call.event).is_some_and(|event| !event.may_be_captured);
    post_or_change_captures(cx, request, is_valid)
}

/// Like `CallContext::post_if`, for a call that can change which streams belong to an active capture.
#[inline]
fn post_or_change_captures(cx: &CallContext, request: Request, has_valid_arguments: bool) -> CudaResult {
    let result = cx.post_if(request, has_valid_arguments);
    if cx.worker.captures.is_any_active() {
        cx.worker.reply_cache.invalidate(CacheScope::Captures);
    }
    result
}

pub unsafe fn write_value(cx: &CallContext, call: cuStreamWriteValue32_v2) -> CudaResult {
    let is_mapped = |region: HostRegion| region.kind == RegionKind::Pinned && region.sharing != Sharing::CopyOnly;
    let is_writable = cx.worker.allocations.check_ranges(cx.context_handle(), [call.address], size_of::<u32>())
        == [true]
        || cx.worker.regions.get(call.address).is_some_and(is_mapped);
    cx.post_if(cx.build_request(call)?, is_writable && call.flags == 0 && call.address.is_multiple_of(size_of::<u32>()))
}

pub unsafe fn wait_value(cx: &CallContext, call: impl Call) -> CudaResult {
    // The CPU may be what satisfies the wait, and the client cannot tell when it has, so the dependency is permanent.
    std::mem::forget(cx.worker.coherence.add_host_dependency());
    cx.call(call)
}

pub unsafe fn get_device(cx: &CallContext, call: cuStreamGetDevice) -> CudaResult {
    dispatch::forward(cx, call)?;
    cx.convert_output_device(call.device)
}
