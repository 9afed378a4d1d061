// Calls from several threads keep their order, and a blocked call does not block other threads.
#include "support.h"

#include <thread>
#include <vector>

// The threads alternate on one stream, ordered only by synchronization on the CPU.
CASE(launch_order_across_threads) {
    constexpr uint32_t thread_count = 3, step_count = 600;
    Buffer<> state(MemoryKind::device, 1);
    Stream stream;
    std::atomic<uint32_t> next_step = 0;
    std::vector<std::thread> threads;
    for (uint32_t thread_index = 0; thread_index < thread_count; thread_index++) {
        threads.emplace_back([&, thread_index] {
            for (uint32_t salt = thread_index; salt < step_count; salt += thread_count) {
                wait_until(next_step, salt);
                LAUNCH(update_state, SINGLE_THREAD, stream, state, salt);
                next_step++;
            }
        });
    }
    wait_until(next_step, step_count);
    EXPECT_EQ(read_word(state, stream), compute_state(step_count));
    for (auto &thread : threads) thread.join();
}

CASE(event_order_across_threads) {
    Buffer<> device(MemoryKind::device, LARGE_COUNT), host(MemoryKind::pinned, LARGE_COUNT);
    Stream producer, consumer;
    Event produced(cudaEventDisableTiming);
    std::thread([&] {
        LAUNCH(delay_stream, SINGLE_THREAD, producer, 20);
        LAUNCH(fill_sequence, MULTI_BLOCK, producer, device, LARGE_COUNT, 5);
        OK(cudaEventRecord(produced, producer));
    }).join();
    std::thread([&] {
        OK(cudaStreamWaitEvent(consumer, produced, 0));
        OK(cudaMemcpyAsync(host, device, host.bytes, DEVICE_TO_HOST, consumer));
    }).join();
    consumer.sync();
    EXPECT_EACH(host, LARGE_COUNT, 5 + i);
}

// More launches than a hardware queue holds, so the launching thread may block until the other releases the barrier.
static void launches_behind_wait(MemoryKind flag_kind) {
    constexpr uint32_t launch_count = 10000;
    Buffer<> state(MemoryKind::device, 1);
    Stream blocked, other;
    StreamBarrier barrier(flag_kind);
    std::atomic<uint32_t> ready = 0, returned_count = 0;
    std::thread releaser([&] {
        OK(cudaSetDevice(0));
        ready = 1;
        for (uint32_t previous_count = 0; previous_count == 0 || previous_count != returned_count; sleep_ms(100))
            previous_count = returned_count;
        if (flag_kind == MemoryKind::pinned) {
            barrier.release();
        } else {
            barrier.release_from(other);
            other.sync();
        }
    });
    wait_until(ready, 1);
    barrier.block(blocked);
    for (uint32_t salt = 0; salt < launch_count; salt++, returned_count++)
        LAUNCH(update_state, SINGLE_THREAD, blocked, state, salt);
    blocked.sync();
    releaser.join();
    EXPECT_EQ(read_word(state), compute_state(launch_count));
}

CASE(launches_behind_wait_released_by_cpu) { launches_behind_wait(MemoryKind::pinned); }
CASE(launches_behind_wait_released_by_stream) { launches_behind_wait(MemoryKind::device); }

CASE(many_threads) {
    constexpr uint32_t thread_count = 16, round_count = 25, count = 3000;
    std::vector<std::thread> threads;
    for (uint32_t thread_index = 0; thread_index < thread_count; thread_index++) {
        threads.emplace_back([thread_index] {
            Buffer<> device(MemoryKind::device, count),
                host(thread_index % 2 ? MemoryKind::pinned : MemoryKind::pageable, count);
            Stream stream;
            for (uint32_t i = 0; i < count; i++) host[i] = i;
            for (uint32_t round = 1; round <= round_count; round++) {
                OK(cudaMemcpyAsync(device, host, host.bytes, HOST_TO_DEVICE, stream));
                LAUNCH(add_words, MULTI_BLOCK, stream, device, device, count, thread_index + 1);
                OK(cudaMemcpyAsync(host, device, host.bytes, DEVICE_TO_HOST, stream));
                stream.sync();
                EXPECT_EACH(host, count, i + round * (thread_index + 1));
            }
        });
    }
    for (auto &thread : threads) thread.join();
}

CASE(work_during_long_synchronize) {
    Buffer<> state(MemoryKind::device, 1), result(MemoryKind::pinned, 1);
    Stream blocked, unblocked;
    StreamBarrier barrier;
    std::atomic<uint32_t> stage = 0;
    barrier.block(blocked);
    std::thread waiter([&] {
        stage = 1;
        blocked.sync();
        stage = 2;
    });
    wait_until(stage, 1);
    sleep_ms(50);
    for (uint32_t salt = 0; salt < 100; salt++) {
        LAUNCH(update_state, SINGLE_THREAD, unblocked, state, salt);
        OK(cudaMemcpyAsync(result, state, result.bytes, DEVICE_TO_HOST, unblocked));
        unblocked.sync();
        EXPECT_EQ(result[0], compute_state(salt + 1));
    }
    EXPECT_EQ(stage.load(), 1);
    barrier.release();
    waiter.join();
}

// A read into pageable memory leaves its stream idle. A synchronize must still wait for later work.
CASE(synchronize_after_read) {
    Buffer<> state(MemoryKind::device, 1);
    Stream first, second;
    uint32_t word;
    std::atomic<uint32_t> next_step = 0;
    auto wait_for_step = [&](uint32_t expected) {
        while (next_step != expected) std::this_thread::yield();
    };
    auto enqueue_delay = [](cudaStream_t stream) { LAUNCH(delay_stream, SINGLE_THREAD, stream, 2); };
    auto enqueue_read = [&](cudaStream_t stream) {
        OK(cudaMemcpyAsync(&word, state, sizeof word, DEVICE_TO_HOST, stream));
    };
    auto expect_idle_after_sync = [](cudaStream_t stream) {
        OK(cudaStreamSynchronize(stream));
        OK(cudaStreamQuery(stream));
    };
    constexpr uint32_t round_count = 20;
    std::thread other([&] {
        for (uint32_t round = 0; round < round_count; round++, next_step++) {
            wait_for_step(2 * round + 1);
            enqueue_delay(first);
        }
    });
    for (uint32_t round = 0; round < round_count; round++) {
        enqueue_read(first), enqueue_delay(first), expect_idle_after_sync(first);
        enqueue_delay(second), enqueue_read(first), expect_idle_after_sync(second);
        enqueue_delay(second), enqueue_read(0), expect_idle_after_sync(second);
        enqueue_read(first), next_step++, wait_for_step(2 * round + 2), expect_idle_after_sync(first);
    }
    other.join();
}
