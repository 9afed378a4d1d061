//! Contexts. The client tracks each thread's context stack, and every request names its context.

use std::sync::atomic::Ordering::Relaxed;

use outboard_calls::{
    Call, Out, Status, Stream, sys,
    table::*,
    types::{Context, Device, Enum},
    wire::flag,
};

use crate::{
    api::{managed, nested},
    call::{
        call_context::CallContext,
        dispatch,
        resource_callbacks::{CONTEXT_CREATED, CONTEXT_DESTROY_STARTING, report_resource},
    },
    error::CudaResult,
    memory::regions::{HostRegion, RegionKind},
    state::contexts::ContextState,
};

/// Returns the context `handle`. An unregistered one, such as a green context's, is validated with the driver.
pub fn find_context(cx: &CallContext, handle: Context) -> CudaResult<&'static ContextState> {
    let cx = cx.with_worker(cx.workers.find_by_window(handle).unwrap_or(cx.worker));
    if let Some(context) = cx.worker.contexts.get(handle).filter(|context| context.has_valid_handle()) {
        return Ok(context);
    }
    let mut device = 0;
    // SAFETY: the only pointer is to a local.
    unsafe {
        cx.wait(cx.build_request(cuCtxSetCurrent { context: handle })?.with_flags(flag::UNORDERED))?;
        let mut request = cx.build_request(cuCtxGetDevice { device: (&mut device).into() })?;
        request.frame.header.context = handle;
        cx.wait(request)?;
        cx.convert_output_device((&mut device).into())?;
    }
    Ok(cx.worker.contexts.register(handle, device, false))
}

/// Like [`find_context`], but a `handle` of 0 means the thread's current context.
#[inline]
pub fn resolve_context(cx: &CallContext, handle: Context) -> CudaResult<&'static ContextState> {
    match cx.thread.current_context() {
        Some(current) if handle == 0 || handle == current.handle => Ok(current),
        None if handle == 0 => Err(Status::INVALID_CONTEXT),
        _ => find_context(cx, handle),
    }
}

/// Makes `call`, which destroys everything in `context`, and removes the client's state for those objects.
pub unsafe fn tear_down(cx: &CallContext, context: &'static ContextState, call: impl Call) -> CudaResult {
    let (worker, handle) = (cx.worker, context.handle);
    report_resource(cx, CONTEXT_DESTROY_STARTING, handle, Stream::DEFAULT);
    context.run_storage_destructors();
    // The worker must stop reading managed memory before the driver unmaps it. Other regions may be in use until then.
    let is_managed = |region: &HostRegion| region.context == handle && region.is_driver_allocated();
    for region in worker.regions.list(is_managed).iter().filter(|region| region.kind == RegionKind::Managed) {
        // Freeing releases the reservation under the account's limit. After an error, the driver frees it anyway.
        let _ = managed::free_driver_region(&cx.with_context(context), region);
    }
    worker.remove_regions(is_managed);
    let result = cx.build_request(call).and_then(|request| cx.wait(request.ignore_deferred_error()));
    context.deactivate();
    worker.streams.remove_context(handle);
    worker.events.remove_context(handle);
    worker.captures.remove_context(handle);
    worker.allocations.remove_if(|allocation| allocation.context == handle);
    worker.graphs.invalidate_all();
    worker.kernels.clear();
    worker.reply_cache.clear();
    worker.staging.remove_context(handle);
    worker.remove_regions(|region| region.context == handle);
    result
}

unsafe fn create(cx: &CallContext, call: impl Call, context: Out<Context>, device: Device) -> CudaResult {
    cx.call(outboardReleaseSpare {})?;
    nested::call(cx, call)?;
    cx.thread.push_context(cx.worker.contexts.register(context.read()?, device, false));
    report_resource(cx, CONTEXT_CREATED, context.read()?, Stream::DEFAULT);
    Ok(())
}

pub unsafe fn create_v2(cx: &CallContext, call: cuCtxCreate_v2) -> CudaResult {
    create(cx, call, call.context, call.device)
}

pub unsafe fn create_v3(cx: &CallContext, call: cuCtxCreate_v3) -> CudaResult {
    create(cx, call, call.context, call.device)
}

pub unsafe fn create_v4(cx: &CallContext, call: cuCtxCreate_v4) -> CudaResult {
    create(cx, call, call.context, call.device)
}

