// Memory allocation and queries.
#include "support.h"

#include <algorithm>

static void print_pointer_attributes(Fixture &fixture, CUdeviceptr address) {
    for (CUpointer_attribute attribute :
         {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
          CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_MAPPED, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS}) {
        uint64_t value = 0;
        RECORD(cuPointerGetAttribute, &value, attribute, address);
        PRINT(attribute, value);
    }
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_HOST_POINTER,
                                        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR};
    CUcontext context = nullptr;
    CUdeviceptr host = 0, start = 0;
    void *values[] = {&context, &host, &start};
    RECORD(cuPointerGetAttributes, 3, attributes, values, address);
    PRINT(context == fixture.context, host == address, start ? address - start : 0);
}

FIXTURE_CASE(memory_allocations) {
    CUdeviceptr address, base;
    size_t free, size, pitch;
    unsigned flags = 1;
    void *host;
    REQUIRE(cuMemGetInfo_v2, &free, &size);
    PRINT(size);
    RECORD(cuMemAlloc_v2, &address, 0);
    REQUIRE(cuMemAllocPitch_v2, &address, &pitch, 1000, 10, 4);
    PRINT(pitch);
    REQUIRE(cuMemGetAddressRange_v2, &base, &size, address + 100);
    PRINT(base == address, size);
    REQUIRE(cuPointerSetAttribute, &flags, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address);
    print_pointer_attributes(fixture, address + 8);
    REQUIRE(cuMemFree_v2, address);
    RECORD(cuMemFree_v2, address);
    print_pointer_attributes(fixture, (CUdeviceptr)fixture.pageable.data());
    REQUIRE(cuMemAllocHost_v2, &host, 5000);
    print_pointer_attributes(fixture, (CUdeviceptr)host + 8);
    REQUIRE(cuMemHostGetFlags, &flags, host);
    PRINT(flags);
    REQUIRE(cuMemHostGetDevicePointer_v2, &address, host, 0);
    PRINT(address == (CUdeviceptr)host);
    RECORD(cuMemHostRegister_v2, host, 100, 0);
    RECORD(cuMemHostUnregister, host);
    RECORD(cuMemFreeHost, (char *)host + 8);
    REQUIRE(cuMemFreeHost, host);

    uint32_t *words = fixture.pageable.data() + 3;
    RECORD(cuMemHostUnregister, words);
    REQUIRE(cuMemHostRegister, words, 5001, CU_MEMHOSTREGISTER_DEVICEMAP);
    print_pointer_attributes(fixture, (CUdeviceptr)words + 8);
    RECORD(cuMemHostRegister_v2, words + 10, 100, 0);
    REQUIRE(cuMemHostGetDevicePointer_v2, &address, words, 0);
    void *arguments[] = {&address, &fixture.first};
    REQUIRE(cuLaunchKernel, fixture.fill, 4, 1, 1, 250, 1, 1, 0, nullptr, arguments, nullptr);
    REQUIRE(cuCtxSynchronize);
    REQUIRE(cuMemHostUnregister, words);
}

FIXTURE_CASE(memory_managed) {
    CUdeviceptr managed;
    size_t size = 1 << 20, first = 0;
    REQUIRE(cuMemAllocManaged, &managed, size, CU_MEM_ATTACH_GLOBAL);
    print_pointer_attributes(fixture, managed + 8);
    memset((void *)managed, 1, size);
    auto print_hints = [&] {
        int values[3] = {}, accessors[2] = {};
        CUmem_range_attribute attributes[] = {CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY,
                                              CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION,
                                              CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION};
        void *outputs[] = {values, values + 1, values + 2};
        size_t sizes[] = {4, 4, 4};
        REQUIRE(cuCtxSynchronize);
        REQUIRE(cuMemRangeGetAttributes, outputs, sizes, attributes, 3, managed, size);
        REQUIRE(cuMemRangeGetAttribute, accessors, 8, CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, managed, size);
        PRINT(values[0], values[1], values[2], accessors[0], accessors[1]);
    };
    print_hints();
    REQUIRE(cuMemAdvise, managed, size, CU_MEM_ADVISE_SET_ACCESSED_BY, 0);
    REQUIRE(cuMemAdvise_v2, managed, size, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, CPU);
    REQUIRE(cuMemPrefetchAsync, managed, size, 0, nullptr);
    print_hints();
    REQUIRE(cuMemPrefetchAsync_v2, managed, size, CPU, 0, nullptr);
    print_hints();
    RECORD(cuMemPrefetchAsync_v2, fixture.device, 4, CPU, 0, nullptr);
    CUmemLocation gpu = GPU;
    REQUIRE(cuMemPrefetchBatchAsync, &managed, &size, 1, &gpu, &first, 1, 0, fixture.stream);
    print_hints();
    RECORD(cuMemPrefetchBatchAsync, &managed, &size, 1, &gpu, &first, 1, 1, fixture.stream);
    REQUIRE(cuStreamAttachMemAsync, nullptr, managed, 0, CU_MEM_ATTACH_GLOBAL);
    void *arguments[] = {&managed, &fixture.first};
    REQUIRE(cuLaunchKernel, fixture.fill, 4, 1, 1, 250, 1, 1, 0, nullptr, arguments, nullptr);
    REQUIRE(cuCtxSynchronize);
    print_hash((void *)managed, size);
    REQUIRE(cuMemDiscardBatchAsync, &managed, &size, 1, 0, fixture.stream);
    RECORD(cuMemDiscardBatchAsync, &fixture.device, &size, 1, 0, fixture.stream);
    REQUIRE(cuMemDiscardAndPrefetchBatchAsync, &managed, &size, 1, &gpu, &first, 1, 0, fixture.stream);
    REQUIRE(cuCtxSynchronize);
    REQUIRE(cuMemFree_v2, managed);
}

