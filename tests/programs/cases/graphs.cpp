// Stream capture and replay.
#include "support.h"

#include <thread>

static cudaStreamCaptureStatus get_capture_status(cudaStream_t stream) {
    cudaStreamCaptureStatus status;
    OK(cudaStreamIsCapturing(stream, &status));
    return status;
}

static cudaGraphExec_t end_capture_and_instantiate(cudaStream_t stream, size_t expected_node_count) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    size_t node_count;
    OK(cudaStreamEndCapture(stream, &graph));
    EXPECT_EQ(get_capture_status(stream), cudaStreamCaptureStatusNone);
    OK(cudaGraphGetNodes(graph, nullptr, &node_count));
    EXPECT_EQ(node_count, expected_node_count);
    OK(cudaGraphInstantiate(&executable, graph, 0));
    OK(cudaGraphDestroy(graph));
    return executable;
}

CASE(graph_replays_pinned_copies) {
    for (uint32_t count : {SMALL_COUNT, LARGE_COUNT}) {
        Buffer<> input(MemoryKind::pinned, count), output(MemoryKind::pinned, count), device(MemoryKind::device, count);
        Stream stream;
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        EXPECT_EQ(get_capture_status(stream), cudaStreamCaptureStatusActive);
        OK(cudaMemcpyAsync(device, input, input.bytes, HOST_TO_DEVICE, stream));
        LAUNCH(add_words, MULTI_BLOCK, stream, device, device, count, 9);
        OK(cudaMemcpyAsync(output, device, output.bytes, DEVICE_TO_HOST, stream));
        cudaGraphExec_t graph = end_capture_and_instantiate(stream, 3);
        OK(cudaDeviceSynchronize());
        EXPECT_EACH(output, count, 0);
        for (uint32_t round = 1; round <= 3; round++) {
            for (uint32_t i = 0; i < count; i++) input[i] = round * i;
            OK(cudaGraphLaunch(graph, stream));
            stream.sync();
            EXPECT_EACH(output, count, round * i + 9);
        }
        OK(cudaGraphExecDestroy(graph));
    }
}

CASE(graph_captures_two_streams) {
    Buffer<> state(MemoryKind::device, 1);
    Stream origin, branch;
    Event forked(cudaEventDisableTiming), joined(cudaEventDisableTiming);
    OK(cudaStreamBeginCapture(origin, cudaStreamCaptureModeGlobal));
    LAUNCH(update_state, SINGLE_THREAD, origin, state, 0);
    OK(cudaEventRecord(forked, origin));
    OK(cudaStreamWaitEvent(branch, forked, 0));
    EXPECT_EQ(get_capture_status(branch), cudaStreamCaptureStatusActive);
    LAUNCH(update_state, SINGLE_THREAD, branch, state, 1);
    OK(cudaEventRecord(joined, branch));
    OK(cudaStreamWaitEvent(origin, joined, 0));
    LAUNCH(update_state, SINGLE_THREAD, origin, state, 2);
    cudaGraphExec_t graph = end_capture_and_instantiate(origin, 3);
    EXPECT_EQ(get_capture_status(branch), cudaStreamCaptureStatusNone);
    OK(cudaGraphLaunch(graph, origin));
    OK(cudaGraphLaunch(graph, origin));
    EXPECT_EQ(read_word(state, origin), compute_state(3, compute_state(3)));
    OK(cudaGraphExecDestroy(graph));
}

CASE(capture_invalidated_by_synchronize) {
    Buffer<> state(MemoryKind::device, 1);
    Stream stream;
    cudaGraph_t graph;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    LAUNCH(update_state, SINGLE_THREAD, stream, state, 1);
    EXPECT_STATUS(cudaStreamSynchronize(stream), cudaErrorStreamCaptureUnsupported);
    EXPECT_EQ(get_capture_status(stream), cudaStreamCaptureStatusInvalidated);
    EXPECT_STATUS(try_launch(update_state, SINGLE_THREAD, stream, state, 2), cudaErrorStreamCaptureInvalidated);
    EXPECT_STATUS(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
    LAUNCH(update_state, SINGLE_THREAD, stream, state, 3);
    EXPECT_EQ(read_word(state, stream), 3);
}

// A thread-local capture forbids allocation only on its own thread, and only until that thread selects relaxed mode.
CASE(capture_modes_are_per_thread) {
    Stream stream;
    void *memory[3];
    cudaGraph_t graph;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    std::thread([&] { OK(cudaMalloc(&memory[0], 100)); }).join();
    OK(cudaThreadExchangeStreamCaptureMode(&mode));
    EXPECT_EQ(mode, cudaStreamCaptureModeGlobal);
    OK(cudaMalloc(&memory[1], 100));
    OK(cudaThreadExchangeStreamCaptureMode(&mode));
    EXPECT_EQ(get_capture_status(stream), cudaStreamCaptureStatusActive);
    EXPECT_STATUS(cudaMalloc(&memory[2], 100), cudaErrorStreamCaptureUnsupported);
    EXPECT_STATUS(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
    OK(cudaFree(memory[0]));
    OK(cudaFree(memory[1]));
}
