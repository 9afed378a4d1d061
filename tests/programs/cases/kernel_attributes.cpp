// Kernel attributes, whose values the client caches.
#include "support.h"

#include <thread>

CASE(kernel_attribute_set_by_two_threads) {
    const void *kernel = (const void *)no_op;
    auto set_shared_limit = [&](int bytes) {
        OK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    };
    for (int round = 0; round < 100; round++) {
        set_shared_limit(512);
        std::atomic<uint32_t> ready_count{0};
        auto race = [&](int bytes) {
            OK(cudaSetDevice(0));
            for (ready_count++; ready_count < 2;) std::this_thread::yield();
            set_shared_limit(bytes);
        };
        std::thread first(race, 1024), second(race, 2048);
        first.join();
        second.join();
        // Whichever value the driver applied last, setting the other one must take effect.
        cudaFuncAttributes attributes;
        OK(cudaFuncGetAttributes(&attributes, kernel));
        int expected = 1024 + 2048 - attributes.maxDynamicSharedSizeBytes;
        set_shared_limit(expected);
        OK(cudaFuncGetAttributes(&attributes, kernel));
        EXPECT_EQ(attributes.maxDynamicSharedSizeBytes, expected);
    }
}
