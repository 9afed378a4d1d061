//! Queues callbacks on streams and in graphs.

use outboard_calls::{
    Call, Status, Stream, sys,
    table::{cuGraphRetainUserObject, cuLaunchHostFunc, cuStreamAddCallback, cuUserObjectCreate},
    types::{Handle, HostNode},
};

use crate::{
    call::{call_context::CallContext, capture_state},
    callbacks::registry::{Callback, CallbackLifetime, OriginalParams},
    error::CudaResult,
};

/// Registers `callback`, and makes the call that `make_call` builds for its id. The call is posted if
/// `has_valid_arguments`. A persistent callback is kept for as long as the graph that its stream is being captured into.
pub unsafe fn submit_callback<C: Call>(
    cx: &CallContext,
    callback: Callback,
    has_valid_arguments: bool,
    make_call: impl FnOnce(usize) -> C,
) -> CudaResult {
    let lifetime = callback.lifetime;
    let registration = cx.worker.callbacks.register(callback);
    let request = cx.build_request(make_call(registration.id))?;
    let stream = request.stream();
    cx.post_if(request, has_valid_arguments)?;
    if lifetime == CallbackLifetime::Persistent {
        return attach_to_capture(cx, stream, registration);
    }
    registration.detach();
    Ok(())
}

/// Returns the lifetime of a host function that is queued on `stream` now.
pub fn get_callback_lifetime(cx: &CallContext, stream: Stream) -> CudaResult<CallbackLifetime> {
    Ok(if capture_state::is_capturing(cx, stream)? { CallbackLifetime::Persistent } else { CallbackLifetime::Once })
}

/// Runs `action` when `stream` reaches this point, or at each launch if the stream is being captured.
pub fn enqueue_action(
    cx: &CallContext,
    stream: Stream,
    writes_host_memory: bool,
    action: impl Fn() + Send + Sync + 'static,
) -> CudaResult {
    let callback = cx.worker.create_callback(get_callback_lifetime(cx, stream)?, writes_host_memory, move |_| action());
    let function = cx.worker.trampolines.host_function;
    // SAFETY: the call takes no pointers into this process.
    unsafe { submit_callback(cx, callback, true, |data| cuLaunchHostFunc { stream, function, data }) }
}

/// Like [`enqueue_action`], for a stream that is not being captured. `action` also runs after a GPU fault or the loss of
/// the connection, and receives that error. It may run twice if the connection is lost while it runs.
pub fn enqueue_status_action(
    cx: &CallContext,
    stream: Stream,
    action: impl Fn(Status) + Send + Sync + 'static,
) -> CudaResult {
    let callback = cx.worker.create_callback(CallbackLifetime::OnceOrOnDisconnect, false, action);
    let function = cx.worker.trampolines.stream_callback;
    // SAFETY: the call takes no pointers into this process.
    unsafe { submit_callback(cx, callback, true, |data| cuStreamAddCallback { stream, function, data, flags: 0 }) }
}

/// Keeps `value` until the driver has destroyed `graph`, its clones, and every executable graph made from them.
pub fn attach_to_graph(cx: &CallContext, graph: Handle, value: impl Send + Sync + 'static) -> CudaResult {
    let destructor = cx.worker.create_callback(CallbackLifetime::Once, false, move |_| _ = &value);
    let (mut object, destroy) = (0, cx.worker.trampolines.host_function);
    // SAFETY: the only pointer is to a local.
    unsafe {
        let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        submit_callback(cx, destructor, false, |data| cuUserObjectCreate {
            object: (&mut object).into(),
            data,
            destroy,
            count: 1,
            flags,
        })?;
        let flags = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        cx.call(cuGraphRetainUserObject { graph, object, count: 1, flags })
    }
}

/// Like [`attach_to_graph`], for the graph into which `stream` is being captured.
pub fn attach_to_capture(cx: &CallContext, stream: Stream, value: impl Send + Sync + 'static) -> CudaResult {
    attach_to_graph(cx, capture_state::get_capture_graph(cx, stream)?, value)
}

/// Returns the parameters of a host node that runs `action`. They are valid for as long as `graph` needs them.
pub fn create_internal_host_node(
    cx: &CallContext,
    graph: Handle,
    original_params: OriginalParams,
    action: impl Fn() + Send + Sync + 'static,
) -> CudaResult<HostNode> {
    let callback = cx.worker.create_callback(CallbackLifetime::Persistent, true, move |_| action());
    let registration = cx.worker.callbacks.register(Callback { original_params, ..callback });
    let data = registration.id;
    attach_to_graph(cx, graph, registration)?;
    Ok(HostNode { function: cx.worker.trampolines.host_function, data })
}

/// Wraps the application's host function `node` in a callback.
///
/// # Safety
/// `node.function` can be called with `node.data`, on any thread, for as long as the callback is registered.
pub unsafe fn wrap_host_function(
    cx: &CallContext,
    node: HostNode,
    lifetime: CallbackLifetime,
    writes_host_memory: bool,
) -> CudaResult<Callback> {
    let (function, data) = (node.function.ok_or(Status::INVALID_VALUE)?, node.data);
    let callback = cx.worker.create_callback(lifetime, writes_host_memory, move |_| function(data));
    Ok(Callback { original_params: OriginalParams::HostNode(node), ..callback })
}
