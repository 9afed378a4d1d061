// Work on a stream takes effect in order, and reads host memory only when it executes.
#include "support.h"

#include <chrono>

static void download_then_upload(uint32_t count) {
    Buffer<> source(MemoryKind::device, count), target(MemoryKind::device, count), staging(MemoryKind::pinned, count);
    Stream stream;
    for (uint32_t round = 1; round <= 3; round++) {
        // The delay lets every call return before the first copy starts.
        LAUNCH(delay_stream, SINGLE_THREAD, stream, 10);
        LAUNCH(fill_sequence, MULTI_BLOCK, stream, source, count, round * 1000);
        OK(cudaMemcpyAsync(staging, source, staging.bytes, DEVICE_TO_HOST, stream));
        OK(cudaMemcpyAsync(target, staging, staging.bytes, HOST_TO_DEVICE, stream));
        stream.sync();
        EXPECT_EACH(staging, count, round * 1000 + i);
        EXPECT_ON_DEVICE(target, count, round * 1000 + i);
    }
}

CASE(download_then_upload_small) { download_then_upload(SMALL_COUNT); }
CASE(download_then_upload_large) { download_then_upload(LARGE_COUNT); }

static void fill_while_upload_waits(uint32_t count) {
    Buffer<> target(MemoryKind::device, count), source(MemoryKind::pinned, count);
    Stream stream;
    StreamBarrier barrier;
    barrier.block(stream);
    OK(cudaMemcpyAsync(target, source, source.bytes, HOST_TO_DEVICE, stream));
    sleep_ms(20);
    for (uint32_t i = 0; i < count; i++) source[i] = 7 + i;
    barrier.release();
    stream.sync();
    EXPECT_ON_DEVICE(target, count, 7 + i);
}

CASE(fill_while_upload_waits_small) { fill_while_upload_waits(SMALL_COUNT); }
CASE(fill_while_upload_waits_large) { fill_while_upload_waits(LARGE_COUNT); }

CASE(reuse_after_upload_event) {
    constexpr uint32_t round_count = 20, count = 5000;
    Buffer<> target(MemoryKind::device, round_count * count), source(MemoryKind::pinned, count);
    Stream stream;
    Event uploaded(cudaEventDisableTiming);
    for (uint32_t round = 0; round < round_count; round++) {
        for (uint32_t i = 0; i < count; i++) source[i] = round * count + i;
        OK(cudaMemcpyAsync(target + round * count, source, source.bytes, HOST_TO_DEVICE, stream));
        OK(cudaEventRecord(uploaded, stream));
        if (round % 2) OK(cudaEventSynchronize(uploaded));
        else
            while (cudaEventQuery(uploaded) == cudaErrorNotReady) sleep_ms(1);
    }
    EXPECT_ON_DEVICE(target, round_count * count, i);
}

CASE(host_function_between_copies) {
    for (uint32_t count : {SMALL_COUNT, LARGE_COUNT}) {
        Buffer<> device(MemoryKind::device, count), staging(MemoryKind::pinned, count);
        Stream stream;
        struct WordRange {
            uint32_t *start, count;
        } words = {staging, count};
        cudaHostFn_t triple_words = [](void *data) {
            auto words = (WordRange *)data;
            for (uint32_t i = 0; i < words->count; i++) words->start[i] *= 3;
        };
        LAUNCH(fill_sequence, MULTI_BLOCK, stream, device, count, 1);
        OK(cudaMemcpyAsync(staging, device, staging.bytes, DEVICE_TO_HOST, stream));
        OK(cudaLaunchHostFunc(stream, triple_words, &words));
        OK(cudaMemcpyAsync(device, staging, staging.bytes, HOST_TO_DEVICE, stream));
        LAUNCH(add_words, MULTI_BLOCK, stream, device, device, count, 2);
        stream.sync();
        EXPECT_ON_DEVICE(device, count, 3 * (1 + i) + 2);
    }
}

CASE(stream_callback) {
    Stream stream;
    StreamBarrier barrier;
    struct CallbackRecord {
        cudaStream_t stream = nullptr;
        cudaError_t status = cudaErrorUnknown;
        int call_count = 0;
    } record;
    cudaStreamCallback_t record_callback = [](cudaStream_t stream, cudaError_t status, void *data) {
        auto record = (CallbackRecord *)data;
        record->stream = stream;
        record->status = status;
        __atomic_add_fetch(&record->call_count, 1, __ATOMIC_SEQ_CST);
    };
    // The first callback starts the driver's callback thread.
    OK(cudaStreamAddCallback(stream, record_callback, &record, 0));
    stream.sync();
    barrier.block(stream);
    OK(cudaStreamAddCallback(stream, record_callback, &record, 0));
    sleep_ms(20);
    EXPECT_EQ(__atomic_load_n(&record.call_count, __ATOMIC_SEQ_CST), 1);
    barrier.release();
    stream.sync();
    EXPECT_EQ(record.call_count, 2);
    EXPECT(record.stream == stream && record.status == cudaSuccess);
}

CASE(legacy_stream_orders_blocking_streams) {
    Buffer<> state(MemoryKind::device, 1);
    Stream first(cudaStreamDefault), second(cudaStreamDefault);
    load_kernels();
    LAUNCH(delay_stream, SINGLE_THREAD, first, 20);
    LAUNCH(update_state, SINGLE_THREAD, first, state, 0);
    LAUNCH(update_state, SINGLE_THREAD, first, state, 1);
    LAUNCH(update_state, SINGLE_THREAD, 0, state, 2);
    LAUNCH(update_state, SINGLE_THREAD, second, state, 3);
    EXPECT_EQ(read_word(state, second), compute_state(4));
}

