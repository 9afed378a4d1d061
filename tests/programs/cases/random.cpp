// Seeded random programs with several threads and streams, every kind of memory, and some invalid calls.
//
// Each thread keeps a model of its buffers' contents. Operations on one buffer are ordered by events, and operations on
// different buffers may overlap. Between rounds the threads swap buffers while work is still in flight.
#include "host_memory.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <sys/mman.h>
#include <thread>
#include <vector>

namespace {

constexpr int PROGRAM_COUNT = 12, THREAD_COUNT = 3, STREAM_COUNT = 3, ROUND_COUNT = 4, STEP_COUNT = 80;
// The first must be device memory.
constexpr MemoryKind BUFFER_KINDS[] = {MemoryKind::device,     MemoryKind::device,  MemoryKind::pinned,
                                       MemoryKind::registered, MemoryKind::managed, MemoryKind::pinned_default,
                                       MemoryKind::pageable};

struct ModelledBuffer {
    ModelledBuffer(MemoryKind kind, uint32_t count) : kind(kind), words(kind, count), model(count) {}
    const MemoryKind kind;
    Buffer<> words;
    std::vector<uint32_t> model;
    Event last_use{cudaEventDisableTiming};
};

// A range of a buffer and the same range of its model.
struct Operand {
    ModelledBuffer &buffer;
    uint32_t *words, *model;

    bool is_on_device() const { return buffer.kind == MemoryKind::device; }
    bool is_pageable() const { return buffer.kind == MemoryKind::pageable; }
    bool allows_computed_pointers() const {
        if (buffer.kind == MemoryKind::pinned_default) return buffer.words.bytes <= MAX_IMPLICITLY_MAPPED_BYTES;
        return !is_pageable();
    }
};

// The random parameters of one operation. `stream` already waits for the last use of both operands.
struct Step {
    cudaStream_t stream;
    Operand target, source;
    uint32_t count, value;

    bool is_aliased() const { return &target.buffer == &source.buffer; }
    bool uses_pageable() const { return target.is_pageable() || source.is_pageable(); }
    bool is_between_host_buffers() const { return !is_aliased() && !target.is_on_device() && !source.is_on_device(); }
    void synchronize_operands() const {
        for (auto operand : {target, source}) OK(cudaEventSynchronize(operand.buffer.last_use));
    }
    // Pageable memory is accessed during the call, not in stream order.
    void synchronize_if_pageable() const {
        if (uses_pageable()) OK(cudaStreamSynchronize(stream));
    }
    void add_to_model(uint32_t addend) const {
        for (uint32_t i = 0; i < count; i++) target.model[i] += addend;
    }
};

// One thread's part of a program. An operation that does not apply to its operands does nothing.
class RandomWorker {
  public:
    explicit RandomWorker(uint32_t seed) : generator(seed) {
        for (MemoryKind kind : BUFFER_KINDS)
            buffers.push_back(std::make_unique<ModelledBuffer>(kind, 1 + draw_below(2 << draw_below(19))));
        EXPECT(file >= 0);
    }
    ~RandomWorker() { close(file); }

    void run_step() {
        using Self = RandomWorker;
        static constexpr void (Self::*OPERATIONS[])(const Step &) = {
            &Self::copy_async,       &Self::copy_async,          &Self::copy_sync,         &Self::copy_pitched,
            &Self::copy_temporary,   &Self::launch_add,          &Self::launch_fill,       &Self::launch_computed,
            &Self::set_memory,       &Self::launch_host_function, &Self::update_on_cpu,    &Self::exchange_message,
            &Self::capture_and_launch, &Self::copy_through_file, &Self::make_invalid_call};
        const cudaStream_t choices[] = {streams[0], streams[1], streams[2], cudaStreamLegacy, cudaStreamPerThread};
        cudaStream_t stream = choices[draw_below(std::size(choices))];
        ModelledBuffer &target = *buffers[draw_below(buffers.size())], &source = *buffers[draw_below(buffers.size())];
        uint32_t count = 1 + draw_below(std::min(target.model.size(), source.model.size()));
        Step step = {stream, draw_operand(target, count), draw_operand(source, count), count, (uint32_t)generator()};
        for (auto buffer : {&target, &source}) OK(cudaStreamWaitEvent(stream, buffer->last_use, 0));
        (this->*OPERATIONS[draw_below(std::size(OPERATIONS))])(step);
        for (auto buffer : {&target, &source}) OK(cudaEventRecord(buffer->last_use, stream));
    }

    // Checks every buffer against its model. Returns a hash of the contents and of the errors of the invalid calls.
    size_t verify_and_hash() {
        for (auto &buffer : buffers) {
            uint32_t *words = buffer->words;
            if (buffer->kind == MemoryKind::device) EXPECT_ON_DEVICE(words, buffer->model.size(), buffer->model[i]);
            else EXPECT_EACH(words, buffer->model.size(), buffer->model[i]);
            transcript.append((const char *)buffer->model.data(), buffer->words.bytes);
        }
        return std::hash<std::string>()(transcript);
    }

