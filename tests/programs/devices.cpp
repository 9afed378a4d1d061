// Cases for two devices without peer access.
#include "cases/support.h"

#include <algorithm>
#include <random>
#include <string>
#include <vector>

namespace {

// Makes `device` current, and returns the result of `function`.
template <typename Function> auto call_on_device(int device, Function function) {
    OK(cudaSetDevice(device));
    return function();
}

#define ON_DEVICE(device, ...) call_on_device(device, [&] { return __VA_ARGS__; })

std::vector<uint32_t> download_words(const uint32_t *words, size_t count) {
    std::vector<uint32_t> copy(count);
    OK(cudaMemcpy(copy.data(), words, 4 * count, DEVICE_TO_HOST));
    return copy;
}

void load_kernels_on_both() {
    for (int device : {0, 1}) ON_DEVICE(device, load_kernels());
}

} // namespace

CASE(each_has_its_own_identity) {
    int count, actual;
    char bus_ids[2][16];
    cudaDeviceProp properties[2];
    OK(cudaGetDeviceCount(&count));
    EXPECT(count == 2);
    for (int device : {1, 0}) {
        OK(cudaGetDeviceProperties(&properties[device], device));
        OK(cudaDeviceGetPCIBusId(bus_ids[device], 16, device));
        EXPECT(strtol(bus_ids[device], nullptr, 16) == properties[device].pciDomainID);
        OK(cudaDeviceGetByPCIBusId(&actual, bus_ids[device]));
        EXPECT(actual == device);
        auto words = ON_DEVICE(device, Buffer<>(MemoryKind::device, SMALL_COUNT));
        OK(cudaGetDevice(&actual));
        EXPECT(actual == device);
        OK(cudaSetDevice(1 - device));
        cudaPointerAttributes attributes;
        OK(cudaPointerGetAttributes(&attributes, words + 1));
        EXPECT(attributes.device == device && attributes.type == cudaMemoryTypeDevice);
    }
    EXPECT(strcmp(bus_ids[0], bus_ids[1]) && memcmp(&properties[0].uuid, &properties[1].uuid, 16));
    OK(cudaDeviceCanAccessPeer(&actual, 0, 1));
    EXPECT(!actual && cudaSetDevice(2) == cudaErrorInvalidDevice);
}

CASE(globals_are_per_device) {
    for (int device : {1, 0, 1}) {
        OK(cudaSetDevice(device));
        LAUNCH(increment_table, {1, TABLE_WORDS}, 0);
    }
    for (uint32_t device : {0, 1}) {
        uint32_t table[TABLE_WORDS];
        OK(cudaSetDevice(device));
        OK(cudaMemcpyFromSymbol(table, get_table_symbol(), sizeof table));
        EXPECT_EACH(table, TABLE_WORDS, i * (device + 1));
    }
    OK(cudaDeviceReset());
    auto state = ON_DEVICE(1, Buffer<>(MemoryKind::device, 1));
    Stream stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (uint32_t salt : {0, 1, 2}) LAUNCH(update_state, SINGLE_THREAD, stream, state, salt);
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaSetDevice(0));
    OK(cudaGraphLaunch(executable, stream));
    EXPECT(read_word(state, stream) == compute_state(3));
}

