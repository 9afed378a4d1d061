// Benchmarks of short sequences of calls that are common in C++ programs. Each time includes the final synchronization,
// so that work which is merely queued counts too.
#include "benchmark.h"

#include <thrust/device_vector.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

static uint32_t *word;
static cudaStream_t stream;

static void launch(uint32_t *state = word) { update_state<<<1, 1, 0, stream>>>(state, 1); }

template <typename Action> static double time_until_idle(int count, Action action) {
    double seconds = time_calls(count, action);
    return seconds + time_calls(1, [] { OK(cudaDeviceSynchronize()); }) / count;
}

static double time_small_uploads(size_t) {
    uint32_t value = 0, uploaded;
    double seconds = time_until_idle(5000, [&] { OK(cudaMemcpy(word, &++value, sizeof value, cudaMemcpyHostToDevice)); });
    OK(cudaMemcpy(&uploaded, word, sizeof uploaded, cudaMemcpyDeviceToHost));
    EXPECT_EQ(uploaded, value);
    return seconds;
}

static double time_event_life_cycle(size_t) {
    return time_until_idle(10000, [] {
        cudaEvent_t event;
        OK(cudaEventCreate(&event));
        OK(cudaEventRecord(event, stream));
        OK(cudaEventDestroy(event));
    });
}

static double time_event_query(size_t) {
    cudaEvent_t event;
    OK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    double seconds = time_until_idle(5000, [&] {
        launch();
        OK(cudaEventRecord(event, stream));
        cudaError_t status = cudaEventQuery(event);
        EXPECT(status == cudaSuccess || status == cudaErrorNotReady);
    });
    OK(cudaEventDestroy(event));
    return seconds;
}

static double time_pool_allocations(size_t) {
    return time_until_idle(5000, [] {
        uint32_t *scratch;
        OK(cudaMallocAsync(&scratch, 1 << 20, stream));
        launch(scratch);
        OK(cudaFreeAsync(scratch, stream));
    });
}

static double time_capture(size_t) {
    return time_until_idle(50, [] {
        cudaGraph_t graph;
        cudaGraphExec_t executable;
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        for (int i = 0; i < 200; i++) launch();
        OK(cudaStreamEndCapture(stream, &graph));
        OK(cudaGraphInstantiate(&executable, graph));
        OK(cudaGraphExecDestroy(executable));
        OK(cudaGraphDestroy(graph));
    });
}

struct Scramble {
    __device__ uint32_t operator()(uint32_t index) const { return advance_state(index, 1); }
};

static double time_thrust(size_t) {
    constexpr uint32_t count = 100'000;
    uint32_t expected = 0;
    for (uint32_t i = 0; i < count; i++) expected += advance_state(i, 1);
    return time_until_idle(100, [&] {
        thrust::device_vector<uint32_t> values(count);
        thrust::tabulate(values.begin(), values.end(), Scramble());
        thrust::sort(values.begin(), values.end());
        EXPECT_EQ(thrust::reduce(values.begin(), values.end()), expected);
    });
}

int main() {
    OK(cudaMalloc(&word, sizeof *word));
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    serve_requests(
        {
            {"small-upload", time_small_uploads},
            {"event-life-cycle", time_event_life_cycle},
            {"event-query", time_event_query},
            {"pool-allocation", time_pool_allocations},
            {"capture", time_capture},
            {"thrust", time_thrust},
        },
        0);
}
