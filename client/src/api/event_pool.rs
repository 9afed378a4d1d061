//! Creates events in batches, and reuses the handles of destroyed ones.

use outboard_calls::{
    Event,
    table::{cuEventCreate, cuEventDestroy_v2},
};

use crate::{call::call_context::CallContext, error::CudaResult, state::thread::SpareEvents};

/// For each thread, context and set of flags.
const MAX_SPARE_EVENTS: usize = 64;

fn with_spare_events<R>(cx: &CallContext, flags: u32, operation: impl FnOnce(&mut SpareEvents) -> R) -> CudaResult<R> {
    let (context, mut pools) = (cx.require_context()?.generation(), cx.thread.spare_events.borrow_mut());
    let index = pools.iter().position(|pool| (pool.context, pool.flags) == (context, flags)).unwrap_or_else(|| {
        pools.retain(|pool| pool.batch_size > 0 && cx.workers.find_live_context(pool.context).is_some());
        pools.push(SpareEvents { context, flags, events: Vec::new(), batch_size: 0 });
        pools.len() - 1
    });
    Ok(operation(&mut pools[index]))
}

/// Returns an event with `flags` in the call's context. Each round trip creates twice as many as the previous one.
pub fn acquire_event(cx: &CallContext, flags: u32) -> CudaResult<Event> {
    let (spare, batch_size) = with_spare_events(cx, flags, |pool| (pool.events.pop(), pool.batch_size))?;
    if let Some(event) = spare {
        return Ok(event);
    }
    let mut events = vec![Event(0); (2 * batch_size).clamp(1, MAX_SPARE_EVENTS)];
    // SAFETY: the request's only pointer is to an element of `events`.
    let build_request =
        |created: &mut Event| unsafe { cx.build_request(cuEventCreate { created: created.into(), flags }) };
    let mut requests = events.iter_mut().map(build_request).collect::<CudaResult<Vec<_>>>()?;
    let replies = cx.exchange_batch(&mut requests)?;
    requests.iter().zip(&replies).try_for_each(|(request, reply)| cx.complete(request, reply))?;
    with_spare_events(cx, flags, |pool| {
        pool.batch_size = events.len();
        pool.events.extend(&events[1..]);
        events[0]
    })
}

/// Keeps `event`, which belongs to the call's context, for reuse. Returns `false` if the thread has enough.
pub fn try_keep_event(cx: &CallContext, event: Event, flags: u32) -> bool {
    let keep = |pool: &mut SpareEvents| {
        let has_capacity = pool.batch_size > 0 && pool.events.len() < MAX_SPARE_EVENTS;
        pool.events.extend(has_capacity.then_some(event));
        has_capacity
    };
    with_spare_events(cx, flags, keep) == Ok(true)
}

/// Destroys the spare events of a thread that is exiting.
pub fn destroy_spare_events(cx: &CallContext) -> CudaResult {
    for pool in cx.thread.spare_events.take() {
        let Some(context) = cx.workers.find_live_context(pool.context) else { continue };
        let cx = cx.with_context(context);
        for event in pool.events {
            // SAFETY: the call takes no pointers.
            cx.post(unsafe { cx.build_request(cuEventDestroy_v2 { event }) }?)?;
        }
    }
    Ok(())
}
