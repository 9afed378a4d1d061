//! Pointer queries. The driver is asked once for each allocation, and its reply is adjusted to the queried address.

use std::ops::Range;

use outboard_calls::{
    Out, Raw, Status, slot,
    sys::{self, CUpointer_attribute::*},
    table::{cuMemGetAddressRange_v2, cuPointerGetAttribute, cuPointerGetAttributes, cuPointerSetAttribute},
    types::{Address, Device, Enum},
};

use crate::{
    call::{call_context::CallContext, dispatch},
    error::CudaResult,
    memory::regions::RegionKind,
    rpc::{reply_cache::CacheScope, request::Request},
    state::{
        allocations::{Allocation, AllocationKind},
        arena::Arena,
    },
    transfer::location,
};

/// An attribute's value. The driver writes as many bytes as the attribute's type has, and the rest stay `FILL_BYTE`.
type AttributeValue = [u8; 16];
const FILL_BYTE: u8 = 0xa5;

/// How to query the worker about one of the application's addresses.
struct PointerQuery {
    /// The address that is passed to the driver.
    remote_address: usize,
    /// The scope of the replies, if they can be cached.
    cache_scope: Option<CacheScope>,
    /// The host and device addresses of the queried byte.
    host_address: usize,
    device_address: Address,
    /// The start of the memory in this process, if the driver knows it by another address.
    local_start: Option<usize>,
    /// The memory is pinned in the worker, but must be reported as managed.
    is_emulated_managed: bool,
}

impl PointerQuery {
    fn new(cx: &CallContext, address: usize) -> Self {
        let worker = cx.worker;
        let direct = Self {
            remote_address: address,
            cache_scope: None,
            host_address: address,
            device_address: address,
            local_start: None,
            is_emulated_managed: false,
        };
        if let Some(Allocation { base, kind, .. }) = worker.allocations.get(address) {
            return match kind {
                AllocationKind::Mapped => direct,
                _ => Self { remote_address: base, cache_scope: Some(CacheScope::Memory(base)), ..direct },
            };
        }
        let is_remote = || location::is_remote_address(cx, address);
        let find_by_device_address = || is_remote().then(|| worker.regions.find_registered_by_remote(address))?;
        if let Some(region) = worker.regions.get(address).or_else(find_by_device_address) {
            if region.kind == RegionKind::DriverHost {
                return direct;
            }
            let offset = address - if region.local_range().contains(&address) { region.local } else { region.remote };
            Self {
                remote_address: region.driver_address(),
                cache_scope: Some(CacheScope::Memory(region.driver_address())),
                host_address: region.local + offset,
                device_address: region.remote + offset,
                local_start: (region.driver_address() != region.local).then_some(region.local),
                is_emulated_managed: region.kind == RegionKind::EmulatedManaged,
            }
        } else if address == 0 || is_remote() {
            direct
        } else {
            // All pageable addresses have the same attributes.
            Self {
                remote_address: Arena::get_unallocated_address(worker.window),
                cache_scope: Some(CacheScope::Global),
                ..direct
            }
        }
    }

    fn send(&self, cx: &CallContext, request: Request) -> CudaResult {
        let request = request.without_pointer_scan();
        match self.cache_scope {
            Some(scope) => dispatch::wait_cached(cx, request.with_cache_scope(scope)),
            None => cx.wait(request),
        }
    }

    /// Adjusts the driver's `value` of `attribute` to the queried address, and writes it to `output`.
    unsafe fn write_attribute(
        &self,
        cx: &CallContext,
        attribute: Enum,
        mut value: AttributeValue,
        output: *mut u8,
    ) -> CudaResult {
        let len = value.iter().rposition(|&byte| byte != FILL_BYTE).map_or(0, |last| (last + 1).next_power_of_two());
        let is_attribute = |expected| attribute == expected as Enum;
        let is_remote_address = value[..8] == self.remote_address.to_le_bytes();
        let adjusted = match self.local_start {
            _ if is_attribute(CU_POINTER_ATTRIBUTE_HOST_POINTER) && is_remote_address => Some(self.host_address),
            _ if is_attribute(CU_POINTER_ATTRIBUTE_DEVICE_POINTER) && is_remote_address => Some(self.device_address),
            Some(start) if is_attribute(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) => Some(start),
            _ if is_attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED) && self.is_emulated_managed => Some(1),
            _ if is_attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE) && self.is_emulated_managed => {
                Some(sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as usize)
            }
            _ => None,
        };
        if is_attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) && len == size_of::<Device>() {
            cx.convert_output_device(Out(value.as_mut_ptr().cast()))?;
        }
        adjusted.inspect(|adjusted| value[..8].copy_from_slice(&adjusted.to_le_bytes()));
        if output.is_null() {
            return Err(Status::INVALID_VALUE);
        }
        output.copy_from_nonoverlapping(value.as_ptr(), len);
        Ok(())
    }
}

