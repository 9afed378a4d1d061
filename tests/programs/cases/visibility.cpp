// Data in host memory becomes visible in stream order, and copies keep their documented synchronization behaviour.
#include "host_memory.h"

#include <fstream>
#include <numeric>
#include <sys/mman.h>
#include <vector>

// The flag precedes the data in memory, and is written after it.
CASE(flag_before_data) {
    constexpr uint32_t count = 1 << 18;
    Buffer<> buffer(MemoryKind::pinned, 1 + count);
    uint32_t *flag = buffer, *data = buffer + 1;
    Stream stream;
    for (uint32_t round = 1; round <= 10; round++) {
        LAUNCH(delay_stream, SINGLE_THREAD, stream, 10);
        LAUNCH(fill_sequence, MULTI_BLOCK, stream, data, count, round * 0x01010101);
        LAUNCH(fill_sequence, SINGLE_THREAD, stream, flag, 1, round);
        wait_for_flag(flag, round);
        EXPECT_EQ(data[count - 1], round * 0x01010101 + count - 1);
        EXPECT_EACH(data, count, round * 0x01010101 + i);
        stream.sync();
    }
}

CASE(flag_copy_after_data_copy) {
    constexpr uint32_t count = 8 * MIB;
    Buffer<> device(MemoryKind::device, count);
    Stream stream;
    for (MemoryKind kind : {MemoryKind::pinned, MemoryKind::pinned_default}) {
        Buffer<> data(kind, count), flag(kind, 1);
        for (uint32_t round = 1; round <= 3; round++) {
            OK(cudaMemsetAsync(device, round, device.bytes, stream));
            OK(cudaMemcpyAsync(data, device, data.bytes, DEVICE_TO_HOST, stream));
            OK(cudaMemcpyAsync(flag, device, flag.bytes, DEVICE_TO_HOST, stream));
            wait_for_flag(flag, round * 0x01010101);
            EXPECT_EQ(data[count - 1], round * 0x01010101);
            EXPECT_EACH(data, count, round * 0x01010101);
            stream.sync();
        }
    }
}

CASE(pitched_download_then_kernel) {
    constexpr size_t pitch = 1024;
    Stream stream;
    load_kernels();
    for (uint32_t count : {1 << 16, 1 << 18}) {
        Buffer<> source(MemoryKind::device, count), result(MemoryKind::device, count);
        for (uint32_t round = 1; round <= 6; round++) {
            Buffer<> host(round % 2 ? MemoryKind::pinned : MemoryKind::pinned_default, count);
            LAUNCH(fill_sequence, MULTI_BLOCK, stream, source, count, round);
            OK(cudaMemcpy2DAsync(host, pitch, source, pitch, pitch, host.bytes / pitch, DEVICE_TO_HOST, stream));
            LAUNCH(add_words, MULTI_BLOCK, stream, result, host, count, 1);
            stream.sync();
            EXPECT_ON_DEVICE(result, count, round + i + 1);
            EXPECT_EACH(host, count, round + i);
        }
    }
}

// A synchronous upload from pageable memory waits for the stream before it reads the source.
CASE(pageable_upload_after_host_function) {
    for (uint32_t count : {SMALL_COUNT, 1u << 20}) {
        Buffer<> source(MemoryKind::pageable, count), device(MemoryKind::device, count);
        cudaHostFn_t fill_source = [](void *data) {
            // The delay lets an upload that does not wait read the old contents.
            sleep_ms(100);
            auto &buffer = *(Buffer<> *)data;
            memset(buffer, 1, buffer.bytes);
        };
        OK(cudaLaunchHostFunc(0, fill_source, &source));
        OK(cudaMemcpy(device, source, source.bytes, HOST_TO_DEVICE));
        OK(cudaDeviceSynchronize());
        EXPECT_ON_DEVICE(device, count, 0x01010101u);
    }
}

CASE(pageable_copy_during_capture) {
    constexpr uint32_t count = 1 << 18;
    Buffer<> host(MemoryKind::pageable, count), device(MemoryKind::device, count);
    std::iota(host + 0, host + count, 3);
    Stream captured, other;
    cudaGraph_t graph;
    OK(cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal));
    OK(cudaMemcpyAsync(device, host, host.bytes, HOST_TO_DEVICE, other));
    OK(cudaStreamEndCapture(captured, &graph));
    OK(cudaGraphDestroy(graph));
    other.sync();
    EXPECT_ON_DEVICE(device, count, 3 + i);
}

namespace {

// Enqueues a host function that blocks its stream until this object is destroyed.
class BlockedHostFunction {
  public:
    explicit BlockedHostFunction(cudaStream_t stream) : stream(stream) {
        cudaHostFn_t block = [](void *data) {
            auto &state = *(std::atomic<uint32_t> *)data;
            state = RUNNING;
            wait_until(state, RELEASED);
        };
        OK(cudaLaunchHostFunc(stream, block, &state));
        wait_until(state, RUNNING);
    }
    ~BlockedHostFunction() {
        state = RELEASED;
        OK(cudaStreamSynchronize(stream));
    }

