// Prefetches and advice keep the contents of managed memory, and range attributes report them.
#include "support.h"

constexpr uint32_t WORD_COUNT = MIB;
constexpr cudaMemLocation GPU = {cudaMemLocationTypeDevice, 0}, CPU = {cudaMemLocationTypeHost, 0};

static int get_range_attribute(cudaMemRangeAttribute attribute, const void *start, size_t bytes) {
    int value = 12345;
    OK(cudaMemRangeGetAttribute(&value, sizeof value, attribute, start, bytes));
    return value;
}

// Updates every word on the CPU and then on the GPU, with `before_kernel` and `after_kernel` around the launch.
template <typename Before, typename After>
static void update_on_both(uint32_t *words, cudaStream_t stream, Before before_kernel, After after_kernel) {
    for (uint32_t round = 1; round <= 2; round++) {
        for (uint32_t i = 0; i < WORD_COUNT; i++) words[i] = round * i;
        before_kernel();
        LAUNCH(add_words, MULTI_BLOCK, stream, words, words, WORD_COUNT, 7);
        after_kernel();
        OK(cudaStreamSynchronize(stream));
        EXPECT_EACH(words, WORD_COUNT, round * i + 7);
    }
}

CASE(managed_prefetch) {
    Buffer<> words(MemoryKind::managed, WORD_COUNT);
    Stream stream;
    const size_t half_bytes = words.bytes / 2;
    auto get_location = [&](size_t bytes) {
        return get_range_attribute(cudaMemRangeAttributeLastPrefetchLocation, words, bytes);
    };
    auto prefetch_all_to_gpu = [&] { OK(cudaMemPrefetchAsync(words, words.bytes, GPU, 0, stream)); };
    auto prefetch_half_to_cpu = [&] { OK(cudaMemPrefetchAsync(words, half_bytes, CPU, 0, stream)); };
    EXPECT_EQ(get_location(words.bytes), cudaInvalidDeviceId);
    update_on_both(words, stream, prefetch_all_to_gpu, [] {});
    EXPECT_EQ(get_location(words.bytes), 0);
    update_on_both(words, stream, prefetch_all_to_gpu, prefetch_half_to_cpu);
    EXPECT_EQ(get_location(half_bytes), cudaCpuDeviceId);
    EXPECT_EQ(get_location(words.bytes), cudaInvalidDeviceId);
}

// Read-mostly pages are duplicated, and pages that prefer the CPU are mapped, so the GPU uses neither by migration.
CASE(managed_advice) {
    const struct {
        cudaMemoryAdvise set, unset;
        cudaMemLocation location;
        cudaMemRangeAttribute attribute;
        int when_set, when_unset;
    } hints[] = {
        {cudaMemAdviseSetReadMostly, cudaMemAdviseUnsetReadMostly, GPU, cudaMemRangeAttributeReadMostly, 1, 0},
        {cudaMemAdviseSetPreferredLocation, cudaMemAdviseUnsetPreferredLocation, GPU,
         cudaMemRangeAttributePreferredLocation, 0, cudaInvalidDeviceId},
        {cudaMemAdviseSetPreferredLocation, cudaMemAdviseUnsetPreferredLocation, CPU,
         cudaMemRangeAttributePreferredLocation, cudaCpuDeviceId, cudaInvalidDeviceId},
        {cudaMemAdviseSetAccessedBy, cudaMemAdviseUnsetAccessedBy, GPU, cudaMemRangeAttributeAccessedBy, 0,
         cudaInvalidDeviceId},
    };
    Stream stream;
    for (auto &hint : hints) {
        fprintf(stderr, "advice %d, location type %d\n", hint.set, hint.location.type);
        Buffer<> words(MemoryKind::managed, WORD_COUNT);
        EXPECT_EQ(get_range_attribute(hint.attribute, words, words.bytes), hint.when_unset);
        OK(cudaMemAdvise(words, words.bytes, hint.set, hint.location));
        EXPECT_EQ(get_range_attribute(hint.attribute, words, words.bytes), hint.when_set);
        update_on_both(words, stream, [] {}, [] {});
        OK(cudaMemAdvise(words, words.bytes, hint.unset, hint.location));
        EXPECT_EQ(get_range_attribute(hint.attribute, words, words.bytes), hint.when_unset);
        update_on_both(words, stream, [] {}, [] {});
    }
}
