//! Events. The client answers a query itself if it knows the state of the event's last record.

use std::time::Duration;

use outboard_calls::{Call, Event, Out, Status, sys::CUevent_flags::CU_EVENT_INTERPROCESS, table::*};

use crate::{
    api::event_pool,
    call::call_context::CallContext,
    error::CudaResult,
    rpc::{reply_cache::CacheScope, request::Request},
    state::events::{EventState, Progress},
};

/// A local GPU takes longer than this to complete a record, even on an idle stream.
const MIN_RECORD_LATENCY: Duration = Duration::from_micros(2);

/// Returns the state of `event`, if the client has seen all its records and only they determine a query's result.
#[inline]
pub fn get_tracked_state(cx: &CallContext, event: Event) -> Option<EventState> {
    let context = cx.context().filter(|context| context.is_healthy() && !cx.worker.graphs.has_untracked_events())?;
    cx.worker
        .events
        .get(event)
        .filter(|state| state.context == context.handle && !state.is_interprocess && !state.may_be_captured)
}

/// Like [`get_tracked_state`], for a call that a capture can make fail.
#[inline]
fn get_queryable_state(cx: &CallContext, event: Event) -> Option<EventState> {
    get_tracked_state(cx, event).filter(|_| !cx.worker.captures.is_any_active())
}

pub unsafe fn create(cx: &CallContext, call: cuEventCreate) -> CudaResult {
    let is_interprocess = call.flags & CU_EVENT_INTERPROCESS as u32 != 0;
    if is_interprocess || call.created.0.is_null() || !cx.context().is_some_and(|context| context.is_healthy()) {
        cx.call(call)?;
    } else {
        call.created.write(event_pool::acquire_event(cx, call.flags)?)?;
    }
    cx.worker.events.insert(call.created.read()?, cx.require_context()?.handle, call.flags, is_interprocess);
    Ok(())
}

pub unsafe fn open_ipc_handle(cx: &CallContext, call: cuIpcOpenEventHandle) -> CudaResult {
    // Another process determines when the event completes, so the dependency is permanent.
    std::mem::forget(cx.worker.coherence.add_host_dependency());
    cx.call(call)?;
    cx.worker.events.insert(call.opened.read()?, cx.require_context()?.handle, 0, true);
    Ok(())
}

pub unsafe fn destroy(cx: &CallContext, call: cuEventDestroy_v2) -> CudaResult {
    let (request, tracked) = (cx.build_request(call)?, get_tracked_state(cx, call.event));
    let is_registered = cx.worker.events.remove(call.event).is_some();
    if is_registered && tracked.is_some_and(|state| event_pool::try_keep_event(cx, call.event, state.flags)) {
        return Ok(());
    }
    cx.post_if(request, is_registered)
}

#[inline]
unsafe fn record_with(cx: &CallContext, call: impl Call, event: Event, has_default_flags: bool) -> CudaResult {
    let (worker, request) = (cx.worker, cx.build_request(call)?);
    let may_be_captured = worker.captures.is_any_active();
    // `build_request` has validated any other handle.
    cx.post_if(request, has_default_flags && event.0 != 0)?;
    worker.events.mark_recorded(event, may_be_captured, worker.request_counts.total());
    Ok(())
}

pub unsafe fn record(cx: &CallContext, call: cuEventRecord) -> CudaResult {
    record_with(cx, call, call.event, true)
}

pub unsafe fn record_with_flags(cx: &CallContext, call: cuEventRecordWithFlags) -> CudaResult {
    if call.flags != 0 {
        cx.worker.graphs.mark_event_or_alloc_node();
    }
    record_with(cx, call, call.event, call.flags == 0)
}

/// Handles a call that records an event in all streams of a context, or makes them wait for one.
pub unsafe fn use_in_context(cx: &CallContext, call: impl Call) -> CudaResult {
    cx.worker.graphs.mark_untracked_event();
    // Waiting for an event can add every stream of a context to a capture.
    cx.call(call).inspect(|()| cx.worker.reply_cache.invalidate(CacheScope::Captures))
}

/// Waits for `request`. In the same round trip, measures the intervals that the application measured after earlier records.
unsafe fn wait_and_measure_timers(cx: &CallContext, request: Request) -> CudaResult {
    let timers = cx.worker.events.take_pending_timers(cx.context_handle());
    let (mut intervals, mut requests) = (vec![0.0; timers.len()], vec![request]);
    for ([start, end], milliseconds) in timers.iter().zip(&mut intervals) {
        requests.push(cx.build_request(cuEventElapsedTime {
            milliseconds: milliseconds.into(),
            start: start.event.0,
            end: end.event.0,
        })?);
    }
    let replies = cx.exchange_batch(&mut requests)?;
    let results: Vec<_> = requests.iter().zip(&replies).map(|(request, reply)| cx.complete(request, reply)).collect();
    for ((&[start, end], milliseconds), result) in timers.iter().zip(intervals).zip(&results[1..]) {
        if result.is_ok() {
            cx.worker.events.set_elapsed_time(start, end, milliseconds);
        }
    }
    results[0]
}

pub unsafe fn query(cx: &CallContext, call: cuEventQuery) -> CudaResult {
    let Some(state) = get_queryable_state(cx, call.event) else { return cx.call(call) };
    match state.progress {
        Progress::Unrecorded | Progress::Complete => cx.worker.session.check_connected(),
        Progress::Recorded { time, request_count }
            if request_count == cx.worker.request_counts.total() && time.elapsed() < MIN_RECORD_LATENCY =>
        {
            Err(Status::NOT_READY)
        }
        Progress::Recorded { .. } => cx.call(call).map(|()| cx.worker.events.mark_complete(state.record)),
    }
}

pub unsafe fn synchronize(cx: &CallContext, call: cuEventSynchronize) -> CudaResult {
    match get_queryable_state(cx, call.event) {
        Some(EventState { progress: Progress::Recorded { .. }, record, .. }) => {
            wait_and_measure_timers(cx, cx.build_request(call)?).map(|()| cx.worker.events.mark_complete(record))
        }
        Some(_) => cx.worker.session.check_connected(),
        None => cx.call(call),
    }
}

/// Makes `call`, which writes the `milliseconds` between two `events`, unless that interval is known.
unsafe fn measure_interval(
    cx: &CallContext,
    call: impl Call,
    milliseconds: Out<f32>,
    events: [usize; 2],
) -> CudaResult {
    let states = events.map(|event| get_tracked_state(cx, Event(event)).filter(|_| !milliseconds.0.is_null()));
    if states.iter().flatten().any(|state| state.progress == Progress::Unrecorded) {
        return Err(Status::INVALID_HANDLE);
    }
    let ([Some(start), Some(end)], false) = (states, cx.worker.captures.is_any_active()) else { return cx.call(call) };
    if let Some(known) = cx.worker.events.get_elapsed_time(start.record, end.record) {
        return milliseconds.write(known);
    }
    wait_and_measure_timers(cx, cx.build_request(call)?)?;
    cx.worker.events.set_elapsed_time(start.record, end.record, milliseconds.read()?);
    Ok(())
}

pub unsafe fn get_elapsed_time(cx: &CallContext, call: cuEventElapsedTime) -> CudaResult {
    measure_interval(cx, call, call.milliseconds, [call.start, call.end])
}

pub unsafe fn get_elapsed_time_v2(cx: &CallContext, call: cuEventElapsedTime_v2) -> CudaResult {
    measure_interval(cx, call, call.milliseconds, [call.start, call.end])
}
