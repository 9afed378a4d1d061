// A kernel accesses a large pinned buffer that is not mapped for it. The simulated GPU cannot fault on that.
#include "cases/host_memory.h"

constexpr uint32_t WORD_COUNT = MIB + 3;

// Nothing reveals the address, so Outboard may report a fault. It must not report success with stale data.
CASE(unflagged_computed_pointer_is_never_stale) {
    // Leaked, because freeing it fails after a fault.
    auto &words = *new Buffer<>(MemoryKind::pinned_default, WORD_COUNT);
    for (uint32_t i = 0; i < WORD_COUNT; i++) words[i] = i;
    launch_computed_add(PointerForm::split, 0, words, WORD_COUNT, 11, nullptr);
    cudaError_t status = cudaDeviceSynchronize();
    fprintf(stderr, "cudaDeviceSynchronize returned %s\n", cudaGetErrorName(status));
    if (status == cudaSuccess) EXPECT_EACH(words, WORD_COUNT, i + 11);
}