/// Makes `call`, which destroys the context `handle` unless the driver rejects it.
unsafe fn destroy_with(cx: &CallContext, handle: Context, call: impl Call) -> CudaResult {
    let Some(context) = cx.worker.contexts.get(handle).filter(|context| context.is_active() && !context.is_primary())
    else {
        return cx.call(call);
    };
    tear_down(cx, context, call)?;
    if cx.thread.current_context().is_some_and(|current| current.handle == handle) {
        cx.thread.pop_context();
    }
    Ok(())
}

pub unsafe fn destroy(cx: &CallContext, call: cuCtxDestroy_v2) -> CudaResult {
    destroy_with(cx, call.context, call)
}

pub unsafe fn attach(cx: &CallContext, call: cuCtxAttach) -> CudaResult {
    cx.call(call)?;
    cx.require_context()?.attach_count.fetch_add(1, Relaxed);
    Ok(())
}

pub unsafe fn detach(cx: &CallContext, call: cuCtxDetach) -> CudaResult {
    let attach_count = &resolve_context(cx, call.context)?.attach_count;
    if attach_count.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok() {
        cx.call(call)
    } else {
        destroy_with(cx, call.context, call)
    }
}

pub unsafe fn push_current(cx: &CallContext, call: cuCtxPushCurrent_v2) -> CudaResult {
    if call.context == 0 {
        return Err(Status::INVALID_VALUE);
    }
    cx.thread.push_context(resolve_context(cx, call.context)?);
    Ok(())
}

pub unsafe fn pop_current(cx: &CallContext, call: cuCtxPopCurrent_v2) -> CudaResult {
    call.context.write_if_non_null(resolve_context(cx, 0)?.handle);
    cx.thread.pop_context();
    Ok(())
}

#[inline]
pub unsafe fn set_current(cx: &CallContext, call: cuCtxSetCurrent) -> CudaResult {
    match call.context {
        0 => cx.thread.pop_context(),
        handle => cx.thread.set_current_context(resolve_context(cx, handle)?),
    }
    Ok(())
}

#[inline]
pub unsafe fn get_current(cx: &CallContext, call: cuCtxGetCurrent) -> CudaResult {
    call.context.write(cx.thread.current_context().map_or(0, |context| context.handle))
}

#[inline]
pub unsafe fn get_current_device(cx: &CallContext, call: cuCtxGetDevice) -> CudaResult {
    get_device(cx, cuCtxGetDevice_v2 { device: call.device, context: 0 })
}

#[inline]
pub unsafe fn get_device(cx: &CallContext, call: cuCtxGetDevice_v2) -> CudaResult {
    match resolve_context(cx, call.context)? {
        context if context.is_active() => call.device.write(context.device()),
        _ => cx.call(call).and_then(|()| cx.convert_output_device(call.device)),
    }
}

/// Uses the older call, which every driver has.
pub unsafe fn synchronize(cx: &CallContext, call: cuCtxSynchronize_v2) -> CudaResult {
    cx.with_context(resolve_context(cx, call.context)?).call(cuCtxSynchronize {})
}

pub unsafe fn get_limit(cx: &CallContext, call: cuCtxGetLimit) -> CudaResult {
    // The stack size cannot be cached, because a launch increases it when necessary.
    if call.limit == sys::CUlimit::CU_LIMIT_STACK_SIZE as Enum { cx.call(call) } else { dispatch::forward(cx, call) }
}

/// Routing sent the call to the peer's worker. It fails with `cross_worker_error` unless the current context is there too.
unsafe fn change_peer_access(cx: &CallContext, call: impl Call, cross_worker_error: sys::CUresult) -> CudaResult {
    match cx.thread.current_context() {
        Some(current) if current.worker_index != cx.worker.index => Err(Status(cross_worker_error as i32)),
        None if cx.worker.index != 0 => Err(Status::INVALID_CONTEXT),
        _ => cx.call(call),
    }
}

pub unsafe fn enable_peer_access(cx: &CallContext, call: cuCtxEnablePeerAccess) -> CudaResult {
    change_peer_access(cx, call, sys::CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)
}

pub unsafe fn disable_peer_access(cx: &CallContext, call: cuCtxDisablePeerAccess) -> CudaResult {
    change_peer_access(cx, call, sys::CUresult::CUDA_ERROR_PEER_ACCESS_NOT_ENABLED)
}
