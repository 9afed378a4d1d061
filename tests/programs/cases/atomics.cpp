// The CPU and a running kernel update the same words of managed memory atomically.
#include "support.h"

CASE(managed_atomics) {
    constexpr uint32_t bin_count = 4, gpu_count = 1 << 16, cpu_count = 1 << 14;
    Buffer<> bins(MemoryKind::managed, bin_count);
    const char *userfaultfd = getenv("OUTBOARD_USERFAULTFD");
    // Only a page fault lets the client delay the CPU until the kernel has finished.
    const bool must_synchronize = userfaultfd && !strcmp(userfaultfd, "0");
    load_kernels();
    for (uint32_t round = 1; round <= 5; round++) {
        LAUNCH(fill_histogram, MULTI_BLOCK, 0, bins, bin_count, gpu_count);
        if (must_synchronize) OK(cudaDeviceSynchronize());
        for (uint32_t i = 0; i < cpu_count; i++) __atomic_fetch_add(&bins[i % bin_count], 1, __ATOMIC_RELAXED);
        OK(cudaDeviceSynchronize());
        EXPECT_EACH(bins, bin_count, round * (gpu_count + cpu_count) / bin_count);
    }
}
