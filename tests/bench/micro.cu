// Benchmarks of single calls and copies. An optional command-line argument is a number of MiB to pin at start-up, which
// only copies use.
#include "benchmark.h"

#include <algorithm>
#include <thread>
#include <vector>

// rows.py has the same constant, to convert the time of one copy to a rate.
constexpr size_t DEFAULT_COPY_BYTES = 256 << 20;
// Well below the depth of a hardware queue, so that no launch waits for the GPU.
constexpr int BURST_LENGTH = 400;

// A buffer that is allocated on first use, during the warm-up, and reallocated when a larger size is required.
struct LazyBuffer {
    cudaError_t (*allocate)(void **, size_t), (*release)(void *);
    void *start = nullptr;
    size_t size = 0;
    // The number of words that hold upload data.
    size_t filled_words = 0;

    uint32_t *operator()(size_t required_bytes = DEFAULT_COPY_BYTES) {
        if (required_bytes > size) {
            OK(release(start));
            filled_words = 0;
            OK(allocate(&start, size = std::max(required_bytes, DEFAULT_COPY_BYTES)));
        }
        return (uint32_t *)start;
    }

    // Fills an upload with varied floats, so that no layer can benefit from compressible data.
    void prepare(bool upload, size_t words) {
        auto host = (uint32_t *)start;
        for (size_t i = filled_words; upload && i < words; i++) host[i] = 0x3f800000 | advance_state(i, 1) >> 9;
        filled_words = upload ? std::max(filled_words, words) : 0;
    }
};

static LazyBuffer device = {cudaMalloc, cudaFree}, pinned = {cudaMallocHost, cudaFreeHost};
static LazyBuffer pageable = {[](void **start, size_t size) { return *start = calloc(size, 1), cudaSuccess; },
                              [](void *start) { return free(start), cudaSuccess; }};

static void launch() { update_state<<<1, 1>>>(device(), 1); }

static double time_launch_call() {
    constexpr int bursts = 40;
    double total = 0;
    for (int burst = 0; burst < bursts; burst++) {
        total += time_calls(BURST_LENGTH, launch);
        synchronize();
    }
    return total / bursts;
}

static double time_sustained_launches() {
    constexpr int launches = 20000;
    double queueing = time_calls(launches, launch);
    return queueing + time_calls(1, synchronize) / launches;
}

static double time_launch_and_synchronize() {
    return time_calls(3000, [] {
        launch();
        synchronize();
    });
}

static double time_launch_bursts(size_t count) {
    return time_calls(count,
                      [] {
                          for (int i = 0; i < BURST_LENGTH; i++) launch();
                          synchronize();
                      }) /
           BURST_LENGTH;
}

static double time_word_read() {
    uint32_t word;
    return time_calls(3000, [&] { OK(cudaMemcpy(&word, device(), sizeof word, cudaMemcpyDeviceToHost)); });
}

static double time_copy(LazyBuffer &memory, cudaMemcpyKind direction, size_t bytes) {
    bool is_upload = direction == cudaMemcpyHostToDevice;
    size_t count = bytes / 4;
    uint32_t *host = memory(bytes), *gpu = device(bytes);
    memory.prepare(is_upload, count);
    if (!is_upload) fill_sequence<<<1024, 256>>>(gpu, count, 1);
    synchronize();
    double seconds =
        time_calls(std::clamp<size_t>(2 * DEFAULT_COPY_BYTES / bytes, 1,
                                      bytes < (1 << 20)    ? 100
                                      : bytes < (32 << 20) ? 10
                                                           : 2),
                   [&] {
                       OK(cudaMemcpyAsync(is_upload ? gpu : host, is_upload ? host : gpu, bytes, direction));
                       synchronize();
                   });
    uint32_t last;
    OK(cudaMemcpy(&last, gpu + count - 1, sizeof last, cudaMemcpyDeviceToHost));
    EXPECT_EQ(host[count - 1], last);
    return seconds;
}

// Returns the time of a launch and a synchronize, just after a large pinned copy has been queued on another stream.
static double time_launch_during_copy(cudaMemcpyKind direction) {
    // Few enough launches that they finish before the copy does, even natively.
    constexpr int copies = 4, iteration_count = 100;
    bool is_upload = direction == cudaMemcpyHostToDevice;
    uint32_t *word = device(DEFAULT_COPY_BYTES + 4) + DEFAULT_COPY_BYTES / 4, *gpu = device(), *host = pinned();
    pinned.prepare(is_upload, DEFAULT_COPY_BYTES / 4);
    cudaStream_t large, small;
    for (auto stream : {&large, &small}) OK(cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking));
    double total = 0;
    for (int i = 0; i < copies; i++) {
        OK(cudaMemcpyAsync(is_upload ? gpu : host, is_upload ? host : gpu, DEFAULT_COPY_BYTES, direction, large));
        total += time_calls(iteration_count, [&] {
            update_state<<<1, 1, 0, small>>>(word, 1);
            OK(cudaStreamSynchronize(small));
        });
        OK(cudaStreamSynchronize(large));
    }
    for (auto stream : {large, small}) OK(cudaStreamDestroy(stream));
    return total / copies;
}