CASE(copies_go_between_them) {
    uint32_t first = 0;
    for (uint32_t count : {1u, SMALL_COUNT, LARGE_COUNT}) {
        auto from = ON_DEVICE(0, Buffer<>(MemoryKind::device, count)),
             to = ON_DEVICE(1, Buffer<>(MemoryKind::device, count));
        for (int current : {0, 1}) {
            for (bool as_peer : {false, true}) {
                OK(cudaSetDevice(0));
                LAUNCH(fill_sequence, MULTI_BLOCK, 0, from, count, ++first);
                OK(cudaSetDevice(current));
                OK(as_peer ? cudaMemcpyPeer(to, 1, from, 0, to.bytes)
                           : cudaMemcpy(to, from, to.bytes, cudaMemcpyDefault));
                auto actual = download_words(to, count);
                EXPECT_EACH(actual, count, first + i);
            }
        }
        EXPECT(cudaMemcpyPeer(to, 1, from, 0, to.bytes + 4 * MIB) == cudaErrorInvalidValue);
    }
    auto source = ON_DEVICE(0, Buffer<>(MemoryKind::device, 64)),
         target = ON_DEVICE(1, Buffer<>(MemoryKind::device, 12));
    OK(cudaSetDevice(0));
    LAUNCH(fill_sequence, MULTI_BLOCK, 0, source, 64, 0);
    OK(cudaMemcpy2D(target, 12, source + 1, 64, 12, 4, cudaMemcpyDeviceToDevice));
    auto actual = download_words(target, 12);
    EXPECT_EACH(actual, 12, i / 3 * 16 + i % 3 + 1);
}

CASE(waits_and_copies_are_asynchronous) {
    load_kernels_on_both();
    auto first = ON_DEVICE(0, Buffer<>(MemoryKind::device, 1)), second = ON_DEVICE(1, Buffer<>(MemoryKind::device, 1));
    auto first_stream = ON_DEVICE(0, Stream()), second_stream = ON_DEVICE(1, Stream());
    auto event = ON_DEVICE(0, Event());
    // The first round allocates the buffers that the second needs.
    for (uint32_t round : {1, 2}) {
        auto barrier = ON_DEVICE(0, StreamBarrier());
        if (round == 2) barrier.block(first_stream);
        LAUNCH(fill_sequence, SINGLE_THREAD, first_stream, first, 1, round);
        OK(cudaEventRecord(event, first_stream));
        OK(cudaSetDevice(1));
        OK(cudaStreamWaitEvent(second_stream, event));
        OK(cudaMemcpyPeerAsync(second, 1, first, 0, 4, second_stream));
        LAUNCH(update_state, SINGLE_THREAD, second_stream, second, 7);
        EXPECT(round == 1 || cudaStreamQuery(second_stream) == cudaErrorNotReady);
        barrier.release();
        EXPECT(read_word(second, second_stream) == advance_state(round, 7));
    }
}

CASE(pinned_memory_shared_in_stream_order) {
    load_kernels_on_both();
    auto from = ON_DEVICE(0, Buffer<>(MemoryKind::device, LARGE_COUNT)),
         to = ON_DEVICE(1, Buffer<>(MemoryKind::device, LARGE_COUNT));
    auto first_stream = ON_DEVICE(0, Stream()), second_stream = ON_DEVICE(1, Stream());
    auto event = ON_DEVICE(0, Event());
    for (uint32_t owner : {0, 1}) {
        auto pinned = ON_DEVICE(owner, Buffer<>(MemoryKind::pinned, LARGE_COUNT));
        OK(cudaSetDevice(0));
        LAUNCH(delay_stream, SINGLE_THREAD, first_stream, 30);
        LAUNCH(fill_sequence, MULTI_BLOCK, first_stream, from, LARGE_COUNT, owner + 1);
        OK(cudaMemcpyAsync(pinned, from, from.bytes, DEVICE_TO_HOST, first_stream));
        OK(cudaEventRecord(event, first_stream));
        OK(cudaStreamWaitEvent(second_stream, event));
        OK(cudaMemcpyAsync(to, pinned, to.bytes, HOST_TO_DEVICE, second_stream));
        second_stream.sync();
        auto actual = download_words(to, LARGE_COUNT);
        EXPECT_EACH(actual, LARGE_COUNT, owner + 1 + i);
    }
}