CASE(events_and_timing) {
    using Clock = std::chrono::steady_clock;
    Buffer<> state(MemoryKind::device, 1);
    Stream first, second;
    Event start, end, untimed(cudaEventDisableTiming);
    StreamBarrier barrier;
    float milliseconds;
    OK(cudaEventQuery(end));
    EXPECT_STATUS(cudaEventElapsedTime(&milliseconds, start, end), cudaErrorInvalidResourceHandle);

    auto start_time = Clock::now();
    OK(cudaEventRecord(start, first));
    OK(cudaEventSynchronize(start));
    barrier.block(first);
    LAUNCH(update_state, SINGLE_THREAD, first, state, 1);
    OK(cudaEventRecord(end, first));
    OK(cudaStreamWaitEvent(second, end, 0));
    LAUNCH(update_state, SINGLE_THREAD, second, state, 2);
    OK(cudaEventRecord(untimed, second));
    sleep_ms(50);
    EXPECT_STATUS(cudaEventQuery(end), cudaErrorNotReady);
    EXPECT_STATUS(cudaStreamQuery(second), cudaErrorNotReady);
    EXPECT_STATUS(cudaEventElapsedTime(&milliseconds, start, end), cudaErrorNotReady);
    barrier.release();
    OK(cudaEventSynchronize(untimed));
    std::chrono::duration<float, std::milli> wall_time = Clock::now() - start_time;

    OK(cudaEventQuery(end));
    OK(cudaEventElapsedTime(&milliseconds, start, end));
    if (milliseconds < 45 || milliseconds > wall_time.count() + 5)
        DIE("the events measured %g ms, and the wall clock %g ms", milliseconds, wall_time.count());
    EXPECT_STATUS(cudaEventElapsedTime(&milliseconds, start, untimed), cudaErrorInvalidResourceHandle);
    EXPECT_EQ(read_word(state), advance_state(advance_state(0, 1), 2));
}

CASE(stream_ordered_allocation) {
    constexpr uint32_t round_count = 20, count = 10000;
    Buffer<> results(MemoryKind::device, round_count * count);
    Stream stream;
    for (uint32_t round = 0; round < round_count; round++) {
        uint32_t *temporary;
        OK(cudaMallocAsync((void **)&temporary, count * sizeof *temporary, stream));
        LAUNCH(delay_stream, SINGLE_THREAD, stream, 1);
        LAUNCH(fill_sequence, MULTI_BLOCK, stream, temporary, count, round * count);
        OK(cudaMemcpyAsync(results + round * count, temporary, count * sizeof *temporary, cudaMemcpyDefault, stream));
        OK(cudaFreeAsync(temporary, stream));
    }
    stream.sync();
    EXPECT_ON_DEVICE(results, round_count * count, i);
}

// Each host function returns before the next starts, and before any later operation on the stream.
CASE(consecutive_host_functions) {
    load_kernels();
    static std::atomic<uint32_t> finished_count;
    Buffer<> flag(MemoryKind::pinned, 1), uploaded(MemoryKind::device, 1);
    Stream stream, other;
    Event event;
    auto increment_after_delay = [](void *word) {
        sleep_ms(2);
        *(uint32_t *)word = ++finished_count;
    };
    for (uint32_t round = 1; round <= 5; round++) {
        for (int i = 0; i < 4; i++) {
            OK(cudaEventRecord(event, other));
            OK(cudaStreamWaitEvent(stream, event));
            OK(cudaLaunchHostFunc(stream, increment_after_delay, flag));
        }
        if (round == 1) stream.sync();
        if (round == 2) OK(cudaDeviceSynchronize());
        if (round == 3)
            while (cudaStreamQuery(stream) == cudaErrorNotReady) continue;
        if (round == 4) {
            OK(cudaEventRecord(event, stream));
            OK(cudaEventSynchronize(event));
        }
        if (round == 5) {
            OK(cudaMemcpyAsync(uploaded, flag, 4, HOST_TO_DEVICE, stream));
            EXPECT_EQ(read_word(uploaded, stream), 4 * round);
        }
        EXPECT_EQ(finished_count.load(), 4 * round);
    }
}

// A stream synchronize must wait for another stream's download once it has waited for an event after that download.
CASE(download_visible_after_event_wait) {
    load_kernels();
    Buffer<> device(MemoryKind::device, LARGE_COUNT), host(MemoryKind::pinned, LARGE_COUNT);
    Stream copy_stream, other;
    Event event;
    for (uint32_t round = 1; round <= 3; round++) {
        LAUNCH(fill_sequence, MULTI_BLOCK, copy_stream, device, LARGE_COUNT, round);
        OK(cudaMemcpyAsync(host, device, host.bytes, DEVICE_TO_HOST, copy_stream));
        OK(cudaEventRecord(event, copy_stream));
        other.sync();
        OK(cudaStreamWaitEvent(other, event));
        other.sync();
        EXPECT_EQ(host[LARGE_COUNT - 1], round + LARGE_COUNT - 1);
        EXPECT_EACH(host, LARGE_COUNT, round + i);
    }
}

CASE(each_step_read_back) {
    Buffer<> state(MemoryKind::device, 1);
    Stream created_stream;
    uint32_t step_count = 0;
    for (cudaStream_t stream : {cudaStream_t(created_stream), cudaStreamLegacy}) {
        for (int i = 0; i < 500; i++) {
            LAUNCH(update_state, SINGLE_THREAD, stream, state, step_count++);
            EXPECT_EQ(read_word(state, stream), compute_state(step_count));
        }
    }
}
