//! Pools and virtual memory that are located in host memory. They are the worker's, and have a coherent copy here.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use outboard_calls::{
    Call, In, Out, Stream, sys,
    table::{cuMemAllocFromPoolAsync, cuMemCreate},
    types::{Address, Enum, Handle, Location},
};
use rangemap::RangeSet;

use crate::{
    api::managed,
    call::{call_context::CallContext, capture_state, localize},
    error::CudaResult,
    memory::regions::{HostRegion, RegionKind},
};

/// Makes `call`, which returns in `pool` a pool for allocations of `kind` at `location`.
pub unsafe fn get_pool(
    cx: &CallContext,
    call: impl Call,
    kind: Enum,
    location: In<Location>,
    pool: Out<Handle>,
) -> CudaResult {
    if kind == sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_MANAGED as Enum {
        return Err(cx.report_unsupported("a pool of managed memory", "use cuMemAllocManaged instead"));
    }
    cx.call(call)?;
    if localize::is_host_location(location.read()?.kind) {
        cx.worker.host_pools.write().insert(pool.read()?);
    }
    Ok(())
}

/// NCCL tests this call, and shares its buffers through the client's own memory if it fails.
pub unsafe fn create_physical_memory(cx: &CallContext, call: cuMemCreate) -> CudaResult {
    if cx.workers.spans_servers && !call.properties.0.is_null() {
        let properties = call.properties.0;
        let location = (&raw const (*properties).location).cast::<Location>().read();
        if localize::is_host_location(location.kind) && (*properties).requestedHandleTypes.0 != 0 {
            return Err(cx.report_unsupported(
                "shareable host memory from cuMemCreate",
                "the leases are on several servers, which cannot import each other's",
            ));
        }
    }
    cx.call(call)
}

pub unsafe fn allocate_from_pool(cx: &CallContext, call: cuMemAllocFromPoolAsync) -> CudaResult {
    if capture_state::is_capturing(cx, call.stream)? {
        return Err(
            cx.report_unsupported("capturing an allocation from a pool in host memory", "allocate before the capture")
        );
    }
    cx.call(call)?;
    let start = call.address.read()?;
    if call.size == 0 {
        Ok(())
    } else {
        managed::add_driver_region(cx, RegionKind::DriverHost, start..start + call.size)
    }
}

/// Removes this process's copy of the allocation at `address`, if it has one, before it is freed in `stream`.
pub fn prepare_free(cx: &CallContext, address: Address, stream: Stream) -> CudaResult {
    let Some(region) = cx.worker.regions.get_by_start(address).filter(|region| region.kind == RegionKind::DriverHost)
    else {
        return Ok(());
    };
    // A host function that precedes the free may still access the memory.
    if cx.worker.memory.transfers().host_dependency_count.load(Relaxed) > 0 {
        cx.synchronize_stream(stream)?;
    }
    cx.worker.remove_region(&region)
}

fn list_regions(cx: &CallContext, addresses: &Range<usize>) -> Vec<HostRegion> {
    if cx.worker.regions.find_overlapping(addresses.clone()).is_none() {
        return Vec::new();
    }
    let overlaps = |region: &HostRegion| region.local < addresses.end && addresses.start < region.local_range().end;
    cx.worker.regions.list(|region| region.kind == RegionKind::DriverHost && overlaps(region))
}

/// # Safety
/// The worker's CPU can access `addresses`.
pub unsafe fn grant_cpu_access(cx: &CallContext, addresses: Range<usize>) -> CudaResult {
    let accessible: RangeSet<_> = list_regions(cx, &addresses).iter().map(HostRegion::local_range).collect();
    accessible.gaps(&addresses).try_for_each(|gap| managed::add_driver_region(cx, RegionKind::DriverHost, gap))
}

/// Removes this process's copy of `addresses`, before the worker's CPU loses access to them.
pub fn revoke_cpu_access(cx: &CallContext, addresses: Range<usize>) -> CudaResult {
    for region in list_regions(cx, &addresses) {
        cx.worker.remove_region(&region)?;
        let remainders = [region.local..addresses.start, addresses.end..region.local_range().end];
        for remainder in remainders.into_iter().filter(|remainder| !remainder.is_empty()) {
            // SAFETY: the remainder was part of the region.
            unsafe { managed::add_driver_region(cx, RegionKind::DriverHost, remainder) }?;
        }
    }
    Ok(())
}
