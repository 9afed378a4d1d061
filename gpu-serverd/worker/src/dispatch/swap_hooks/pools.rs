//! Hooks that make the large allocations of stream-ordered pools movable.

use outboard_calls::table::{prelude::*, *};

use super::{
    get_swap,
    memory::{free_linear, is_movable_size},
};
use crate::{
    dispatch::hook_table::HookTable,
    driver::{self, with_relaxed_capture},
    error::CudaResult,
    services::{Services, quota::pools::get_current_pool},
};

/// The leading fields of `CUmemPoolProps`.
#[derive(Clone, Copy)]
#[repr(C)]
struct PoolProperties {
    kind: Enum,
    handle_types: Enum,
    location: Location,
    win32_attributes: usize,
    max_size: usize,
    usage: u16,
}

/// Allocates from `pool`, or from the current pool. Returns `None` if the allocation is left to the driver.
///
/// # Safety
/// `output` is null or writable.
unsafe fn allocate(
    services: &Services,
    output: Out<Address>,
    size: usize,
    pool: Option<Handle>,
    stream: Stream,
) -> Option<CudaResult> {
    if !is_movable_size(size) || output.0.is_null() || !driver::is_stream_executing(stream) {
        return None;
    }
    let pools = &get_swap(services).pools;
    let pool = with_relaxed_capture(|| match pool {
        Some(pool) => services.quota.limiter.pools.find_device(pool, 1).map(|_| pool),
        None => get_current_pool(0).ok(),
    });
    let pool = pool.filter(|&pool| !pools.is_excluded(pool))?;
    // SAFETY: guaranteed by the caller.
    Some(pools.allocate(pool, size, stream).and_then(|address| unsafe { output.write(address) }))
}

pub fn register_hooks(hooks: &mut HookTable) {
    // SAFETY: see `HookTable` for the pointers that a hook receives. Properties are read as integers.
    unsafe {
        hooks.wrap(|services, call @ cuMemAllocAsync { address, size, stream }, inner| {
            allocate(services, address, size, None, stream).unwrap_or_else(|| inner(call))
        });
        hooks.wrap(|services, call @ cuMemAllocFromPoolAsync { address, size, pool, stream }, inner| {
            allocate(services, address, size, Some(pool), stream).unwrap_or_else(|| inner(call))
        });
        hooks.wrap(|services, call @ cuMemFreeAsync { address, stream }, inner| {
            let swap = get_swap(services);
            let is_linear = swap.allocator.inventory.lock().linear.contains_key(&address);
            if !(is_linear || swap.pools.contains(address)) || !driver::is_stream_executing(stream) {
                return inner(call);
            }
            if !is_linear {
                return swap.pools.free_in_stream(address, stream);
            }
            with_relaxed_capture(|| free_linear(services, address)).unwrap_or_else(|| inner(call))
        });
        hooks.wrap(|services, call: cuMemPoolCreate, inner| {
            inner(call)?;
            let PoolProperties { handle_types, max_size, usage, .. } = In(call.properties.0.cast()).read()?;
            if (handle_types, max_size, usage) != (0, 0, 0) {
                get_swap(services).pools.exclude_pool(call.pool.read()?);
            }
            Ok(())
        });
        hooks.wrap(|services, call: cuMemPoolDestroy, inner| {
            inner(call).map(|()| get_swap(services).pools.remove_pool(call.pool))
        });
        hooks.wrap(|services, call: cuMemPoolTrimTo, inner| {
            inner(call).map(|()| get_swap(services).pools.trim_pool(call.pool, call.keep))
        });
        hooks.wrap(|services, call: cuMemPoolSetAttribute, inner| {
            inner(call)?;
            let read_value = || In(call.value.0.cast()).read().unwrap_or(0);
            get_swap(services).pools.set_attribute(call.pool, call.attribute, read_value);
            Ok(())
        });
        hooks.wrap(|services, call: cuMemPoolGetAttribute, inner| {
            inner(call)?;
            let (value, bytes) =
                (Out(call.value.0.cast::<usize>()), get_swap(services).pools.get_attribute(call.pool, call.attribute));
            bytes.map_or(Ok(()), |bytes| value.write(value.read()? + bytes))
        });
    }
}
