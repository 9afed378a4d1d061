//! The stream-ordered allocator.

use outboard_calls::{
    Call, In, Out, Stream,
    table::*,
    types::{Address, Enum, Handle},
};

use crate::{
    api::{device_memory, host_location},
    call::{call_context::CallContext, capture_state, dispatch},
    error::CudaResult,
    multi_worker::cross_worker::{self, CopyRoute},
    rpc::reply_cache::CacheScope,
    state::{
        allocations::{Allocation, AllocationKind},
        freed_blocks::FreedBlock,
    },
};

/// Makes `call`, which allocates `size` bytes from `pool` and writes their `address`, unless a freed block can be reused.
unsafe fn allocate_in_stream(
    cx: &CallContext,
    call: impl Call,
    pool: Handle,
    address: Out<Address>,
    size: usize,
) -> CudaResult {
    let (worker, request) = (cx.worker, cx.build_request(call)?);
    // A stream of another context may have another device, and so another current pool.
    let (stream, pool) = (request.stream(), if request.has_valid_handles { pool } else { 0 });
    let may_reuse = !address.0.is_null() && cx.can_skip_validation(&request);
    match may_reuse.then(|| worker.freed_blocks.take(cx.context_handle(), stream.0, pool, size)).flatten() {
        Some(reused) => address.write(reused)?,
        None => cx.wait(request)?,
    }
    if capture_state::is_capturing(cx, stream)? {
        // The memory exists only while the graph runs.
        worker.graphs.mark_event_or_alloc_node();
        return worker.reserve_device_addresses(address.read()?, size);
    }
    device_memory::register_allocation(cx, address.read()?, size, AllocationKind::Pool(pool))
}

pub unsafe fn allocate(cx: &CallContext, call: cuMemAllocAsync) -> CudaResult {
    let device = cx.context().filter(|_| !cx.worker.captures.is_any_active()).map(|context| context.device());
    let pool = device.and_then(|device| dispatch::query_cached(cx, |pool| cuDeviceGetMemPool { pool, device }).ok());
    allocate_in_stream(cx, call, pool.unwrap_or(0), call.address, call.size)
}

pub unsafe fn allocate_from_pool(cx: &CallContext, call: cuMemAllocFromPoolAsync) -> CudaResult {
    if cx.worker.host_pools.read().contains(&call.pool) {
        return host_location::allocate_from_pool(cx, call);
    }
    allocate_in_stream(cx, call, call.pool, call.address, call.size)
}

pub unsafe fn free(cx: &CallContext, call: cuMemFreeAsync) -> CudaResult {
    if cx.workers.needs_routing {
        let stream = cx.resolve_stream(call.stream)?;
        if let CopyRoute::Foreign(context) = cross_worker::select_copy_route(cx, stream, [call.address, 0])? {
            return cross_worker::run_in_context(cx, stream, context, |cx, stream| {
                free_in_stream(cx, call.address, stream)
            });
        }
    }
    free_in_stream(cx, call.address, call.stream)
}

unsafe fn free_in_stream(cx: &CallContext, address: Address, stream: Stream) -> CudaResult {
    let removed = cx.worker.allocations.remove(address);
    if removed.is_none() {
        host_location::prepare_free(cx, address, stream)?;
    }
    let request = cx.build_request(cuMemFreeAsync { address, stream })?;
    let is_from_pool = matches!(removed, Some((Allocation { kind: AllocationKind::Pool(_), .. }, _)));
    if let Some((Allocation { kind: AllocationKind::Pool(pool @ 1..), context, .. }, len)) = removed
        && context == cx.context_handle()
        && cx.can_post(&request)
        && cx.worker.freed_blocks.try_insert(FreedBlock { address, len, pool, header: request.frame.header })
    {
        return Ok(());
    }
    cx.worker.reply_cache.invalidate(CacheScope::Memory(address));
    cx.post_if(request, is_from_pool)
}

pub unsafe fn create(cx: &CallContext, call: cuMemPoolCreate) -> CudaResult {
    call.properties.slice(1)?;
    let properties = call.properties.0;
    let (kind, location) =
        ((&raw const (*properties).allocType).cast::<Enum>().read(), (&raw mut (*properties).location).cast());
    host_location::get_pool(cx, call, kind, In(location), call.pool)
}

pub unsafe fn destroy(cx: &CallContext, call: cuMemPoolDestroy) -> CudaResult {
    cx.call(call)?;
    cx.worker.host_pools.write().remove(&call.pool);
    // The driver may give the handle to a new pool while the old one's allocations remain.
    cx.worker.allocations.remove_if(|allocation| allocation.kind == AllocationKind::Pool(call.pool));
    Ok(())
}

pub unsafe fn get_default(cx: &CallContext, call: cuMemGetDefaultMemPool) -> CudaResult {
    host_location::get_pool(cx, call, call.kind, call.location, call.pool)
}

pub unsafe fn get_current(cx: &CallContext, call: cuMemGetMemPool) -> CudaResult {
    host_location::get_pool(cx, call, call.kind, call.location, call.pool)
}
