//! Managed memory. It is real managed memory in the worker if it fits on the GPU and this process can page. Otherwise
//! it is pinned host memory that never migrates. Advice and prefetches are recorded here, so that both report the same.

use std::ops::Range;

use outboard_calls::{
    Out, Raw, Status,
    sys::{CUmem_advise::*, CUmem_range_attribute::*, CUmemAttach_flags::*, CUmemLocationType::*},
    table::*,
    types::{Address, Device, Enum, Location},
};

use crate::{
    api::pinned,
    call::{call_context::CallContext, localize},
    error::CudaResult,
    memory::{
        hints::PageHints,
        regions::{HostRegion, RegionKind},
    },
};

const DEVICE_CPU: Device = -1;
const DEVICE_INVALID: Device = -2;

fn to_location(device: Device) -> Location {
    Location {
        kind: if device == DEVICE_CPU { CU_MEM_LOCATION_TYPE_HOST } else { CU_MEM_LOCATION_TYPE_DEVICE } as Enum,
        id: device,
    }
}

fn to_device(location: Location) -> Device {
    match location.kind {
        0 => DEVICE_INVALID,
        localize::LOCATION_DEVICE => location.id,
        _ => DEVICE_CPU,
    }
}

fn validate_location(cx: &CallContext, location: Location) -> CudaResult {
    match location.kind {
        localize::LOCATION_DEVICE => cx.workers.devices.get(location.id).map(drop),
        kind if localize::is_host_location(kind) => Ok(()),
        _ => Err(Status::INVALID_VALUE),
    }
}

fn update_hints(cx: &CallContext, address: Address, size: usize, change: impl Fn(&mut PageHints)) -> CudaResult {
    cx.worker.regions.with_hints(address, size, |hints| hints.update(address..address + size, change))
}

pub unsafe fn allocate(cx: &CallContext, call: cuMemAllocManaged) -> CudaResult {
    cx.require_context()?;
    if call.size == 0
        || call.address.0.is_null()
        || ![CU_MEM_ATTACH_GLOBAL as u32, CU_MEM_ATTACH_HOST as u32].contains(&call.flags)
    {
        return Err(Status::INVALID_VALUE);
    }
    if cx.worker.memory.start_cache()? {
        match cx.query(|address| cuMemAllocManaged { address, ..call }) {
            Ok(start) => {
                add_driver_region(cx, RegionKind::Managed, start..start + call.size)?;
                return call.address.write(start);
            }
            Err(Status::OUT_OF_MEMORY) => {
                log::info!("{} bytes of managed memory do not fit on the GPU, and stay in host memory", call.size)
            }
            Err(status) => return Err(status),
        }
    }
    call.address.write(pinned::allocate_region(cx, RegionKind::EmulatedManaged, call.size, 0, true)?)
}

/// Gives memory of `kind` that the driver has allocated at `addresses` a copy at the same addresses in this process.
///
/// # Safety
/// The worker's CPU can access the memory, which has no region yet.
pub unsafe fn add_driver_region(cx: &CallContext, kind: RegionKind, addresses: Range<usize>) -> CudaResult {
    cx.worker.reserve_device_addresses(addresses.start, addresses.len())?;
    // Pools and virtual memory outlive contexts.
    let context = if kind == RegionKind::DriverHost { 0 } else { cx.context_handle() };
    cx.worker.memory.add_region(HostRegion::new(kind, addresses, context), Vec::new())
}

/// Frees memory that the driver allocated. The worker must stop reading it first, and so all work must end before that.
pub unsafe fn free_driver_region(cx: &CallContext, region: &HostRegion) -> CudaResult {
    cx.synchronize_context()
        .or_else(|status| if status.is_sticky() || cx.context().is_none() { Ok(()) } else { Err(status) })?;
    cx.worker.remove_region(region)?;
    cx.wait(cx.build_request(cuMemFree_v2 { address: region.local })?.without_pointer_scan())
}

/// Returns `location` for the worker, if the driver has real managed memory at `address` and can move it there.
fn localize_for_driver(cx: &CallContext, address: Address, location: Location) -> Option<Location> {
    cx.worker.regions.get(address).filter(HostRegion::is_driver_allocated)?;
    if location.kind != localize::LOCATION_DEVICE {
        return Some(location);
    }
    let id = cx.workers.devices.to_local_ordinal(cx.worker.index, location.id);
    (0..cx.worker.device_count).contains(&id).then_some(Location { id, ..location })
}

pub unsafe fn prefetch(cx: &CallContext, call: cuMemPrefetchAsync_v2) -> CudaResult {
    cx.require_context()?;
    validate_location(cx, call.location)?;
    if call.flags != 0 {
        return Err(Status::INVALID_VALUE);
    }
    update_hints(cx, call.address, call.size, |hints| hints.prefetch_location = call.location)?;
    let Some(location) = localize_for_driver(cx, call.address, call.location) else { return Ok(()) };
    let request = cx.build_request(cuMemPrefetchAsync_v2 { location, ..call })?;
    // Only the driver can check a NUMA node.
    cx.post_if(request, location.kind <= CU_MEM_LOCATION_TYPE_HOST as Enum)
}

pub unsafe fn prefetch_v1(
    cx: &CallContext,
    cuMemPrefetchAsync { address, size, device, stream }: cuMemPrefetchAsync,
) -> CudaResult {
    prefetch(cx, cuMemPrefetchAsync_v2 { address, size, location: to_location(device), flags: 0, stream })
}

/// Only validates the range: discarded memory has undefined contents, so it may keep the old ones.
pub fn discard(cx: &CallContext, address: Address, size: usize) -> CudaResult {
    cx.worker.regions.with_hints(address, size, |_| ())
}