static void pin_for_copies(size_t bytes) {
    size_t part = std::min(bytes, DEFAULT_COPY_BYTES);
    char *host = (char *)pinned(bytes);
    for (size_t done = 0; done + part <= bytes; done += part) {
        bool is_upload = done / part % 2;
        void *pointers[] = {host + done, device()};
        OK(cudaMemcpyAsync(pointers[is_upload], pointers[!is_upload], part,
                           is_upload ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost));
        synchronize();
    }
}

// Makes at least `count` calls, half of which cross the link. Objects are created and destroyed every 8,000 calls.
static double time_mixed_calls(size_t count) {
    constexpr int iteration_count = 1000, calls_per_iteration = 8, bytes = 1 << 20;
    uint32_t *word = device();
    return time_calls(count / (iteration_count * calls_per_iteration) + 1,
                      [&] {
                          cudaStream_t stream;
                          cudaEvent_t event;
                          void *memory;
                          OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
                          OK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
                          OK(cudaMalloc(&memory, bytes));
                          for (int iteration = 0; iteration < iteration_count; iteration++) {
                              int ordinal;
                              cudaStreamCaptureStatus capture;
                              update_state<<<1, 1, 0, stream>>>(word, 1);
                              for (int i = 0; i < 2; i++) {
                                  OK(cudaEventRecord(event, stream));
                                  OK(cudaGetDevice(&ordinal));
                                  OK(cudaStreamIsCapturing(stream, &capture));
                              }
                              OK(cudaStreamWaitEvent(stream, event));
                          }
                          OK(cudaMemcpyAsync(memory, pinned(), bytes, cudaMemcpyHostToDevice, stream));
                          OK(cudaMemcpyAsync(pinned() + bytes, memory, bytes, cudaMemcpyDeviceToHost, stream));
                          OK(cudaLaunchHostFunc(stream, [](void *) {}, nullptr));
                          OK(cudaStreamSynchronize(stream));
                          OK(cudaFree(memory));
                          OK(cudaEventDestroy(event));
                          OK(cudaStreamDestroy(stream));
                      }) /
           (iteration_count * calls_per_iteration);
}

// Returns the resident bytes that CUDA adds to the process, once its rings have wrapped and its staging buffers are
// full.
static double measure_footprint() {
    constexpr size_t bytes = 64 << 20;
    std::fill_n(pageable(bytes), bytes / 4, 1);
    double before = get_resident_bytes();
    time_launch_bursts(100);
    for (auto direction : {cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost}) time_copy(pageable, direction, bytes);
    return get_resident_bytes() - before;
}

// Returns the time per iteration over `count` threads. An iteration is ten launches and a read on a per-thread stream.
static double time_threads(size_t count) {
    constexpr int iteration_count = 3200;
    auto run_iterations = [count](uint32_t *word) {
        uint32_t result;
        time_calls(iteration_count / count, [&] {
            for (int i = 0; i < 10; i++) update_state<<<1, 1, 0, cudaStreamPerThread>>>(word, 1);
            OK(cudaMemcpyAsync(&result, word, sizeof result, cudaMemcpyDeviceToHost, cudaStreamPerThread));
            OK(cudaStreamSynchronize(cudaStreamPerThread));
        });
    };
    return time_calls(1,
                      [&] {
                          std::vector<std::thread> threads;
                          for (size_t index = 0; index < count; index++)
                              threads.emplace_back(run_iterations, device() + index);
                          for (auto &thread : threads) thread.join();
                      }) /
           iteration_count;
}

int main(int argc, char **argv) {
    if (argc > 1) pin_for_copies(std::stoul(argv[1]) << 20);
    serve_requests(
        {
            // These two are meaningful only as a process's first request.
            {"footprint", [](size_t) { return measure_footprint(); }},
            {"first-context", [](size_t) { return time_calls(1, [] { OK(cudaFree(nullptr)); }); }},
            {"launch-caller", [](size_t) { return time_launch_call(); }},
            {"launch-sustained", [](size_t) { return time_sustained_launches(); }},
            {"launch-sync", [](size_t) { return time_launch_and_synchronize(); }},
            {"read", [](size_t) { return time_word_read(); }},
            {"pinned-upload", [](size_t bytes) { return time_copy(pinned, cudaMemcpyHostToDevice, bytes); }},
            {"pinned-download", [](size_t bytes) { return time_copy(pinned, cudaMemcpyDeviceToHost, bytes); }},
            {"pageable-upload", [](size_t bytes) { return time_copy(pageable, cudaMemcpyHostToDevice, bytes); }},
            {"pageable-download", [](size_t bytes) { return time_copy(pageable, cudaMemcpyDeviceToHost, bytes); }},
            {"resident", [](size_t) { return get_resident_bytes(); }},
            {"bursts", time_launch_bursts},
            {"calls", time_mixed_calls},
            {"synchronise", [](size_t) { return time_calls(5000, synchronize); }},
            {"beside-upload", [](size_t) { return time_launch_during_copy(cudaMemcpyHostToDevice); }},
            {"beside-download", [](size_t) { return time_launch_during_copy(cudaMemcpyDeviceToHost); }},
            {"threads", time_threads},
            {"eight-threads", [](size_t) { return time_threads(8); }},
        },
        DEFAULT_COPY_BYTES);
}
