//! Device memory. The application gets the worker's real addresses, which are kept unused in this process.

use outboard_calls::{
    Out, sys,
    table::*,
    types::{Address, Enum},
};

use crate::{
    api::{host_location, managed, pinned},
    call::{call_context::CallContext, localize},
    error::CudaResult,
    memory::regions::RegionKind,
    rpc::reply_cache::CacheScope,
    state::allocations::AllocationKind,
};

/// Records `len` bytes at `address` as an allocation in the call's context.
pub fn register_allocation(cx: &CallContext, address: Address, len: usize, kind: AllocationKind) -> CudaResult {
    if len > 0 {
        cx.worker.reserve_device_addresses(address, len)?;
        cx.worker.allocations.insert(address..address + len, cx.context_handle(), kind);
    }
    Ok(())
}

/// Removes the allocation at `address`. This must precede the driver call, after which another thread can get the address.
pub fn unregister_allocation(cx: &CallContext, address: Address) {
    cx.worker.allocations.remove(address);
    cx.worker.reply_cache.invalidate(CacheScope::Memory(address));
}

pub unsafe fn allocate(cx: &CallContext, call: cuMemAlloc_v2) -> CudaResult {
    cx.call(call)?;
    register_allocation(cx, call.address.read()?, call.size, AllocationKind::Plain)
}

pub unsafe fn allocate_pitched(cx: &CallContext, call: cuMemAllocPitch_v2) -> CudaResult {
    cx.call(call)?;
    register_allocation(cx, call.address.read()?, call.pitch.read()? * call.height, AllocationKind::Plain)
}

pub unsafe fn free(cx: &CallContext, call: cuMemFree_v2) -> CudaResult {
    match cx.worker.regions.get_by_start(call.address) {
        Some(region) if region.kind == RegionKind::EmulatedManaged => {
            return pinned::free_region(cx, call.address, region.kind);
        }
        Some(region) if [RegionKind::Managed, RegionKind::DriverHost].contains(&region.kind) => {
            return managed::free_driver_region(cx, &region);
        }
        _ => {}
    }
    unregister_allocation(cx, call.address);
    cx.call(call)
}

pub unsafe fn get_physical_properties(cx: &CallContext, call: cuMemGetAllocationPropertiesFromHandle) -> CudaResult {
    cx.call(call)?;
    cx.convert_output_location(Out((&raw mut (*call.properties.0).location).cast()))
}

pub unsafe fn reserve_addresses(cx: &CallContext, call: cuMemAddressReserve) -> CudaResult {
    cx.call(call)?;
    cx.worker.reserve_device_addresses(call.address.read()?, call.size)
}

pub unsafe fn unmap(cx: &CallContext, call: cuMemUnmap) -> CudaResult {
    host_location::revoke_cpu_access(cx, call.address..call.address.saturating_add(call.size))?;
    cx.worker.allocations.remove_mapped(call.address, call.size);
    cx.call(call)
}

pub unsafe fn set_access(cx: &CallContext, call: cuMemSetAccess) -> CudaResult {
    let addresses = call.address..call.address.saturating_add(call.size);
    let cpu_access = call.access.slice(call.count)?.iter().rfind(|[kind, ..]| localize::is_host_location(*kind));
    let is_cpu_accessible =
        cpu_access.map(|&[.., flags]| flags != sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE as Enum);
    if is_cpu_accessible == Some(false) {
        host_location::revoke_cpu_access(cx, addresses.clone())?;
    }
    set_device_access(cx, call)?;
    if is_cpu_accessible == Some(true) {
        host_location::grant_cpu_access(cx, addresses.clone())?;
    }
    if cx.worker.regions.find_overlapping(addresses).is_some() {
        // Copies treat it as host memory.
        cx.worker.allocations.remove_mapped(call.address, call.size);
    }
    Ok(())
}

/// Mapped memory is registered only while the context's device can both read and write it.
unsafe fn set_device_access(cx: &CallContext, call: cuMemSetAccess) -> CudaResult {
    let mut is_read_write = false;
    if let Ok(context) = cx.require_context() {
        let own_location = [localize::LOCATION_DEVICE, context.device().cast_unsigned()];
        let Some(&[.., flags]) = call.access.slice(call.count)?.iter().rfind(|access| access[..2] == own_location)
        else {
            return cx.call(call);
        };
        is_read_write = flags == sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as Enum;
    }
    cx.worker.allocations.remove_mapped(call.address, call.size);
    cx.call(call)?;
    if is_read_write { register_allocation(cx, call.address, call.size, AllocationKind::Mapped) } else { Ok(()) }
}
