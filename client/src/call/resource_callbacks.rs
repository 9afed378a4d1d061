//! CUPTI's resource callbacks. The client makes those about contexts and streams, and replays a worker's about graphs.

use outboard_calls::{
    CallInfo, Out, Stream,
    activity::{GraphEvent, domain},
    table::outboardTakeGraphEvents,
    types::{Context, Handle},
};

use crate::{call::call_context::CallContext, error::CudaResult, state::subscriber::ResourceData};

// The values of `CUpti_CallbackIdResource`.
pub const CONTEXT_CREATED: u32 = 1;
pub const CONTEXT_DESTROY_STARTING: u32 = 2;
pub const STREAM_CREATED: u32 = 3;
pub const STREAM_DESTROY_STARTING: u32 = 4;
/// A graph, node or executable graph has been created or cloned.
pub const GRAPH_CALLBACKS: [u32; 5] = [9, 11, 13, 18, 20];

/// Reports the `callback_id` of a context or a stream, if the application has enabled it.
pub fn report_resource(cx: &CallContext, callback_id: u32, context: Context, stream: Stream) {
    let subscriber = &cx.workers.process.subscriber;
    if subscriber.is_enabled(domain::RESOURCE, callback_id) && !cx.thread.profile.is_in_callback.get() {
        let data = ResourceData { context, stream: stream.0, descriptor: std::ptr::null() };
        // SAFETY: that is the domain's structure.
        unsafe { subscriber.run_callback(&cx.thread.profile, domain::RESOURCE, callback_id, &data) };
    }
}

/// Makes the graph callbacks that a worker has had during the call `info` on this thread.
pub fn replay_graph_events(cx: &CallContext, info: &CallInfo) -> CudaResult {
    let subscriber = &cx.workers.process.subscriber;
    let graph_builders = [
        "cuGraphAdd",
        "cuGraphClone",
        "cuGraphCreate",
        "cuGraphInstantiate",
        "cuGraphExecUpdate",
        "cuStreamEndCapture",
    ];
    let may_have_events =
        cx.worker.captures.is_any_active() || graph_builders.iter().any(|prefix| info.symbol().starts_with(prefix));
    if !may_have_events || !GRAPH_CALLBACKS.iter().any(|&id| subscriber.is_enabled(domain::RESOURCE, id)) {
        return Ok(());
    }
    let (profile, thread) = (&cx.thread.profile, cx.worker.get_caller(cx.thread).id);
    loop {
        let mut events = [GraphEvent::default(); 16];
        // SAFETY: the output has that capacity.
        unsafe {
            cx.call(outboardTakeGraphEvents { thread, events: Out(events.as_mut_ptr()), capacity: events.len() })
        }?;
        for GraphEvent { callback_id, context, data, ids } in events {
            if callback_id == 0 {
                return Ok(());
            }
            profile.graph_ids.replace(data.into_iter().zip(ids).filter(|&(_, id): &(Handle, _)| id != 0).collect());
            let data = ResourceData { context, stream: 0, descriptor: data.as_ptr() };
            // SAFETY: that is the domain's structure.
            unsafe { subscriber.run_callback(profile, domain::RESOURCE, callback_id, &data) };
            profile.graph_ids.take();
        }
    }
}
