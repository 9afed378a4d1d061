// The CPU and kernels see each other's writes to host-visible memory, however a kernel computes the address.
#include "host_memory.h"

#include <fcntl.h>
#include <string>
#include <sys/wait.h>
#include <thread>
#include <vector>

HOST_MEMORY_CASE(computed_pointers) {
    Buffer<> device(MemoryKind::device, 1);
    for (int form = 0; form < POINTER_FORM_COUNT; form++) {
        fprintf(stderr, "pointer form: %d\n", form);
        // A new buffer, so that no earlier launch has referred to it.
        Buffer<> words(kind, count);
        for (uint32_t round = 1; round <= 2; round++) {
            for (uint32_t i = 0; i < count; i++) words[i] = round * i;
            launch_computed_add(PointerForm(form), 0, words, count, 10 + form, device);
            OK(cudaDeviceSynchronize());
            EXPECT_EACH(words, count, round * i + 10 + form);
        }
    }
}

// The GPU writes odd bytes while the CPU writes even bytes, at each end of the buffer.
HOST_MEMORY_CASE(concurrent_writes_to_a_page) {
    Buffer<uint8_t> buffer(kind, 4 * count);
    Stream stream;
    load_kernels();
    for (size_t offset : {size_t(0), buffer.bytes - PAGE_BYTES}) {
        volatile uint8_t *bytes = buffer + offset;
        uint8_t cpu_value = 0;
        for (uint8_t round = 1; round <= 3; round++) {
            for (uint8_t step = 1; step <= 8; step++) {
                LAUNCH(delay_stream, SINGLE_THREAD, stream, 1);
                LAUNCH(set_odd_bytes, MULTI_BLOCK, stream, buffer + offset, PAGE_BYTES, 10 * round + step);
            }
            cudaError_t status;
            do {
                for (size_t i = 0; i < PAGE_BYTES; i += 2) {
                    EXPECT_EQ(bytes[i], cpu_value);
                    bytes[i] = cpu_value + 1;
                }
                cpu_value++;
                usleep(100);
            } while ((status = cudaStreamQuery(stream)) == cudaErrorNotReady);
            OK(status);
            EXPECT_EACH(bytes, PAGE_BYTES, i % 2 ? 10 * round + 8 : cpu_value);
        }
        // The GPU must see the merged page too.
        Buffer<> device(MemoryKind::device, PAGE_BYTES / 4);
        LAUNCH(add_words, MULTI_BLOCK, 0, device, (uint32_t *)(buffer + offset), PAGE_BYTES / 4, 0);
        EXPECT_ON_DEVICE(device, PAGE_BYTES / 4, (38u << 8 | cpu_value) * 0x10001u);
    }
}

// A payload is visible before the flag that is written after it, in both directions, while one kernel keeps running.
HOST_MEMORY_CASE(flag_with_payload) {
    constexpr uint32_t payload_count = 3000, message_count = 8;
    for (bool flags_first : {true, false}) {
        Buffer<> buffer(kind, count);
        uint32_t *flags = flags_first ? buffer : buffer + count - 2, *payloads = flags_first ? buffer + 2 : buffer;
        Mailbox request = {flags, payloads}, reply = {flags + 1, payloads + count - 2 - payload_count};
        LAUNCH(echo_messages, SINGLE_THREAD, 0, request, reply, payload_count, message_count);
        for (uint32_t sequence = 1; sequence <= message_count; sequence++) {
            for (uint32_t i = 0; i < payload_count; i++) request.payload[i] = sequence * 0x01010101 + i;
            set_flag(request.sequence, sequence);
            wait_for_flag(reply.sequence, sequence);
            EXPECT_EACH(reply.payload, payload_count, sequence * 0x01010101 + i + 1);
        }
        OK(cudaDeviceSynchronize());
    }
}

// Returns the descriptor of an unlinked file that has the given status flags.
static int open_temporary_file(int flags) {
    // /var/tmp is first because it is the most likely to be on a block device, where O_DIRECT pins the buffer.
    for (std::string path : {"/var/tmp", "/tmp", "/dev/shm"}) {
        int descriptor = mkstemp(path.append("/outboard-case-XXXXXX").data());
        if (descriptor < 0) continue;
        unlink(path.c_str());
        if (fcntl(descriptor, F_SETFL, flags) == 0) return descriptor;
        close(descriptor);
    }
    DIE("cannot create a file with flags %#x in /var/tmp, /tmp or /dev/shm", flags);
}

