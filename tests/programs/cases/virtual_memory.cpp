// Address reservations, physical allocations and their mappings.
#include "virtual_memory.h"

#include <sys/mman.h>

CASE(virtual_memory_mappings_alias) {
    size_t bytes = get_granularity();
    CUdeviceptr address = reserve_addresses(2 * bytes);
    CUmemGenericAllocationHandle handle = create_physical_memory(bytes);
    uint32_t *first = map_read_write(address, bytes, handle), *second = map_read_write(address + bytes, bytes, handle);
    // The mappings keep the memory alive.
    OK(DRIVER(cuMemRelease)(handle));
    LAUNCH(fill_sequence, MULTI_BLOCK, 0, first, SMALL_COUNT, 7);
    EXPECT_ON_DEVICE(second, SMALL_COUNT, i + 7);
    OK(DRIVER(cuMemUnmap)(address, 2 * bytes));
    OK(DRIVER(cuMemAddressFree)(address, 2 * bytes));
}

CASE(virtual_memory_copy_spans_mappings) {
    size_t bytes = get_granularity();
    uint32_t count = 2 * bytes / sizeof(uint32_t);
    CUdeviceptr address = reserve_addresses(2 * bytes);
    uint32_t *words = map_read_write(address, bytes, create_physical_memory(bytes));
    map_read_write(address + bytes, bytes, create_physical_memory(bytes));
    Buffer<> input(MemoryKind::pageable, count);
    for (uint32_t i = 0; i < count; i++) input[i] = i;
    OK(cudaMemcpy(words, input, input.bytes, HOST_TO_DEVICE));
    LAUNCH(add_words, MULTI_BLOCK, 0, words, words, count, 3);
    EXPECT_ON_DEVICE(words, count, i + 3);
}

// The error is returned by the call itself, and is not sticky.
CASE(virtual_memory_unmapped_range_is_rejected) {
    size_t bytes = get_granularity();
    CUdeviceptr address = reserve_addresses(bytes);
    CUmemGenericAllocationHandle handle = create_physical_memory(bytes);
    uint32_t *words = map_read_write(address, bytes, handle);
    LAUNCH(fill_sequence, SINGLE_THREAD, 0, words, 1, 5);
    OK(cudaDeviceSynchronize());
    OK(DRIVER(cuMemUnmap)(address, bytes));
    EXPECT_STATUS(DRIVER(cuMemsetD8Async)(address, 0, 4, nullptr), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(read_word(map_read_write(address, bytes, handle)), 5);
}

CASE(virtual_memory_queries) {
    size_t bytes = get_granularity();
    CUdeviceptr address = reserve_addresses(bytes);
    CUmemGenericAllocationHandle handle = create_physical_memory(bytes), retained;
    uint32_t *words = map_read_write(address, bytes, handle);
    unsigned long long access;
    OK(DRIVER(cuMemGetAccess)(&access, &FIRST_DEVICE, address));
    EXPECT_EQ(access, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    OK(DRIVER(cuMemRetainAllocationHandle)(&retained, words));
    EXPECT_EQ(retained, handle);
    CUmemAllocationProp properties;
    OK(DRIVER(cuMemGetAllocationPropertiesFromHandle)(&properties, retained));
    EXPECT(properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE && properties.location.id == 0);
}

// Host memory must never get an address that the GPU uses.
CASE(virtual_memory_reservation_excludes_host_mappings) {
    void *address = (void *)reserve_addresses(get_granularity());
    void *mapped = mmap(address, PAGE_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(mapped != MAP_FAILED && mapped != address);
}
