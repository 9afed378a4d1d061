//! Primary contexts, and green contexts, which hold a reference to one.

use std::sync::atomic::Ordering::Relaxed;

use outboard_calls::{Call, Stream, table::*, types::Device};

use crate::{
    api::context,
    call::{
        call_context::CallContext,
        resource_callbacks::{CONTEXT_CREATED, report_resource},
    },
    error::CudaResult,
    state::devices::PrimaryContextState,
};

#[inline]
fn get_primary(cx: &CallContext, device: Device) -> CudaResult<&'static PrimaryContextState> {
    Ok(&cx.workers.devices.get(device)?.primary_context)
}

/// Reads the primary context's state from the driver, after a call that may have changed it.
unsafe fn refresh_state(cx: &CallContext, device: Device) -> CudaResult {
    let (primary, mut flags, mut active) = (get_primary(cx, device)?, 0, 0);
    cx.call(cuDevicePrimaryCtxGetState { device, flags: (&mut flags).into(), active: (&mut active).into() })?;
    primary.flags.store(flags, Relaxed);
    // The worker may hold a reference of its own.
    primary.is_active.store(active != 0 && primary.reference_count.load(Relaxed) > 0, Relaxed);
    Ok(())
}

pub unsafe fn retain(cx: &CallContext, call: cuDevicePrimaryCtxRetain) -> CudaResult {
    let primary = get_primary(cx, call.device)?;
    let _lifecycle = primary.lifecycle_lock.lock();
    cx.call(call)?;
    primary.reference_count.fetch_add(1, Relaxed);
    cx.worker.contexts.register(call.context.read()?, call.device, true).activate();
    cx.call(outboardReleaseSpare {})?;
    let was_active = primary.is_active.load(Relaxed);
    refresh_state(cx, call.device)?;
    if !was_active {
        report_resource(cx, CONTEXT_CREATED, call.context.read()?, Stream::DEFAULT);
    }
    Ok(())
}

/// Makes `call`, which resets the primary context if `is_reset` and otherwise releases one reference to it.
unsafe fn release_or_reset(cx: &CallContext, call: impl Call, device: Device, is_reset: bool) -> CudaResult {
    let primary = get_primary(cx, device)?;
    let _lifecycle = primary.lifecycle_lock.lock();
    cx.call(outboardReleaseSpare {})?;
    let context = cx.worker.contexts.find_active(|context| context.is_primary() && context.device() == device);
    match context.filter(|_| is_reset || primary.reference_count.load(Relaxed) <= 1) {
        Some(active) => context::tear_down(cx, active, call)?,
        None => cx.wait(cx.build_request(call)?.ignore_deferred_error())?,
    }
    if !is_reset {
        primary.reference_count.store(primary.reference_count.load(Relaxed).saturating_sub(1), Relaxed);
    }
    refresh_state(cx, device)
}

pub unsafe fn release(cx: &CallContext, call: cuDevicePrimaryCtxRelease_v2) -> CudaResult {
    release_or_reset(cx, call, call.device, false)
}

pub unsafe fn reset(cx: &CallContext, call: cuDevicePrimaryCtxReset_v2) -> CudaResult {
    release_or_reset(cx, call, call.device, true)
}

/// This version also releases every reference.
pub unsafe fn reset_v1(cx: &CallContext, cuDevicePrimaryCtxReset { device }: cuDevicePrimaryCtxReset) -> CudaResult {
    reset(cx, cuDevicePrimaryCtxReset_v2 { device })?;
    (0..get_primary(cx, device)?.reference_count.load(Relaxed))
        .try_for_each(|_| release(cx, cuDevicePrimaryCtxRelease_v2 { device }))
}

/// This version fails for an active context, so the worker's own reference is released first.
pub unsafe fn set_flags_v1(cx: &CallContext, call: cuDevicePrimaryCtxSetFlags) -> CudaResult {
    cx.call(outboardReleaseSpare {})?;
    cx.call(call)?;
    refresh_state(cx, call.device)
}

pub unsafe fn set_flags(cx: &CallContext, call: cuDevicePrimaryCtxSetFlags_v2) -> CudaResult {
    cx.call(call)?;
    refresh_state(cx, call.device)
}

#[inline]
pub unsafe fn get_state(cx: &CallContext, call: cuDevicePrimaryCtxGetState) -> CudaResult {
    let primary = get_primary(cx, call.device)?;
    call.flags.write(primary.flags.load(Relaxed))?;
    call.active.write(primary.is_active.load(Relaxed).into())
}

pub unsafe fn create_green_context(cx: &CallContext, call: cuGreenCtxCreate) -> CudaResult {
    // The extra reference keeps the application's last release from being mistaken for the primary context's end.
    retain(cx, cuDevicePrimaryCtxRetain { context: (&mut 0).into(), device: call.device })?;
    cx.call(call).inspect_err(|_| _ = release(cx, cuDevicePrimaryCtxRelease_v2 { device: call.device }))
}

pub unsafe fn destroy_green_context(cx: &CallContext, call: cuGreenCtxDestroy) -> CudaResult {
    let green = context::find_context(cx, cx.query(|context| cuCtxFromGreenCtx { context, green: call.green })?)?;
    // Its allocations belong to the primary context, so they stay registered.
    green.run_storage_destructors();
    cx.call(call)?;
    green.deactivate();
    cx.worker.reply_cache.clear();
    release(cx, cuDevicePrimaryCtxRelease_v2 { device: green.device() })
}