pub unsafe fn advise(cx: &CallContext, call: cuMemAdvise_v2) -> CudaResult {
    record_advice(cx, call)?;
    // Some advice ignores the location, which may then be invalid.
    let location = if validate_location(cx, call.location).is_ok() { call.location } else { to_location(DEVICE_CPU) };
    localize_for_driver(cx, call.address, location)
        .map_or(Ok(()), |location| cx.call(cuMemAdvise_v2 { location, ..call }))
}

fn record_advice(cx: &CallContext, cuMemAdvise_v2 { address, size, advice, location }: cuMemAdvise_v2) -> CudaResult {
    let is_advice = |expected| advice == expected as Enum;
    if is_advice(CU_MEM_ADVISE_SET_READ_MOSTLY) || is_advice(CU_MEM_ADVISE_UNSET_READ_MOSTLY) {
        return update_hints(cx, address, size, |hints| {
            hints.is_read_mostly = is_advice(CU_MEM_ADVISE_SET_READ_MOSTLY)
        });
    }
    if is_advice(CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION) {
        return update_hints(cx, address, size, |hints| hints.preferred_location = Location::default());
    }
    validate_location(cx, location)?;
    if is_advice(CU_MEM_ADVISE_SET_PREFERRED_LOCATION) {
        update_hints(cx, address, size, |hints| hints.preferred_location = location)
    } else if is_advice(CU_MEM_ADVISE_SET_ACCESSED_BY) || is_advice(CU_MEM_ADVISE_UNSET_ACCESSED_BY) {
        update_hints(cx, address, size, |hints| {
            hints.accessed_by.retain(|&device| device != to_device(location));
            hints.accessed_by.extend(is_advice(CU_MEM_ADVISE_SET_ACCESSED_BY).then_some(to_device(location)));
        })
    } else {
        Err(Status::INVALID_VALUE)
    }
}

pub unsafe fn advise_v1(cx: &CallContext, cuMemAdvise { address, size, advice, device }: cuMemAdvise) -> CudaResult {
    advise(cx, cuMemAdvise_v2 { address, size, advice, location: to_location(device) })
}

pub unsafe fn get_range_attribute(cx: &CallContext, call: cuMemRangeGetAttribute) -> CudaResult {
    let cuMemRangeGetAttribute { address, size, .. } = call;
    let runs = cx.worker.regions.with_hints(address, size, |hints| hints.list_runs(address..address + size))?;
    let runs: Vec<_> = runs.into_iter().map(|(_, hints)| hints).collect();
    // A range has a property only if all its pages have it.
    let get_common_location = |get_location: fn(&PageHints) -> Location| {
        Some(get_location(&runs[0]))
            .filter(|&first| runs.iter().all(|hints| get_location(hints) == first))
            .unwrap_or_default()
    };
    let preferred = get_common_location(|hints| hints.preferred_location);
    let prefetched = get_common_location(|hints| hints.prefetch_location);
    let accessed_by = runs[0]
        .accessed_by
        .iter()
        .copied()
        .filter(|device| runs.iter().all(|hints| hints.accessed_by.contains(device)));
    let accessed_by = accessed_by.chain(std::iter::repeat(DEVICE_INVALID)).take(call.len.min(4096) / 4).collect();
    let values = [
        (CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, vec![runs.iter().all(|hints| hints.is_read_mostly).into()]),
        (CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION, vec![to_device(preferred)]),
        (CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, accessed_by),
        (CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION, vec![to_device(prefetched)]),
        (CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE, vec![preferred.kind.cast_signed()]),
        (CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID, vec![preferred.id]),
        (CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE, vec![prefetched.kind.cast_signed()]),
        (CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID, vec![prefetched.id]),
    ];
    let found = values
        .iter()
        .find(|(attribute, value)| *attribute as Enum == call.attribute && call.len > 0 && 4 * value.len() == call.len);
    let (_, value) = found.filter(|_| !call.value.0.is_null()).ok_or(Status::INVALID_VALUE)?;
    call.value.0.copy_from(value.as_ptr(), value.len());
    Ok(())
}

pub unsafe fn get_range_attributes(cx: &CallContext, call: cuMemRangeGetAttributes) -> CudaResult {
    let cuMemRangeGetAttributes { count, address, size, .. } = call;
    let mut queries = call.values.slice(count)?.iter().zip(call.lens.slice(count)?).zip(call.attributes.slice(count)?);
    queries.try_for_each(|((&value, &len), &attribute)| {
        get_range_attribute(cx, cuMemRangeGetAttribute { value: Raw(value), len, attribute, address, size })
    })
}

/// Only validates the arguments: attaching restricts which streams may access the memory, and here all can.
pub unsafe fn attach_to_stream(cx: &CallContext, call: cuStreamAttachMemAsync) -> CudaResult {
    cx.require_context()?;
    let region = cx.worker.regions.get_by_start(call.address);
    let is_whole_region = region.is_some_and(|region| region.is_managed() && [0, region.len].contains(&call.size));
    let is_known_flag =
        [CU_MEM_ATTACH_GLOBAL, CU_MEM_ATTACH_HOST, CU_MEM_ATTACH_SINGLE].iter().any(|&flag| flag as u32 == call.flags);
    if is_whole_region && is_known_flag { Ok(()) } else { Err(Status::INVALID_VALUE) }
}

pub unsafe fn get_locations(cx: &CallContext, call: cuMemGetLocationInfo) -> CudaResult {
    cx.call(call)?;
    let count = call.size.div_ceil(call.summary_granularity.max(1));
    (0..count).try_for_each(|index| cx.convert_output_location(Out(call.locations.0.add(index))))
}