    std::vector<std::unique_ptr<ModelledBuffer>> buffers;

  private:
    uint32_t draw_below(size_t limit) { return generator() % limit; }

    Operand draw_operand(ModelledBuffer &buffer, uint32_t count) {
        uint32_t offset = draw_below(buffer.model.size() - count + 1);
        return {buffer, buffer.words + offset, buffer.model.data() + offset};
    }

    void copy_async(const Step &step) {
        if (step.is_aliased()) return;
        step.synchronize_if_pageable();
        OK(cudaMemcpyAsync(step.target.words, step.source.words, 4 * step.count, cudaMemcpyDefault, step.stream));
        step.synchronize_if_pageable();
        std::copy_n(step.source.model, step.count, step.target.model);
    }

    void copy_sync(const Step &step) {
        if (step.is_aliased()) return;
        step.synchronize_operands();
        OK(cudaMemcpy(step.target.words, step.source.words, 4 * step.count, cudaMemcpyDefault));
        OK(cudaStreamSynchronize(0));
        std::copy_n(step.source.model, step.count, step.target.model);
    }

    void copy_pitched(const Step &step) {
        if (step.is_aliased()) return;
        uint32_t row_count = 1 + draw_below(std::min(step.count, 40u)), max_pitch = step.count / row_count;
        uint32_t width = 1 + draw_below(max_pitch), target_pitch = width + draw_below(max_pitch - width + 1);
        uint32_t source_pitch = width + draw_below(max_pitch - width + 1);
        step.synchronize_if_pageable();
        OK(cudaMemcpy2DAsync(step.target.words, 4 * target_pitch, step.source.words, 4 * source_pitch, 4 * width,
                             row_count, cudaMemcpyDefault, step.stream));
        step.synchronize_if_pageable();
        for (uint32_t row = 0; row < row_count; row++)
            std::copy_n(step.source.model + row * source_pitch, width, step.target.model + row * target_pitch);
    }

    // An asynchronous copy has finished with pageable memory when it returns, so nothing synchronizes here.
    void copy_temporary(const Step &step) {
        std::vector<uint32_t> temporary(step.count);
        if (step.source.is_on_device()) {
            OK(cudaMemcpyAsync(temporary.data(), step.source.words, 4 * step.count, DEVICE_TO_HOST, step.stream));
            EXPECT_EACH(temporary, step.count, step.source.model[i]);
        }
        if (step.target.is_on_device()) {
            std::iota(temporary.begin(), temporary.end(), step.value);
            OK(cudaMemcpyAsync(step.target.words, temporary.data(), 4 * step.count, HOST_TO_DEVICE, step.stream));
            std::copy(temporary.begin(), temporary.end(), step.target.model);
            explicit_bzero(temporary.data(), 4 * step.count);
        }
    }

    void launch_add(const Step &step) {
        if (step.uses_pageable() || step.is_aliased()) return;
        LAUNCH(add_words, MULTI_BLOCK, step.stream, step.target.words, step.source.words, step.count, step.value);
        for (uint32_t i = 0; i < step.count; i++) step.target.model[i] = step.source.model[i] + step.value;
    }

    void launch_fill(const Step &step) {
        if (!step.target.is_on_device()) return;
        LAUNCH(fill_sequence, MULTI_BLOCK, step.stream, step.target.words, step.count, step.value);
        std::iota(step.target.model, step.target.model + step.count, step.value);
    }

    void launch_computed(const Step &step) {
        if (!step.target.allows_computed_pointers()) return;
        auto form = PointerForm(draw_below(POINTER_FORM_COUNT));
        launch_computed_add(form, step.stream, step.target.words, step.count, step.value, buffers[0]->words);
        step.add_to_model(step.value);
    }

    void set_memory(const Step &step) {
        if (!step.target.is_on_device() && step.target.buffer.kind != MemoryKind::managed) return;
        OK(cudaMemsetAsync(step.target.words, step.value, 4 * step.count, step.stream));
        memset(step.target.model, step.value, 4 * step.count);
    }

    void launch_host_function(const Step &step) {
        if (step.target.is_on_device() || step.target.is_pageable()) return;
        cudaHostFn_t increment = [](void *data) {
            std::unique_ptr<Step> step((Step *)data);
            for (uint32_t i = 0; i < step->count; i++) step->target.words[i]++;
        };
        OK(cudaLaunchHostFunc(step.stream, increment, new Step(step)));
        step.add_to_model(1);
    }

    void update_on_cpu(const Step &step) {
        if (step.target.is_on_device()) return;
        // Both synchronizing and polling must make the GPU's writes visible.
        if (step.value % 2) OK(cudaEventSynchronize(step.target.buffer.last_use));
        while (cudaEventQuery(step.target.buffer.last_use) == cudaErrorNotReady) usleep(20);
        EXPECT_EACH(step.target.words, step.count, step.target.model[i]);
        for (uint32_t i = 0; i < step.count; i += 1 + step.value % 7)
            step.target.words[i] = step.target.model[i] ^= step.value;
    }

