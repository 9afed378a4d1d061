// Memory pools and virtual memory that are located in host memory, which both the CPU and kernels access.
#include "support.h"

constexpr CUmemLocation NUMA_NODE = {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0};
constexpr size_t TESTED_BYTES = 2 << 20;

// The CPU fills the range, a kernel overwrites part of it, and copies move data in both directions.
static void access_from_cpu_and_gpu(Fixture &fixture, CUdeviceptr address) {
    auto words = (uint32_t *)address;
    for (uint32_t round = 1; round <= 2; round++) {
        std::iota(words, words + TESTED_BYTES / 4, round << 24);
        CUdeviceptr target = address + round * 100000;
        void *arguments[] = {&target, &round};
        REQUIRE(cuLaunchKernel, fixture.fill, 40, 1, 1, 250, 1, 1, 0, fixture.stream, arguments, nullptr);
        REQUIRE(cuMemcpyAsync, fixture.device, address + 50000, Fixture::BYTES, fixture.stream);
        REQUIRE(cuMemcpyAsync, address + TESTED_BYTES - 5000, fixture.device, 5000, fixture.stream);
        REQUIRE(cuStreamSynchronize, fixture.stream);
        print_hash(words, TESTED_BYTES);
        print_device_hash(fixture.device, Fixture::BYTES);
    }
    CUmemorytype type = {};
    RECORD(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address + 8);
    PRINT(type);
}

// Prints the attribute, so that Outboard must report the native value.
static bool is_supported(CUdevice_attribute attribute) {
    int supported = 0;
    REQUIRE(cuDeviceGetAttribute, &supported, attribute, 0);
    PRINT(attribute, supported);
    if (!supported) printf("attribute %d is 0 UNEXPECTED\n", attribute);
    return supported;
}

static void check_pool(Fixture &fixture, CUmemLocation location, CUdevice_attribute attribute) {
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = location};
    CUmemoryPool pool;
    if (!is_supported(attribute) || REQUIRE(cuMemPoolCreate, &pool, &properties)) return;
    if (REQUIRE(cuMemPoolSetAccess, pool, &GPU_ACCESS, 1)) return;
    // The second allocation reuses the first one's memory.
    for (int round = 0; round < 2; round++) {
        CUdeviceptr address;
        if (REQUIRE(cuMemAllocFromPoolAsync, &address, TESTED_BYTES, pool, fixture.stream)) return;
        REQUIRE(cuStreamSynchronize, fixture.stream);
        access_from_cpu_and_gpu(fixture, address);
        REQUIRE(cuMemFreeAsync, address, fixture.stream);
    }
    REQUIRE(cuStreamSynchronize, fixture.stream);
    REQUIRE(cuMemPoolDestroy, pool);
}

FIXTURE_CASE(host_pool) { check_pool(fixture, CPU, CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED); }

FIXTURE_CASE(host_numa_pool) { check_pool(fixture, NUMA_NODE, CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED); }

static void check_virtual_memory(Fixture &fixture, CUmemLocation location, CUmemAllocationHandleType handle_type,
                                 CUdevice_attribute attribute) {
    const CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, handle_type, location};
    const CUmemAccessDesc access[] = {GPU_ACCESS, {location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}};
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp actual = {};
    CUdeviceptr address;
    size_t granularity = 0;
    if (!is_supported(attribute)) return;
    REQUIRE(cuMemGetAllocationGranularity, &granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    PRINT(granularity);
    if (REQUIRE(cuMemCreate, &handle, TESTED_BYTES, &properties, 0)) return;
    REQUIRE(cuMemGetAllocationPropertiesFromHandle, &actual, handle);
    PRINT(actual.type, actual.location.type);
    if (REQUIRE(cuMemAddressReserve, &address, TESTED_BYTES, 0, 0, 0)) return;
    // The contents belong to the handle, so they survive unmapping.
    for (bool is_remapped : {false, true}) {
        if (REQUIRE(cuMemMap, address, TESTED_BYTES, 0, handle, 0)) return;
        for (auto &descriptor : access)
            if (REQUIRE(cuMemSetAccess, address, TESTED_BYTES, &descriptor, 1)) return;
        if (is_remapped) print_hash((void *)address, TESTED_BYTES);
        access_from_cpu_and_gpu(fixture, address);
        REQUIRE(cuMemUnmap, address, TESTED_BYTES);
    }
    REQUIRE(cuMemRelease, handle);
    REQUIRE(cuMemAddressFree, address, TESTED_BYTES);
}

FIXTURE_CASE(host_virtual_memory) {
    check_virtual_memory(fixture, CPU, CU_MEM_HANDLE_TYPE_NONE,
                         CU_DEVICE_ATTRIBUTE_HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
}

// NCCL allocates its host buffers with these properties.
FIXTURE_CASE(host_numa_virtual_memory) {
    check_virtual_memory(fixture, NUMA_NODE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                         CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
}
