// Calls that the client answers itself, withholds or posts still have their native results.
#include "host_memory.h"

#include <cmath>
#include <set>
#include <thread>
#include <vector>

// A new event may have the handle of a destroyed one whose record is still pending.
CASE(new_event_is_unrecorded) {
    Stream blocked, other;
    Event start;
    StreamBarrier barrier;
    OK(cudaEventRecord(start, other));
    barrier.block(blocked);
    for (int round = 0; round < 200; round++) {
        Event event;
        float milliseconds;
        OK(cudaEventQuery(event));
        OK(cudaEventSynchronize(event));
        OK(cudaStreamWaitEvent(other, event));
        other.sync();
        EXPECT_STATUS(cudaEventElapsedTime(&milliseconds, start, event), cudaErrorInvalidResourceHandle);
        OK(cudaEventRecord(event, blocked));
        EXPECT_STATUS(cudaEventQuery(event), cudaErrorNotReady);
    }
    barrier.release();
    blocked.sync();
}

CASE(live_events_are_distinct) {
    std::vector<Event> events(1000);
    EXPECT_EQ(std::set<cudaEvent_t>(events.begin(), events.end()).size(), events.size());
}

CASE(event_query_follows_last_record) {
    Stream stream;
    Event event;
    for (int round = 0; round < 3; round++) {
        StreamBarrier barrier;
        barrier.block(stream);
        OK(cudaEventRecord(event, stream));
        sleep_ms(2);
        EXPECT_STATUS(cudaEventQuery(event), cudaErrorNotReady);
        barrier.release();
        stream.sync();
        for (int query = 0; query < 2; query++) OK(cudaEventQuery(event));
    }
}

CASE(event_timers_follow_last_record) {
    Stream stream;
    Event events[3];
    load_kernels();
    for (uint32_t round = 0; round < 6; round++) {
        const uint32_t slow_index = round % 2;
        for (uint32_t index = 0; index < 3; index++) {
            OK(cudaEventRecord(events[index], stream));
            if (index == slow_index) LAUNCH(delay_stream, SINGLE_THREAD, stream, 20);
        }
        OK(cudaEventSynchronize(events[2]));
        float intervals[2];
        for (int index : {0, 1}) OK(cudaEventElapsedTime(&intervals[index], events[index], events[index + 1]));
        EXPECT(intervals[slow_index] > 5);
        float total;
        OK(cudaEventElapsedTime(&total, events[0], events[2]));
        EXPECT(std::abs(intervals[0] + intervals[1] - total) < 0.01);
    }
}

// Each upload synchronizes the legacy stream, so all but the last are complete for a kernel on any stream.
CASE(small_uploads_synchronize) {
    constexpr uint32_t count = 300;
    Buffer<> words(MemoryKind::device, count + 1), result(MemoryKind::pinned, count), flag(MemoryKind::pinned, 1);
    Stream stream;
    load_kernels();
    for (uint32_t round = 1; round <= 5; round++) {
        LAUNCH(delay_stream, SINGLE_THREAD, 0, 5);
        LAUNCH(fill_sequence, SINGLE_THREAD, 0, flag, 1, round);
        for (uint32_t i = 0; i <= count; i++) {
            uint32_t value = round * i;
            OK(cudaMemcpy(words + i, &value, sizeof value, HOST_TO_DEVICE));
            EXPECT_EQ(flag[0], round);
        }
        std::thread([&] { LAUNCH(add_words, MULTI_BLOCK, stream, result, words, count, 1); }).join();
        stream.sync();
        EXPECT_EACH(result, count, round * i + 1);
    }
}

CASE(freed_blocks_reach_their_pool) {
    Buffer<> total(MemoryKind::device, 1);
    cudaMemPool_t pool;
    OK(cudaDeviceGetMemPool(&pool, 0));
    for (uint32_t round = 1; round <= 3; round++) {
        {
            Stream stream;
            for (int i = 0; i < 100; i++) {
                uint32_t *scratch[2];
                for (auto &block : scratch) OK(cudaMallocAsync((void **)&block, MIB, stream));
                EXPECT(scratch[0] != scratch[1]);
                LAUNCH(fill_sequence, SINGLE_THREAD, stream, scratch[0], 1, 1);
                LAUNCH(add_words, SINGLE_THREAD, stream, scratch[1], total, 1, 1);
                LAUNCH(add_words, SINGLE_THREAD, stream, total, scratch[1], 1, 0);
                for (auto block : scratch) OK(cudaFreeAsync(block, stream));
            }
        }
        OK(cudaDeviceSynchronize());
        uint64_t used_bytes;
        OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &used_bytes));
        EXPECT_EQ(used_bytes, 0);
        EXPECT_EQ(read_word(total), 100 * round);
    }
}

static cudaStreamCaptureStatus get_capture_status(cudaStream_t stream) {
    cudaStreamCaptureStatus status;
    OK(cudaStreamIsCapturing(stream, &status));
    return status;
}

CASE(capture_state_follows_joins_and_errors) {
    Buffer<> state(MemoryKind::device, 1);
    Stream origin, joined;
    Event event;
    LAUNCH(update_state, SINGLE_THREAD, origin, state, 0);
    for (int round = 0; round < 2; round++) {
        OK(cudaStreamBeginCapture(origin, cudaStreamCaptureModeGlobal));
        LAUNCH(update_state, SINGLE_THREAD, origin, state, 1);
        OK(cudaEventRecord(event, origin));
        EXPECT_EQ(get_capture_status(joined), cudaStreamCaptureStatusNone);
        OK(cudaStreamWaitEvent(joined, event));
        EXPECT_EQ(get_capture_status(joined), cudaStreamCaptureStatusActive);
        EXPECT_EQ(get_capture_status(origin), cudaStreamCaptureStatusActive);
        EXPECT_STATUS(cudaStreamSynchronize(origin), cudaErrorStreamCaptureUnsupported);
        EXPECT_EQ(get_capture_status(origin), cudaStreamCaptureStatusInvalidated);
        EXPECT_STATUS(try_launch(update_state, SINGLE_THREAD, origin, state, 2), cudaErrorStreamCaptureInvalidated);
        cudaGraph_t graph;
        EXPECT_STATUS(cudaStreamEndCapture(origin, &graph), cudaErrorStreamCaptureInvalidated);
        EXPECT_EQ(get_capture_status(origin), cudaStreamCaptureStatusNone);
    }
    EXPECT_EQ(read_word(state, origin), advance_state(0, 0));
}
