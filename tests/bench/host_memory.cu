// Benchmarks of managed, mapped and registered memory. A request's argument is the allocation's size in bytes. An
// optional command-line argument limits that size, in MiB.
#include "benchmark.h"

#include <algorithm>
#include <stdlib.h>
#include <string.h>

constexpr size_t MIB = 1 << 20;
// The CPU initializes at most this much of an allocation, which keeps the set-up of the largest ones short.
constexpr size_t MAX_INITIALIZED_BYTES = 512 * MIB;
constexpr double SAMPLE_SECONDS = 0.05;
constexpr int BLOCK_COUNT = 4096, THREADS_PER_BLOCK = 256;

enum class MemoryKind { none, managed, mapped, registered };

// The one live allocation. A benchmark reuses it for as long as it is the benchmark being run.
static struct {
    std::string owner;
    MemoryKind kind = MemoryKind::none;
    size_t bytes = 0;
    uint32_t *host = nullptr, *device = nullptr;
} allocation;

static size_t max_bytes = SIZE_MAX;

static double release_memory(size_t = 0) {
    if (allocation.kind == MemoryKind::managed) OK(cudaFree(allocation.host));
    if (allocation.kind == MemoryKind::mapped) OK(cudaFreeHost(allocation.host));
    if (allocation.kind == MemoryKind::registered) {
        OK(cudaHostUnregister(allocation.host));
        free(allocation.host);
    }
    allocation = {};
    return 0;
}

// Launches kernels that make the GPU write every word of the allocation.
static void touch_on_gpu(uint32_t addend) {
    constexpr size_t max_count = 1 << 28;
    for (size_t offset = 0, count = allocation.bytes / 4; offset < count; offset += max_count) {
        uint32_t *words = allocation.device + offset;
        add_words<<<BLOCK_COUNT, THREADS_PER_BLOCK>>>(words, words, std::min(count - offset, max_count), addend);
    }
}

// Makes `allocation` a zero-initialized allocation for `owner`, unless it already belongs to `owner`.
static void prepare_memory(const std::string &owner, MemoryKind kind, size_t bytes) {
    bytes = std::min(bytes, max_bytes);
    if (allocation.owner == owner && allocation.kind == kind && allocation.bytes == bytes) return;
    release_memory();
    allocation = {owner, kind, bytes};
    void **host = (void **)&allocation.host;
    if (kind == MemoryKind::managed) {
        // Oversubscribing managed memory can hang the GPU.
        size_t free_bytes, total_bytes;
        OK(cudaMemGetInfo(&free_bytes, &total_bytes));
        if (bytes + bytes / 8 > free_bytes) DIE("%zu managed bytes do not fit in %zu free bytes", bytes, free_bytes);
        OK(cudaMallocManaged(host, bytes));
    } else if (kind == MemoryKind::mapped) {
        OK(cudaHostAlloc(host, bytes, cudaHostAllocMapped));
    } else {
        EXPECT(posix_memalign(host, getpagesize(), bytes) == 0);
        memset(*host, 0, bytes);
        OK(cudaHostRegister(*host, bytes, cudaHostRegisterMapped));
    }
    memset(*host, 0, std::min(bytes, MAX_INITIALIZED_BYTES));
    allocation.device = allocation.host;
    if (kind == MemoryKind::managed) touch_on_gpu(0);
    else OK(cudaHostGetDevicePointer((void **)&allocation.device, *host, 0));
    synchronize();
}

// Returns the mean seconds of `launch` and a synchronize. The first, untimed, launch migrates pages to the GPU. The
// duration is fixed, not the count, so that a slow implementation still responds in time.
template <typename Launch> static double time_launches(Launch launch) {
    auto launch_and_synchronize = [&] {
        launch();
        synchronize();
    };
    launch_and_synchronize();
    double seconds = 0;
    int count = 0;
    for (int batch = 1; seconds < SAMPLE_SECONDS; count += batch, batch *= 2)
        seconds += batch * time_calls(batch, launch_and_synchronize);
    return seconds / count;
}

// `bytes` is the size of both arrays together.
static double time_saxpy(size_t bytes) {
    prepare_memory("saxpy", MemoryKind::managed, bytes);
    const uint32_t count = allocation.bytes / 8;
    float *x = (float *)allocation.host, *y = x + count, expected = 0;
    x[count - 1] = 1, y[count - 1] = 0;
    double seconds = time_launches([&] {
        saxpy<<<BLOCK_COUNT, THREADS_PER_BLOCK>>>(2, x, y, count);
        expected += 2;
    });
    EXPECT(y[count - 1] == expected);
    return seconds;
}

