// Errors appear at the call that causes them, and only a device fault is sticky.
#include "support.h"

// Prints the error name, so that a comparison with a native run checks it exactly.
static void expect_rejected(const char *description, cudaError_t status) {
    if (status == cudaSuccess) DIE("%s succeeded", description);
    printf("%s: %s\n", description, cudaGetErrorName(status));
    EXPECT_STATUS(cudaGetLastError(), status);
    OK(cudaDeviceSynchronize());
}

static void expect_usable_context() {
    Buffer<> state(MemoryKind::device, 1);
    LAUNCH(update_state, SINGLE_THREAD, 0, state, 77);
    EXPECT_EQ(read_word(state), 77);
}

CASE(invalid_launches) {
    constexpr int large_shared_bytes = 100 << 10;
    Buffer<> state(MemoryKind::device, 1);
    const struct {
        const char *description;
        LaunchConfig config;
    } launches[] = {
        {"too many threads", {1, {32, 33, 1}}},
        {"block z too large", {1, {1, 1, 65}}},
        {"empty block", {1, 0}},
        {"empty grid", {0, 1}},
        {"grid y too large", {{1, 65536, 1}, 1}},
        {"too much shared memory", {1, 1, large_shared_bytes}},
    };
    // Each follows a valid launch of the same kernel, whose cached validation must not be applied to it.
    uint32_t salt = 0;
    for (auto &launch : launches) {
        LAUNCH(update_state, SINGLE_THREAD, 0, state, salt++);
        expect_rejected(launch.description, try_launch(update_state, launch.config, 0, state, 999));
    }
    auto set_shared_limit = [](int bytes) {
        return cudaFuncSetAttribute((const void *)update_state, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    };
    OK(set_shared_limit(large_shared_bytes));
    LAUNCH(update_state, LaunchConfig{1, 1, large_shared_bytes}, 0, state, salt++);
    OK(set_shared_limit(large_shared_bytes / 2));
    expect_rejected("shared memory above a lowered limit",
                    try_launch(update_state, {1, 1, large_shared_bytes}, 0, state, 999));
    expect_rejected("limit above the device's", set_shared_limit(1 << 30));

    void *no_arguments[] = {nullptr};
    OK(cudaLaunchCooperativeKernel((const void *)no_op, 1, 32, no_arguments, 0, 0));
    expect_rejected("cooperative grid too large",
                    cudaLaunchCooperativeKernel((const void *)no_op, 1 << 20, 32, no_arguments, 0, 0));
    EXPECT_EQ(read_word(state), compute_state(salt));
}

CASE(invalid_copies) {
    constexpr size_t oversized_bytes = 16 * MIB;
    Buffer<uint8_t> device(MemoryKind::device, MIB), pageable(MemoryKind::pageable, oversized_bytes),
        pinned(MemoryKind::pinned, oversized_bytes);
    void *memory;
    expect_rejected("upload past the end", cudaMemcpy(device, pageable, oversized_bytes, HOST_TO_DEVICE));
    expect_rejected("download past the end", cudaMemcpy(pageable, device, oversized_bytes, DEVICE_TO_HOST));
    expect_rejected("asynchronous upload past the end",
                    cudaMemcpyAsync(device, pinned, oversized_bytes, HOST_TO_DEVICE, 0));
    expect_rejected("asynchronous download past the end",
                    cudaMemcpyAsync(pinned, device, oversized_bytes, DEVICE_TO_HOST, 0));
    expect_rejected("upload to null", cudaMemcpyAsync(nullptr, pageable, 4, HOST_TO_DEVICE, 0));
    expect_rejected("memset past the end", cudaMemsetAsync(device, 0, oversized_bytes, 0));
    expect_rejected("pitch below width", cudaMemcpy2D(device, 8, pageable, 8, 16, 2, HOST_TO_DEVICE));
    expect_rejected("free inside an allocation", cudaFree(device + 256));
    expect_rejected("allocation too large", cudaMalloc(&memory, size_t(1) << 44));
    expect_usable_context();
}

CASE(trap_is_sticky) {
    void *memory;
    expect_usable_context();
    LAUNCH(raise_trap, SINGLE_THREAD, 0);
    cudaError_t fault = cudaDeviceSynchronize();
    EXPECT(fault != cudaSuccess);
    printf("trap: %s\n", cudaGetErrorName(fault));
    cudaGetLastError();
    EXPECT_STATUS(try_launch(no_op, SINGLE_THREAD, 0), fault);
    EXPECT_STATUS(cudaMalloc(&memory, 4), fault);
    EXPECT_STATUS(cudaStreamSynchronize(0), fault);
}

CASE(reset_frees_everything) {
    for (int round = 0; round < 2; round++) {
        void *device, *pinned;
        OK(cudaMalloc(&device, MIB));
        OK(cudaMallocHost(&pinned, MIB));
        expect_usable_context();
        OK(cudaDeviceReset());
        for (void *memory : {device, pinned}) {
            CUmemorytype type;
            EXPECT(DRIVER(cuPointerGetAttribute)(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)memory));
        }
    }
    expect_usable_context();
}