// Each step is on a random stream of either device, and waits for the one before through an event.
CASE(random_program_matches_cpu) {
    constexpr uint32_t WORD_COUNT = 40000;
    load_kernels_on_both();
    Buffer<> buffers[] = {
        ON_DEVICE(0, Buffer<>(MemoryKind::device, WORD_COUNT)), ON_DEVICE(1, Buffer<>(MemoryKind::device, WORD_COUNT)),
        ON_DEVICE(0, Buffer<>(MemoryKind::device, WORD_COUNT)), ON_DEVICE(1, Buffer<>(MemoryKind::device, WORD_COUNT))};
    Stream streams[] = {ON_DEVICE(0, Stream()), ON_DEVICE(1, Stream()), ON_DEVICE(0, Stream()), ON_DEVICE(1, Stream())};
    Event events[] = {ON_DEVICE(0, Event()), ON_DEVICE(1, Event())};
    std::vector<std::vector<uint32_t>> expected(4, std::vector<uint32_t>(WORD_COUNT));
    std::mt19937 random(1);
    for (uint32_t step = 0, last_device = 0; step < 200; step++) {
        uint32_t stream_index = random() % 4, device = stream_index % 2, from = random() % 4,
                 count = 1 + random() % WORD_COUNT;
        OK(cudaSetDevice(device));
        OK(cudaStreamWaitEvent(streams[stream_index], events[last_device]));
        if (random() % 2) {
            uint32_t to = (from + 1 + random() % 3) % 4;
            OK(cudaMemcpyAsync(buffers[to], buffers[from], 4 * count, cudaMemcpyDefault, streams[stream_index]));
            std::copy_n(expected[from].begin(), count, expected[to].begin());
        } else {
            LAUNCH(add_words, MULTI_BLOCK, streams[stream_index], buffers[stream_index], buffers[stream_index ^ 2],
                   count, step);
            for (uint32_t i = 0; i < count; i++) expected[stream_index][i] = expected[stream_index ^ 2][i] + step;
        }
        OK(cudaEventRecord(events[last_device = device], streams[stream_index]));
    }
    for (auto &stream : streams) stream.sync();
    for (int index = 0; index < 4; index++) EXPECT(download_words(buffers[index], WORD_COUNT) == expected[index]);
}

CASE(wait_for_faulted_device_fails) {
    load_kernels_on_both();
    cudaEvent_t event;
    OK(cudaSetDevice(0));
    OK(cudaEventCreate(&event));
    LAUNCH(delay_stream, SINGLE_THREAD, 0, 200);
    LAUNCH(raise_trap, SINGLE_THREAD, 0);
    cudaError_t recorded = cudaEventRecord(event, 0);
    OK(cudaSetDevice(1));
    EXPECT(recorded || cudaStreamWaitEvent(0, event) || cudaDeviceSynchronize());
}

CASE(pools_are_per_device) {
    uint32_t *words[2];
    for (uint32_t device : {0, 1}) {
        OK(cudaSetDevice(device));
        OK(cudaMallocAsync((void **)&words[device], 4 * SMALL_COUNT, 0));
        LAUNCH(fill_sequence, SINGLE_THREAD, 0, words[device], SMALL_COUNT, device);
    }
    EXPECT(words[0] != words[1]);
    OK(cudaMemcpy(words[1], words[0], 4 * SMALL_COUNT, cudaMemcpyDefault));
    auto actual = download_words(words[1], SMALL_COUNT);
    EXPECT_EACH(actual, SMALL_COUNT, i);
    for (auto *pooled : words) OK(cudaFreeAsync(pooled, 0));
    OK(cudaDeviceSynchronize());
}

// The library is large enough that the client sends its digest in place of its contents.
CASE(a_large_library_loads_on_each) {
    std::string text = "// " + std::string(2 * MIB, 'x') + "\n.version 8.0\n.target sm_70\n.address_size 64\n";
    text += ".visible .entry no_op() { ret; }\n";
    CUlibrary library;
    CUkernel kernel;
    OK(cudaSetDevice(0));
    OK(DRIVER(cuLibraryLoadData)(&library, text.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
    text.assign(text.size(), 0);
    OK(DRIVER(cuLibraryGetKernel)(&kernel, library, "no_op"));
    for (int device : {1, 0}) {
        OK(cudaSetDevice(device));
        OK(DRIVER(cuLaunchKernel)((CUfunction)kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr));
        OK(cudaDeviceSynchronize());
    }
    OK(DRIVER(cuLibraryUnload)(library));
}