static double time_histogram(size_t bytes) {
    constexpr uint32_t count = 262144;
    prepare_memory("histogram", MemoryKind::managed, bytes);
    const uint32_t bin_count = allocation.bytes / 4;
    uint32_t expected = allocation.host[0];
    double seconds = time_launches([&] {
        fill_histogram<<<count / THREADS_PER_BLOCK, THREADS_PER_BLOCK>>>(allocation.device, bin_count, count);
        expected += count / bin_count;
    });
    EXPECT_EQ(allocation.host[0], expected);
    return seconds;
}

static double time_word_update(MemoryKind kind, size_t bytes) {
    prepare_memory("word update", kind, bytes);
    uint32_t expected = allocation.host[0];
    double seconds = time_launches([&] {
        update_state<<<1, 1>>>(allocation.device, 1);
        expected = advance_state(expected, 1);
    });
    EXPECT_EQ(allocation.host[0], expected);
    return seconds;
}

// Sums on the CPU, and checks that every word equals `expected`. The sum is fast enough not to limit the rate.
static void read_on_cpu(uint32_t expected) {
    auto pairs = (const uint64_t *)allocation.host;
    const size_t pair_count = allocation.bytes / 8;
    uint64_t sum = 0;
    for (size_t i = 0; i < pair_count; i += 4) sum += (pairs[i] + pairs[i + 1]) + (pairs[i + 2] + pairs[i + 3]);
    EXPECT_EQ(sum, pair_count * expected * 0x100000001);
}

// The time for mapped memory includes the kernel, since its writes may cross the link before the synchronize returns.
static double time_readback(MemoryKind kind, size_t bytes) {
    prepare_memory("readback", kind, bytes);
    const uint32_t expected = allocation.host[0] + 1;
    double kernel_seconds = time_calls(1, [] {
        touch_on_gpu(1);
        synchronize();
    });
    return time_calls(1, [&] { read_on_cpu(expected); }) + (kind == MemoryKind::mapped ? kernel_seconds : 0);
}

// The CPU writes the whole array, a kernel updates it, and the CPU reads it.
static double time_round_trip(size_t bytes) {
    prepare_memory("round trip", MemoryKind::managed, bytes);
    return time_calls(3, [] {
        memset(allocation.host, 1, allocation.bytes);
        touch_on_gpu(1);
        synchronize();
        read_on_cpu(0x01010102);
    });
}

// Returns the growth of resident memory per byte of a managed array that the CPU and the GPU both write and read.
static double measure_resident_ratio(size_t bytes) {
    // The first allocation creates the context and fills the client's buffers.
    prepare_memory("warm-up", MemoryKind::managed, bytes / 16);
    read_on_cpu(0);
    release_memory();
    double resident_before = get_resident_bytes();
    prepare_memory("resident", MemoryKind::managed, bytes);
    read_on_cpu(0);
    memset(allocation.host, 1, allocation.bytes);
    double resident_after_write = get_resident_bytes();
    touch_on_gpu(1);
    synchronize();
    read_on_cpu(0x01010102);
    // A later call could reuse pages that are already resident, so the maximum over all calls is returned.
    static double max_ratio = 0;
    double growth = std::max(resident_after_write, get_resident_bytes()) - resident_before;
    return max_ratio = std::max(max_ratio, growth / allocation.bytes);
}

int main(int argc, char **argv) {
    if (argc > 1) max_bytes = std::stoul(argv[1]) * MIB;
    serve_requests(
        {
            {"managed-saxpy", time_saxpy},
            {"managed-histogram", time_histogram},
            {"managed-update", [](size_t bytes) { return time_word_update(MemoryKind::managed, bytes); }},
            {"mapped-update", [](size_t bytes) { return time_word_update(MemoryKind::mapped, bytes); }},
            {"registered-update", [](size_t bytes) { return time_word_update(MemoryKind::registered, bytes); }},
            {"managed-readback", [](size_t bytes) { return time_readback(MemoryKind::managed, bytes); }},
            {"mapped-readback", [](size_t bytes) { return time_readback(MemoryKind::mapped, bytes); }},
            {"managed-round-trip", time_round_trip},
            {"managed-resident", measure_resident_ratio},
            {"release", release_memory},
        },
        256 * MIB);
}
