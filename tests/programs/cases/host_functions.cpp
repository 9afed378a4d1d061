// Captures that begin while host functions are pending.
#include "support.h"

static void sleep_then_increment(void *counter) {
    sleep_ms(100);
    ++*(std::atomic<uint32_t> *)counter;
}

// The client lets the stream pass the second function before it has run, so later work has to be ordered explicitly.
static void enqueue_two_host_functions(cudaStream_t stream, std::atomic<uint32_t> &counter) {
    for (int i = 0; i < 2; i++) OK(cudaLaunchHostFunc(stream, sleep_then_increment, &counter));
}

static void expect_node_count(cudaStream_t origin, size_t expected) {
    cudaGraph_t graph;
    size_t count;
    OK(cudaStreamEndCapture(origin, &graph));
    OK(cudaGraphGetNodes(graph, nullptr, &count));
    EXPECT_EQ(count, expected);
    OK(cudaGraphDestroy(graph));
}

CASE(capture_after_host_functions) {
    Stream stream;
    std::atomic<uint32_t> counter{0};
    enqueue_two_host_functions(stream, counter);
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    expect_node_count(stream, 0);
    stream.sync();
    EXPECT_EQ(counter, 2);
}

CASE(capture_joined_after_host_functions) {
    Stream origin, branch;
    Event forked(cudaEventDisableTiming), joined(cudaEventDisableTiming);
    std::atomic<uint32_t> counter{0};
    enqueue_two_host_functions(branch, counter);
    OK(cudaStreamBeginCapture(origin, cudaStreamCaptureModeGlobal));
    OK(cudaEventRecord(forked, origin));
    OK(cudaStreamWaitEvent(branch, forked, 0));
    LAUNCH(no_op, SINGLE_THREAD, branch);
    OK(cudaEventRecord(joined, branch));
    OK(cudaStreamWaitEvent(origin, joined, 0));
    expect_node_count(origin, 1);
    branch.sync();
    EXPECT_EQ(counter, 2);
}

CASE(host_functions_finish_during_other_capture) {
    Stream captured, other;
    std::atomic<uint32_t> counter{0};
    enqueue_two_host_functions(other, counter);
    OK(cudaStreamBeginCapture(captured, cudaStreamCaptureModeRelaxed));
    other.sync();
    EXPECT_EQ(counter, 2);
    expect_node_count(captured, 0);
}
