//! The application's host functions, stream callbacks and user object destructors.

use outboard_calls::{
    Status, slot,
    table::{cuLaunchHostFunc, cuLaunchHostFunc_v2, cuStreamAddCallback, cuUserObjectCreate},
    types::HostNode,
    wire::{NON_BLOCKING_CALLBACK_BIT, flag},
};

use crate::{
    call::{call_context::CallContext, stream_actions},
    callbacks::registry::CallbackLifetime,
    error::CudaResult,
};

pub unsafe fn launch_host_function(cx: &CallContext, call: cuLaunchHostFunc) -> CudaResult {
    let (worker, node) = (cx.worker, HostNode { function: call.function, data: call.data });
    let lifetime = stream_actions::get_callback_lifetime(cx, call.stream)?;
    let callback = stream_actions::wrap_host_function(cx, node, lifetime, true)?;
    let (stream, function) = (cx.resolve_stream(call.stream)?, worker.trampolines.host_function);
    let mut request = cx.build_request(cuLaunchHostFunc { stream, function, data: 0 })?;
    if lifetime == CallbackLifetime::Persistent
        || !request.frame.header.has_flag(flag::NON_BLOCKING)
        || !cx.can_post(&request)
    {
        drop(request);
        return stream_actions::submit_callback(cx, callback, true, |data| cuLaunchHostFunc { stream, function, data });
    }
    let registration = worker.callbacks.register(callback);
    worker.barriers.append(cx.require_context()?, stream, registration.id, |is_non_blocking| {
        let data = registration.id | if is_non_blocking { NON_BLOCKING_CALLBACK_BIT } else { 0 };
        request.frame.set(slot!(cuLaunchHostFunc, data), data);
        cx.post(request)
    })?;
    registration.detach();
    Ok(())
}

/// `wait_mode` selects whether the driver's thread blocks or spins until the function is due, which has no other effect.
pub unsafe fn launch_host_function_v2(cx: &CallContext, call: cuLaunchHostFunc_v2) -> CudaResult {
    const MAX_WAIT_MODE: u32 = 1;
    let cuLaunchHostFunc_v2 { stream, function, data, wait_mode: ..=MAX_WAIT_MODE } = call else {
        return Err(Status::INVALID_VALUE);
    };
    launch_host_function(cx, cuLaunchHostFunc { stream, function, data })
}

pub unsafe fn add_stream_callback(cx: &CallContext, call: cuStreamAddCallback) -> CudaResult {
    let (user_function, function) =
        (call.function.ok_or(Status::INVALID_VALUE)?, cx.worker.trampolines.stream_callback);
    let callback = cx
        .worker
        .create_callback(CallbackLifetime::Once, true, move |status| user_function(call.stream, status, call.data));
    stream_actions::submit_callback(cx, callback, call.flags == 0, |data| cuStreamAddCallback {
        function,
        data,
        ..call
    })
}

pub unsafe fn create_user_object(cx: &CallContext, call: cuUserObjectCreate) -> CudaResult {
    let (destructor, destroy) =
        (HostNode { function: call.destroy, data: call.data }, cx.worker.trampolines.host_function);
    let callback = stream_actions::wrap_host_function(cx, destructor, CallbackLifetime::Once, false)?;
    stream_actions::submit_callback(cx, callback, false, |data| cuUserObjectCreate { destroy, data, ..call })
}
