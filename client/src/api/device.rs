//! Device ordinals, identities and attributes. Under a lease they differ from those that the worker's driver reports.

use std::ffi::CString;

use outboard_calls::{
    CStrPtr, Call, Out, Status,
    sys::CUdevice_attribute::{self, *},
    table::*,
    types::{Device, Enum},
};

use crate::{
    api::ipc::HANDLE_TYPE_FD,
    call::{call_context::CallContext, dispatch},
    error::CudaResult,
};

/// Capabilities that a GPU may have, but not for an application on another machine. They are reported as 0.
const UNAVAILABLE_ATTRIBUTES: &[CUdevice_attribute] = &[
    CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
    // Concurrent access works, but atomic operations of the CPU and the GPU on one word do not.
    CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
    CU_DEVICE_ATTRIBUTE_DIRECT_MANAGED_MEM_ACCESS_FROM_HOST,
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_ALLOC_DMA_BUF_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS,
    CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
    CU_DEVICE_ATTRIBUTE_TIMELINE_SEMAPHORE_INTEROP_SUPPORTED,
];

/// Likewise, those that are newer than the bindings: streams of graphics APIs, dma-bufs, fabric endpoints and GPUDirect.
const NEWER_UNAVAILABLE_ATTRIBUTES: &[Enum] = &[151, 152, 153, 154, 155, 156, 158, 159, 161];

pub unsafe fn get_attribute(cx: &CallContext, call: cuDeviceGetAttribute) -> CudaResult {
    // The CUDA runtime queries nearly every attribute at startup.
    let all_attributes =
        (1..CU_DEVICE_ATTRIBUTE_MAX as Enum).map(|attribute| cuDeviceGetAttribute { attribute, ..call });
    let list_related = || all_attributes.filter_map(|other| cx.build_request(other).ok()).collect();
    dispatch::wait_cached_with_prefetch(cx, cx.build_request(call)?, list_related)?;
    if UNAVAILABLE_ATTRIBUTES.iter().any(|&attribute| attribute as Enum == call.attribute)
        || NEWER_UNAVAILABLE_ATTRIBUTES.contains(&call.attribute)
    {
        call.value.write(0)?;
    } else if call.attribute == CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES as Enum {
        call.value.write(call.value.read()? & HANDLE_TYPE_FD.cast_signed())?;
    } else if call.attribute == CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID as Enum {
        call.value.write(cx.worker.identity_mask.mask_pci_domain(call.value.read()?.cast_unsigned()).cast_signed())?;
    }
    Ok(())
}

pub unsafe fn get_count(cx: &CallContext, call: cuDeviceGetCount) -> CudaResult {
    call.count.write(cx.workers.devices.device_count())
}

pub unsafe fn get_by_ordinal(cx: &CallContext, call: cuDeviceGet) -> CudaResult {
    // A null pointer takes precedence over an invalid ordinal.
    call.device.slice(1)?;
    cx.workers.devices.get(call.ordinal).and_then(|_| call.device.write(call.ordinal))
}

unsafe fn get_masked_uuid(cx: &CallContext, call: impl Call, uuid: Out<[u8; 16]>) -> CudaResult {
    dispatch::forward(cx, call)?;
    uuid.write(cx.worker.identity_mask.mask_uuid(uuid.read()?))
}

pub unsafe fn get_uuid_v1(cx: &CallContext, call: cuDeviceGetUuid) -> CudaResult {
    get_masked_uuid(cx, call, call.uuid)
}

pub unsafe fn get_uuid(cx: &CallContext, call: cuDeviceGetUuid_v2) -> CudaResult {
    get_masked_uuid(cx, call, call.uuid)
}

pub unsafe fn get_bus_id(cx: &CallContext, call: cuDeviceGetPCIBusId) -> CudaResult {
    dispatch::forward(cx, call)?;
    cx.worker
        .identity_mask
        .mask_bus_id(std::slice::from_raw_parts_mut(call.id.0.cast(), call.len.try_into().unwrap_or(0)));
    Ok(())
}

pub unsafe fn get_by_bus_id(cx: &CallContext, call: cuDeviceGetByPCIBusId) -> CudaResult {
    let mut result = Err(Status::INVALID_DEVICE);
    for &worker in &cx.workers.connections {
        // The mask is its own inverse.
        let mut real_id = call.id.read()?.to_bytes().to_vec();
        worker.identity_mask.mask_bus_id(&mut real_id);
        let (cx, real_id) = (cx.with_worker(worker), CString::new(real_id).map_err(|_| Status::INVALID_VALUE)?);
        result = result.or_else(|_| {
            dispatch::forward(&cx, cuDeviceGetByPCIBusId { id: CStrPtr(real_id.as_ptr()), ..call })?;
            cx.convert_output_device(call.device)
        });
    }
    result
}

/// Devices of different workers cannot access each other's memory, so every property of such a pair is 0.
unsafe fn query_device_pair(cx: &CallContext, call: impl Call, devices: [Device; 2], output: Out<i32>) -> CudaResult {
    match devices.map(|device| cx.workers.devices.get(device).map(|device| device.worker_index)) {
        [Ok(first), Ok(second)] if first != second => output.write(0),
        _ => dispatch::forward(cx, call),
    }
}

pub unsafe fn can_access_peer(cx: &CallContext, call: cuDeviceCanAccessPeer) -> CudaResult {
    query_device_pair(cx, call, [call.device, call.peer], call.can_access)
}

pub unsafe fn get_peer_attribute(cx: &CallContext, call: cuDeviceGetP2PAttribute) -> CudaResult {
    query_device_pair(cx, call, [call.from, call.to], call.value)
}