    // Sends the source to a running kernel, which replies in the target. Only flags order the accesses.
    void exchange_message(const Step &step) {
        if (!step.is_between_host_buffers() || step.uses_pageable()) return;
        uint32_t count = std::min(step.count, 2000u);
        Mailbox request = {flags, step.source.words}, reply = {flags + 1, step.target.words};
        step.synchronize_operands();
        flags[0] = flags[1] = 0;
        LAUNCH(echo_messages, SINGLE_THREAD, step.stream, request, reply, count, 1);
        for (uint32_t i = 0; i < count; i++) {
            step.source.words[i] = step.source.model[i] ^= step.value;
            step.target.model[i] = step.source.model[i] + 1;
        }
        set_flag(request.sequence, 1);
        wait_for_flag(reply.sequence, 1);
        EXPECT_EACH(step.target.words, count, step.target.model[i]);
    }

    // Captures a copy, if it involves device memory, and a kernel. Launches the graph twice.
    void capture_and_launch(const Step &step) {
        if (step.uses_pageable()) return;
        bool has_copy = !step.is_aliased() && !step.is_between_host_buffers();
        cudaGraph_t graph;
        cudaGraphExec_t executable;
        OK(cudaStreamBeginCapture(capture_stream, cudaStreamCaptureModeThreadLocal));
        if (has_copy)
            OK(cudaMemcpyAsync(step.target.words, step.source.words, 4 * step.count, cudaMemcpyDefault, capture_stream));
        LAUNCH(add_words, MULTI_BLOCK, capture_stream, step.target.words, step.target.words, step.count, step.value);
        OK(cudaStreamEndCapture(capture_stream, &graph));
        OK(cudaGraphInstantiate(&executable, graph, 0));
        for (int launch = 0; launch < 2; launch++) {
            OK(cudaGraphLaunch(executable, step.stream));
            if (has_copy) std::copy_n(step.source.model, step.count, step.target.model);
            step.add_to_model(step.value);
        }
        OK(cudaGraphExecDestroy(executable));
        OK(cudaGraphDestroy(graph));
    }

    void copy_through_file(const Step &step) {
        if (!step.is_between_host_buffers()) return;
        step.synchronize_operands();
        EXPECT_EQ(pwrite(file, step.source.words, 4 * step.count, 0), 4 * step.count);
        EXPECT_EQ(pread(file, step.target.words, 4 * step.count, 0), 4 * step.count);
        std::copy_n(step.source.model, step.count, step.target.model);
    }

    void make_invalid_call(const Step &step) {
        uint32_t *device = buffers[0]->words;
        void *memory;
        cudaError_t status;
        switch (draw_below(6)) {
        case 0: status = try_launch(update_state, {1, 1025 + draw_below(100)}, step.stream, device, 1); break;
        case 1: status = try_launch(update_state, {0, 1}, step.stream, device, 1); break;
        case 2: status = cudaMemcpyAsync(nullptr, device, 4, cudaMemcpyDeviceToDevice, step.stream); break;
        case 3: status = cudaMemsetAsync(device, 0, size_t(1) << 36, step.stream); break;
        case 4: status = cudaMalloc(&memory, size_t(1) << 44); break;
        default: status = cudaFreeHost(device);
        }
        EXPECT(status != cudaSuccess);
        EXPECT_STATUS(cudaGetLastError(), status);
        transcript += cudaGetErrorName(status);
    }

    std::mt19937 generator;
    Stream streams[STREAM_COUNT] = {Stream(), Stream(), Stream(cudaStreamDefault)};
    Stream capture_stream;
    Buffer<> flags{MemoryKind::pinned, 2};
    const int file = memfd_create("random-program", 0);
    std::string transcript;
};

} // namespace

CASE(random_programs) {
    load_kernels();
    for (uint32_t seed = 0; seed < PROGRAM_COUNT; seed++) {
        printf("seed %u:", seed);
        std::vector<std::unique_ptr<RandomWorker>> workers;
        for (int index = 0; index < THREAD_COUNT; index++)
            workers.push_back(std::make_unique<RandomWorker>(seed * THREAD_COUNT + index));
        for (int round = 0; round < ROUND_COUNT; round++) {
            std::vector<std::thread> threads;
            for (auto &worker : workers)
                threads.emplace_back([&worker] {
                    for (int step = 0; step < STEP_COUNT; step++) worker->run_step();
                });
            for (auto &thread : threads) thread.join();
            workers[round % THREAD_COUNT]->buffers.swap(workers[(round + 1) % THREAD_COUNT]->buffers);
        }
        OK(cudaDeviceSynchronize());
        for (auto &worker : workers) printf(" %zx", worker->verify_and_hash());
        puts("");
        fflush(stdout);
    }
}