// The system calls are the CPU's first access to the pages after a kernel has written them.
static void copy_through_file(MemoryKind kind, uint32_t buffer_count, int flags) {
    Buffer<> source_buffer(kind, buffer_count), target_buffer(kind, buffer_count);
    const bool is_direct = flags & O_DIRECT;
    const size_t alignment = is_direct ? PAGE_BYTES : 4, bytes = source_buffer.bytes - (is_direct ? PAGE_BYTES : 0);
    auto align_up = [&](uint32_t *words) { return (uint32_t *)(((size_t)words + alignment - 1) & -alignment); };
    uint32_t *source = align_up(source_buffer), *target = align_up(target_buffer), count = bytes / 4;
    Buffer<> device(MemoryKind::device, count);
    int descriptor = open_temporary_file(flags);
    for (uint32_t round = 1; round <= 2; round++) {
        LAUNCH(fill_sequence, MULTI_BLOCK, 0, source, count, 1000 * round);
        LAUNCH(fill_sequence, MULTI_BLOCK, 0, target, count, 0);
        OK(cudaDeviceSynchronize());
        EXPECT_EQ(pwrite(descriptor, source, bytes, 0), bytes);
        EXPECT_EQ(pread(descriptor, target, bytes, 0), bytes);
        LAUNCH(add_words, MULTI_BLOCK, 0, device, target, count, 7);
        EXPECT_ON_DEVICE(device, count, 1000 * round + i + 7);
    }
    EXPECT_EACH(target, count, 2000 + i);
    close(descriptor);
}

HOST_MEMORY_CASE(file_io) {
    copy_through_file(kind, count, 0);
    // NVIDIA's driver does not support direct I/O on managed memory.
    if (kind != MemoryKind::managed) copy_through_file(kind, count, O_DIRECT);
}

// The child is the first to read what a kernel wrote. NVIDIA's driver does not give a child managed memory.
static void read_in_child(MemoryKind kind, uint32_t count) {
    Buffer<> words(kind, count);
    LAUNCH(fill_sequence, MULTI_BLOCK, 0, words, count, 5);
    OK(cudaDeviceSynchronize());
    pid_t child = fork();
    EXPECT(child >= 0);
    if (child == 0) {
        alarm(20);
        EXPECT_EACH(words, count, 5 + i);
        _exit(0);
    }
    int status;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
    // The parent's memory is still coherent in both directions.
    for (uint32_t i = 0; i < count; i++) words[i] += 10;
    LAUNCH(add_words, MULTI_BLOCK, 0, words, words, count, 100);
    OK(cudaDeviceSynchronize());
    EXPECT_EACH(words, count, 115 + i);
}

CASE(forked_child_reads_pinned) {
    run_variants(read_in_child, PINNED_VARIANTS);
    read_in_child(MemoryKind::pinned_default, LARGE_COUNT);
}

CASE(forked_child_reads_registered) { run_variants(read_in_child, REGISTERED_VARIANTS); }

// Threads update interleaved words of the first half, so they fault on the same pages at the same time. Meanwhile the
// main thread launches kernels on the second half and synchronizes.
HOST_MEMORY_CASE(concurrent_page_faults) {
    constexpr uint32_t thread_count = 4;
    const uint32_t half = count / 2;
    Buffer<> words(kind, count), device(MemoryKind::device, count);
    Stream stream;
    for (uint32_t round = 1; round <= 3; round++) {
        LAUNCH(fill_sequence, MULTI_BLOCK, stream, words, count, round);
        stream.sync();
        std::atomic<uint32_t> finished_count = 0;
        std::vector<std::thread> threads;
        for (uint32_t index = 0; index < thread_count; index++) {
            threads.emplace_back([&, index] {
                for (uint32_t step = index; step < half; step += thread_count) {
                    // Odd words are updated from the end, to defeat read-ahead.
                    uint32_t i = step % 2 ? half - step : step;
                    EXPECT_EQ(words[i], round + i);
                    words[i] += 1000;
                }
                finished_count++;
            });
        }
        uint32_t launch_count = 0;
        for (; launch_count < 5 || (finished_count < thread_count && launch_count < 200); launch_count++) {
            LAUNCH(add_words, MULTI_BLOCK, stream, words + half, words + half, SMALL_COUNT, 1);
            stream.sync();
            EXPECT_EQ(words[half], round + half + launch_count + 1);
        }
        for (auto &thread : threads) thread.join();
        LAUNCH(add_words, MULTI_BLOCK, stream, device, words, count, 0);
        stream.sync();
        EXPECT_ON_DEVICE(device, count, round + i + (i < half ? 1000 : i < half + SMALL_COUNT ? launch_count : 0));
    }
}