FIXTURE_CASE(memory_pools) {
    CUmemoryPool default_pool, pool, actual;
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = GPU};
    CUmemLocation gpu = GPU;
    CUmemAccess_flags access;
    CUdeviceptr address;
    uint64_t bytes = 1 << 26;
    REQUIRE(cuDeviceGetDefaultMemPool, &default_pool, 0);
    REQUIRE(cuMemGetDefaultMemPool, &actual, &gpu, CU_MEM_ALLOCATION_TYPE_PINNED);
    PRINT(actual == default_pool);
    REQUIRE(cuMemPoolCreate, &pool, &properties);
    REQUIRE(cuMemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &bytes);
    REQUIRE(cuMemPoolSetAccess, pool, &GPU_ACCESS, 1);
    REQUIRE(cuMemPoolGetAccess, &access, pool, &gpu);
    PRINT(access);
    REQUIRE(cuMemAllocFromPoolAsync, &address, 4096, pool, nullptr);
    REQUIRE(cuMemFreeAsync, address, nullptr);
    REQUIRE(cuDeviceSetMemPool, 0, pool);
    REQUIRE(cuDeviceGetMemPool, &actual, 0);
    PRINT(actual == pool);
    REQUIRE(cuMemAllocAsync, &address, 8192, nullptr);
    print_pointer_attributes(fixture, address);
    REQUIRE(cuMemsetD8Async, address, 3, 8192, nullptr);
    print_device_hash(address, 8192);
    REQUIRE(cuMemPoolGetAttribute, pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &bytes);
    PRINT(bytes);
    REQUIRE(cuMemFreeAsync, address, nullptr);
    REQUIRE(cuCtxSynchronize);
    REQUIRE(cuMemPoolTrimTo, pool, 0);
    REQUIRE(cuMemSetMemPool, &gpu, CU_MEM_ALLOCATION_TYPE_PINNED, default_pool);
    REQUIRE(cuMemGetMemPool, &actual, &gpu, CU_MEM_ALLOCATION_TYPE_PINNED);
    PRINT(actual == default_pool);
    REQUIRE(cuMemPoolDestroy, pool);
}

FIXTURE_CASE(memory_virtual) {
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = GPU}, actual = {};
    CUmemGenericAllocationHandle handle, retained;
    CUdeviceptr address;
    size_t size;
    unsigned long long access;
    REQUIRE(cuMemGetAllocationGranularity, &size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    PRINT(size);
    REQUIRE(cuMemAddressReserve, &address, 3 * size, 0, 0, 0);
    REQUIRE(cuMemCreate, &handle, size, &properties, 0);
    for (size_t offset : {size_t(0), size}) REQUIRE(cuMemMap, address + offset, size, 0, handle, 0);
    REQUIRE(cuMemSetAccess, address, 2 * size, &GPU_ACCESS, 1);
    REQUIRE(cuMemGetAccess, &access, &GPU, address);
    PRINT(access);
    REQUIRE(cuMemcpyHtoD_v2, address + size - 400, fixture.pageable.data(), 800);
    print_device_hash(address, 2 * size);
    RECORD(cuMemsetD8Async, address + 2 * size, 0, 4, nullptr);
    REQUIRE(cuMemRetainAllocationHandle, &retained, (void *)address);
    PRINT(retained == handle);
    REQUIRE(cuMemRelease, retained);
    REQUIRE(cuMemGetAllocationPropertiesFromHandle, &actual, handle);
    PRINT(actual.type, actual.location.type);
    REQUIRE(cuMemUnmap, address, 2 * size);
    REQUIRE(cuMemRelease, handle);
    REQUIRE(cuMemAddressFree, address, 3 * size);
    size_t failed_index = 0;
    CUmemDecompressParams decompress_params = {
        16, 16, nullptr, (void *)fixture.device, (void *)fixture.other, CU_MEM_DECOMPRESS_ALGORITHM_DEFLATE};
    RECORD(cuMemBatchDecompressAsync, &decompress_params, 1, 0, &failed_index, fixture.stream);
}
