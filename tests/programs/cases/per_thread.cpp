// Compiled as by `nvcc --default-stream per-thread`: stream 0 is the calling thread's default stream.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include "support.h"

#include <thread>

CASE(per_thread_default_stream) {
    Buffer<> main_state(MemoryKind::device, 1), other_state(MemoryKind::device, 1), result(MemoryKind::pinned, 1);
    StreamBarrier barrier;
    // Creating a per-thread stream may allocate, so the other thread creates its stream before this one is blocked.
    std::atomic<uint32_t> stage = 0;
    std::thread other([&] {
        LAUNCH(update_state, SINGLE_THREAD, 0, other_state, 0);
        OK(cudaStreamSynchronize(0));
        stage = 1;
        wait_until(stage, 2);
        for (uint32_t salt = 1; salt < 50; salt++) LAUNCH(update_state, SINGLE_THREAD, 0, other_state, salt);
        OK(cudaMemcpyAsync(result, other_state, result.bytes, DEVICE_TO_HOST, 0));
        OK(cudaStreamSynchronize(0));
        stage = 3;
        wait_until(stage, 4);
    });
    wait_until(stage, 1);
    barrier.block(cudaStreamPerThread);
    LAUNCH(update_state, SINGLE_THREAD, 0, main_state, 9);
    stage = 2;
    wait_until(stage, 3);
    EXPECT_EQ(result[0], compute_state(50));
    EXPECT_STATUS(cudaStreamQuery(0), cudaErrorNotReady);
    barrier.release();
    stage = 4;
    other.join();
    EXPECT_EQ(read_word(main_state), 9);
}