  private:
    enum : uint32_t { QUEUED, RUNNING, RELEASED };
    std::atomic<uint32_t> state = QUEUED;
    cudaStream_t stream;
};

} // namespace

CASE(capture_after_one_host_function) {
    Stream stream;
    cudaGraph_t graph;
    size_t node_count;
    {
        BlockedHostFunction blocked(stream);
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        OK(cudaStreamEndCapture(stream, &graph));
    }
    OK(cudaGraphGetNodes(graph, nullptr, &node_count));
    EXPECT_EQ(node_count, 0);
    OK(cudaGraphDestroy(graph));
}

CASE(upload_behind_unrelated_host_function) {
    for (MemoryKind kind : {MemoryKind::pinned, MemoryKind::pinned_default}) {
        for (uint32_t count : {1u << 10, 1u << 18}) {
            Buffer<> host(kind, count), device(MemoryKind::device, count);
            std::iota(host + 0, host + count, 9);
            Stream busy, other;
            {
                BlockedHostFunction blocked(busy);
                OK(cudaMemcpyAsync(device, host, host.bytes, HOST_TO_DEVICE, other));
                other.sync();
            }
            EXPECT_ON_DEVICE(device, count, 9 + i);
        }
    }
}

CASE(registered_pointer_from_attribute) {
    Buffer<> word(MemoryKind::registered, 1);
    Buffer<uint32_t *> table(MemoryKind::pinned, 1);
    word[0] = 5;
    CUdeviceptr address;
    OK(DRIVER(cuPointerGetAttribute)(&address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, (CUdeviceptr)(uint32_t *)word));
    EXPECT_EQ(address, (uint32_t *)word);
    table[0] = (uint32_t *)address;
    LAUNCH(add_indirect, SINGLE_THREAD, 0, table, 1, 1);
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(word[0], 6);
}

// Unmapping memory that is still registered is harmless as long as no kernel uses it.
CASE(unmap_registered_memory) {
    Buffer<> state(MemoryKind::device, 1);
    auto words = (uint32_t *)mmap(nullptr, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(words != MAP_FAILED);
    uint32_t *mapped;
    OK(cudaHostRegister(words, MIB, cudaHostRegisterMapped));
    OK(cudaHostGetDevicePointer((void **)&mapped, words, 0));
    LAUNCH(fill_sequence, SINGLE_THREAD, 0, mapped, 1, 42);
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(words[0], 42);
    EXPECT_EQ(munmap(words, MIB), 0);
    for (uint32_t salt = 0; salt < 10; salt++) {
        // Gives any background thread time to access the unmapped range.
        sleep_ms(20);
        LAUNCH(update_state, SINGLE_THREAD, 0, state, salt);
        OK(cudaDeviceSynchronize());
    }
    EXPECT_EQ(read_word(state), compute_state(10));
}

static size_t get_resident_bytes() {
    size_t total_pages, resident_pages;
    EXPECT(std::ifstream("/proc/self/statm") >> total_pages >> resident_pages);
    return resident_pages * getpagesize();
}

// Uploaded integers that happen to equal an address must not make the client read or copy that allocation.
CASE(integers_look_like_a_pointer) {
    constexpr uint32_t count = 20000;
    constexpr size_t pinned_bytes = 128 * MIB;
    Buffer<> device(MemoryKind::device, count), state(MemoryKind::device, 1);
    void *pinned;
    OK(cudaHostAlloc(&pinned, pinned_bytes, cudaHostAllocMapped));
    std::vector<uint32_t> integers(count);
    std::iota(integers.begin(), integers.end(), 0);
    auto upload_and_launch = [&](uint32_t salt) {
        OK(cudaMemcpy(device, integers.data(), device.bytes, HOST_TO_DEVICE));
        LAUNCH(update_state, SINGLE_THREAD, 0, state, salt);
        OK(cudaDeviceSynchronize());
    };
    upload_and_launch(0);
    size_t resident_before = get_resident_bytes();
    memcpy(&integers[100], &pinned, sizeof pinned);
    for (uint32_t salt = 1; salt < 5; salt++) upload_and_launch(salt);
    size_t resident_after = get_resident_bytes();
    if (resident_after > resident_before + pinned_bytes / 2)
        DIE("resident memory grew from %zu to %zu bytes", resident_before, resident_after);
    EXPECT_EQ(read_word(state), compute_state(5));
    EXPECT_ON_DEVICE(device, count, integers[i]);
    OK(cudaFreeHost(pinned));
}
