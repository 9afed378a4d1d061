// Memory pools of the stream-ordered allocator.
#include "support.h"

static cudaMemPool_t create_pool() {
    cudaMemPool_t pool;
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, 0};
    OK(cudaMemPoolCreate(&pool, &properties));
    return pool;
}

static uint64_t get_pool_attribute(cudaMemPool_t pool, cudaMemPoolAttr attribute) {
    uint64_t value;
    OK(cudaMemPoolGetAttribute(pool, attribute, &value));
    return value;
}

CASE(pool_allocations_are_stream_ordered) {
    cudaMemPool_t pool = create_pool();
    Buffer<> output(MemoryKind::device, SMALL_COUNT);
    Stream stream;
    for (uint32_t round = 0; round < 20; round++) {
        uint32_t *words;
        OK(cudaMallocFromPoolAsync((void **)&words, output.bytes, pool, stream));
        LAUNCH(fill_sequence, MULTI_BLOCK, stream, words, SMALL_COUNT, round);
        LAUNCH(add_words, MULTI_BLOCK, stream, output, words, SMALL_COUNT, 1);
        OK(cudaFreeAsync(words, stream));
    }
    stream.sync();
    EXPECT_ON_DEVICE(output, SMALL_COUNT, i + 20);
    OK(cudaMemPoolDestroy(pool));
}

CASE(pool_keeps_memory_until_trimmed) {
    cudaMemPool_t pool = create_pool();
    uint64_t threshold = UINT64_MAX;
    void *memory;
    OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
    OK(cudaMallocFromPoolAsync(&memory, MIB, pool, 0));
    EXPECT_EQ(get_pool_attribute(pool, cudaMemPoolAttrUsedMemCurrent), MIB);
    OK(cudaFreeAsync(memory, 0));
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(get_pool_attribute(pool, cudaMemPoolAttrUsedMemCurrent), 0);
    EXPECT(get_pool_attribute(pool, cudaMemPoolAttrReservedMemCurrent) >= MIB);
    OK(cudaMemPoolTrimTo(pool, 0));
    EXPECT_EQ(get_pool_attribute(pool, cudaMemPoolAttrReservedMemCurrent), 0);
}

CASE(pool_can_replace_the_default) {
    cudaMemPool_t pool = create_pool(), default_pool, current;
    void *memory;
    OK(cudaDeviceGetDefaultMemPool(&default_pool, 0));
    OK(cudaDeviceSetMemPool(0, pool));
    OK(cudaMallocAsync(&memory, MIB, 0));
    EXPECT_EQ(get_pool_attribute(pool, cudaMemPoolAttrUsedMemCurrent), MIB);
    OK(cudaFreeAsync(memory, 0));
    OK(cudaDeviceSynchronize());
    OK(cudaMemPoolDestroy(pool));
    OK(cudaDeviceGetMemPool(&current, 0));
    EXPECT(current == default_pool);
}

// The three reuse policies are 32-bit attributes, and the others are 64-bit.
CASE(pool_attribute_has_its_own_width) {
    cudaMemPool_t pool = create_pool();
    int is_enabled = 0, values[2] = {-1, -1};
    OK(cudaMemPoolSetAttribute(pool, cudaMemPoolReuseAllowOpportunistic, &is_enabled));
    OK(cudaMemPoolGetAttribute(pool, cudaMemPoolReuseAllowOpportunistic, values));
    EXPECT(values[0] == 0 && values[1] == -1);
}