pub unsafe fn get_attribute(cx: &CallContext, call: cuPointerGetAttribute) -> CudaResult {
    let (query, mut value) = (PointerQuery::new(cx, call.address), [FILL_BYTE; _]);
    let mut request = cx.build_request(cuPointerGetAttribute { address: query.remote_address, ..call })?;
    request.frame.add_in_out::<AttributeValue>(slot!(cuPointerGetAttribute, value), &mut value, 1)?;
    query.send(cx, request)?;
    query.write_attribute(cx, call.attribute, value, call.value.0)
}

pub unsafe fn get_attributes(cx: &CallContext, call: cuPointerGetAttributes) -> CudaResult {
    let (query, count) = (PointerQuery::new(cx, call.address), call.count as usize);
    let mut request = cx.build_request(cuPointerGetAttributes { address: query.remote_address, ..call })?;
    let mut values: Vec<AttributeValue> = vec![[FILL_BYTE; _]; count];
    let pointer_array = request.frame.append_zeroed(8 * count, 8)?;
    request.frame.set_pointer(slot!(cuPointerGetAttributes, values), pointer_array);
    for (index, value) in values.iter_mut().enumerate() {
        request.frame.add_in_out(pointer_array + 8 * index, value, 1)?;
    }
    query.send(cx, request)?;
    let mut results = call.attributes.slice(count)?.iter().zip(values).zip(call.values.slice(count)?);
    results.try_for_each(|((&attribute, value), &output)| query.write_attribute(cx, attribute, value, output))
}

/// Whether `address` is reported as managed memory.
pub fn is_managed(cx: &CallContext, address: Address) -> bool {
    let (mut value, attribute) = (0u32, CU_POINTER_ATTRIBUTE_IS_MANAGED as Enum);
    // SAFETY: `value` is large enough for the attribute.
    unsafe { get_attribute(cx, cuPointerGetAttribute { value: Raw((&raw mut value).cast()), attribute, address }) }
        .is_ok()
        && value != 0
}

/// Returns the worker's integer `attribute` of `address`. It needs no context.
fn query_remote_attribute(
    cx: &CallContext,
    address: Address,
    attribute: sys::CUpointer_attribute,
) -> CudaResult<usize> {
    let mut value = 0usize;
    // SAFETY: `value` is large enough for each integer attribute.
    unsafe {
        let mut request =
            cx.build_request(cuPointerGetAttribute { value: Raw::NULL, attribute: attribute as Enum, address })?;
        request.frame.add_in_out(slot!(cuPointerGetAttribute, value), &mut value, 1)?;
        cx.wait(request)?;
    }
    Ok(value)
}

/// Returns the size of the driver's allocation that contains `address`. It needs no context.
pub fn query_allocation_size(cx: &CallContext, address: Address) -> CudaResult<usize> {
    query_remote_attribute(cx, address, CU_POINTER_ATTRIBUTE_RANGE_SIZE)
}

/// Returns the addresses of the driver's allocation that starts at `address`, if it is host memory.
pub fn find_host_allocation(cx: &CallContext, address: Address) -> Option<Range<usize>> {
    let memory_type = query_remote_attribute(cx, address, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
    memory_type.ok().filter(|&kind| kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as usize)?;
    // The attribute for the start is 0 while the device has no access.
    Some(address..address + query_allocation_size(cx, address).ok()?)
}

pub unsafe fn set_attribute(cx: &CallContext, call: cuPointerSetAttribute) -> CudaResult {
    let address = PointerQuery::new(cx, call.address).remote_address;
    cx.wait(cx.build_request(cuPointerSetAttribute { address, ..call })?.without_pointer_scan())
}

pub unsafe fn get_address_range(cx: &CallContext, call: cuMemGetAddressRange_v2) -> CudaResult {
    let (query, mut base, mut size) = (PointerQuery::new(cx, call.address), 0, 0);
    let remote_call =
        cuMemGetAddressRange_v2 { base: (&mut base).into(), size: (&mut size).into(), address: query.remote_address };
    query.send(cx, cx.build_request(remote_call)?)?;
    call.base.write_if_non_null(query.local_start.filter(|_| call.address == query.host_address).unwrap_or(base));
    call.size.write_if_non_null(size);
    Ok(())
}
