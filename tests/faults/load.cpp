// The workload of the fault injection test. Each round's results are correct only if every earlier call ran exactly
// once and in order. For each byte of input, the program prints a line after checking a round that started after that
// byte arrived. It exits at the end of its input. The byte 'f' requests a page fetch instead of a round.
// The arguments are a seed, and the MiB of a further buffer whose contents must never change.
#include "cases/support.h"

#include <poll.h>
#include <random>
#include <thread>

namespace {

std::atomic<uint32_t> background_rounds;
std::atomic<bool> is_finished;

// Posted calls, small copies in both directions, and host callbacks.
void run_small_calls(uint32_t seed) {
    std::minstd_rand random(seed);
    Stream stream;
    Buffer<> state(MemoryKind::device, 1), scratch(MemoryKind::device, 8192);
    Buffer<> sent(MemoryKind::pageable, 8192), received(MemoryKind::pageable, 8192);
    uint32_t expected = 0, callback_count = 0;
    for (uint32_t round = 1; !is_finished; background_rounds = round++) {
        for (uint32_t steps = random() % 300; steps > 0; steps--) {
            uint32_t salt = random();
            LAUNCH(update_state, SINGLE_THREAD, stream, state, salt);
            expected = advance_state(expected, salt);
        }
        for (uint32_t i = 0; i < 8192; i++) sent[i] = expected + i;
        OK(cudaMemcpyAsync(scratch, sent, sent.bytes, HOST_TO_DEVICE, stream));
        OK(cudaLaunchHostFunc(stream, [](void *count) { ++*(uint32_t *)count; }, &callback_count));
        OK(cudaMemcpyAsync(received, scratch, received.bytes, DEVICE_TO_HOST, stream));
        EXPECT_EQ(read_word(state, stream), expected);
        EXPECT_EQ(callback_count, round);
        EXPECT_EACH(received, 8192, expected + i);
        sleep_ms(random() % 20);
    }
}

// Leaves a kernel's results in pages that the client does not hold, and prints a line. Reads them after one more byte of
// input, and then prints another line.
void fetch_pages_on_request(cudaStream_t stream, uint32_t first) {
    constexpr uint32_t count = MIB / 2;
    Buffer<> managed(MemoryKind::managed, count);
    LAUNCH(fill_sequence, SINGLE_THREAD, stream, managed, count, first);
    OK(cudaStreamSynchronize(stream));
    puts("written");
    char request;
    EXPECT_EQ(read(0, &request, 1), 1);
    EXPECT_EACH(managed, count, (uint32_t)(first + i));
    puts("fetched");
}

} // namespace

int main(int, char **arguments) {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    constexpr uint32_t MAX_COUNT = 200000, MAPPED_COUNT = 3000;
    std::minstd_rand random(atoi(arguments[1]));
    load_kernels();
    Stream stream;
    Buffer<> device(MemoryKind::device, MAX_COUNT), pageable(MemoryKind::pageable, MAX_COUNT);
    Buffer<> mapped(MemoryKind::pinned, MAPPED_COUNT);
    const uint32_t constant_count = atoi(arguments[2]) * (MIB / 4), SAMPLE_COUNT = 1024;
    Buffer<> constant(MemoryKind::device, constant_count);
    LAUNCH(fill_sequence, SINGLE_THREAD, 0, constant, constant_count, 0);
    std::thread background_thread(run_small_calls, random());
    pollfd input = {0, POLLIN, 0};
    for (uint32_t round = 1;; round++) {
        char request;
        bool has_request = poll(&input, 1, random() % 20) > 0;
        if (has_request && read(0, &request, 1) != 1) break;
        if (has_request && request == 'f') {
            fetch_pages_on_request(stream, random());
            has_request = false;
        }
        uint32_t count = MAX_COUNT / 4 + random() % (MAX_COUNT * 3 / 4);
        uint32_t first = random(), previous_rounds = background_rounds;
        Buffer<> pinned(MemoryKind::pinned, count);
        uint32_t *source = round % 2 ? pinned : pageable, *destination = round % 2 ? pageable : pinned;
        for (uint32_t i = 0; i < count; i++) source[i] = first + i;
        OK(cudaMemcpyAsync(device, source, pinned.bytes, HOST_TO_DEVICE, stream));
        LAUNCH(add_words, SINGLE_THREAD, stream, device, device, count, round);
        LAUNCH(add_words, SINGLE_THREAD, stream, mapped, mapped, MAPPED_COUNT, 1);
        OK(cudaMemcpyAsync(destination, device, pinned.bytes, DEVICE_TO_HOST, stream));
        stream.sync();
        EXPECT_EACH(destination, count, (uint32_t)(first + i + round));
        EXPECT_EACH(mapped, MAPPED_COUNT, round);
        uint32_t offset = random() % (constant_count - SAMPLE_COUNT), *sample = constant + offset;
        EXPECT_ON_DEVICE(sample, SAMPLE_COUNT, offset + i);
        while (background_rounds == previous_rounds) sleep_ms(2);
        if (has_request) printf("%u\n", round);
    }
    is_finished = true;
    background_thread.join();
}
