// Helpers for the virtual memory management API, on device 0.
#pragma once

#include "support.h"

namespace {

constexpr CUmemLocation FIRST_DEVICE = {CU_MEM_LOCATION_TYPE_DEVICE, 0};

inline CUmemAllocationProp get_allocation_properties(CUmemAllocationHandleType handle_type = CU_MEM_HANDLE_TYPE_NONE) {
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = handle_type;
    properties.location = FIRST_DEVICE;
    return properties;
}

// Also makes the primary context current.
inline size_t get_granularity() {
    size_t bytes;
    CUmemAllocationProp properties = get_allocation_properties();
    OK(cudaFree(nullptr));
    OK(DRIVER(cuMemGetAllocationGranularity)(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    return bytes;
}

inline CUmemGenericAllocationHandle create_physical_memory(size_t bytes,
                                                           CUmemAllocationHandleType type = CU_MEM_HANDLE_TYPE_NONE) {
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = get_allocation_properties(type);
    OK(DRIVER(cuMemCreate)(&handle, bytes, &properties, 0));
    return handle;
}

inline CUdeviceptr reserve_addresses(size_t bytes) {
    CUdeviceptr address;
    OK(DRIVER(cuMemAddressReserve)(&address, bytes, 0, 0, 0));
    return address;
}

inline uint32_t *map_read_write(CUdeviceptr address, size_t bytes, CUmemGenericAllocationHandle handle) {
    CUmemAccessDesc access = {FIRST_DEVICE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    OK(DRIVER(cuMemMap)(address, bytes, 0, handle, 0));
    OK(DRIVER(cuMemSetAccess)(address, bytes, &access, 1));
    return (uint32_t *)address;
}

} // namespace
