// Helpers shared by the cases: RAII buffers, streams and events, kernel launches, and a barrier that blocks a stream.
#pragma once

#include "case.h"
#include "check.h"
#include "kernels.h"

#include <atomic>
#include <initializer_list>
#include <stdlib.h>
#include <string.h>

// Asserts that array[i] equals `expected`, an expression that may use i, for each i below `count`.
#define EXPECT_EACH(array, count, expected)                                                                            \
    for (size_t i = 0; i < (size_t)(count); i++)                                                                       \
        if ((array)[i] != (expected))                                                                                  \
    DIE("%s[%zu] of %zu is %llu, expected %llu", #array, i, (size_t)(count), (unsigned long long)(array)[i],           \
        (unsigned long long)(expected))

// Looks up a driver function by its unversioned name. There is no stub library to link against.
#define DRIVER(name) ((decltype(&name))get_driver_entry(#name))

// Internal linkage, because per_thread.cpp compiles these helpers against the per-thread runtime entry points.
namespace {

constexpr size_t KIB = 1 << 10, MIB = 1 << 20, PAGE_BYTES = 4096;
constexpr cudaMemcpyKind HOST_TO_DEVICE = cudaMemcpyHostToDevice, DEVICE_TO_HOST = cudaMemcpyDeviceToHost;
// Word counts. SMALL_COUNT words fit inline in a message, and LARGE_COUNT words need a bulk transfer.
constexpr uint32_t SMALL_COUNT = 16, LARGE_COUNT = 3 * MIB + 5;

inline void *get_driver_entry(const char *name) {
    void *entry = nullptr;
    // Not CUDA_VERSION: a newer compiler's would exceed the driver's.
    OK(cudaGetDriverEntryPointByVersion(name, &entry, 13000, cudaEnableLegacyStream, nullptr));
    if (!entry) DIE("the driver does not export %s", name);
    return entry;
}

inline void sleep_ms(unsigned milliseconds) { usleep(milliseconds * 1000); }

inline void wait_until(const std::atomic<uint32_t> &value, uint32_t expected) {
    while (value != expected) usleep(20);
}

// `pinned` and `registered` have the mapped flag, and the `_default` kinds have no flag.
enum class MemoryKind { device, pinned, pinned_default, registered, registered_default, pageable, managed };

// A zero-initialized array of `count` elements. A registered array has unaligned ends, and shares its first and last
// pages with guard bytes that the destructor checks.
template <typename T = uint32_t> class Buffer {
  public:
    Buffer(MemoryKind kind, size_t count) : bytes(count * sizeof(T)), kind(kind) {
        switch (kind) {
        case MemoryKind::device: OK(cudaMalloc((void **)&elements, bytes)); break;
        case MemoryKind::pinned: OK(cudaHostAlloc((void **)&elements, bytes, cudaHostAllocMapped)); break;
        case MemoryKind::pinned_default: OK(cudaHostAlloc((void **)&elements, bytes, cudaHostAllocDefault)); break;
        case MemoryKind::registered: allocate_and_register(cudaHostRegisterMapped); break;
        case MemoryKind::registered_default: allocate_and_register(cudaHostRegisterDefault); break;
        case MemoryKind::pageable: elements = (T *)malloc(bytes); break;
        case MemoryKind::managed: OK(cudaMallocManaged((void **)&elements, bytes, cudaMemAttachGlobal)); break;
        }
        EXPECT(elements);
        if (kind != MemoryKind::device) {
            memset(elements, 0, bytes);
        } else {
            OK(cudaMemset(elements, 0, bytes));
            OK(cudaStreamSynchronize(0));
        }
    }
    Buffer(const Buffer &) = delete;
    ~Buffer() {
        if (kind == MemoryKind::pageable) free(elements);
        else if (kind == MemoryKind::device || kind == MemoryKind::managed) OK(cudaFree(elements));
        else if (kind == MemoryKind::pinned || kind == MemoryKind::pinned_default) OK(cudaFreeHost(elements));
        else unregister_and_free();
    }
    operator T *() const { return elements; }

    const size_t bytes;

  private:
    static constexpr size_t GUARD_BYTES = 152;
    static constexpr uint8_t GUARD_VALUE = 0xa5;

    void allocate_and_register(unsigned flags) {
        size_t page_count = (bytes + 2 * GUARD_BYTES) / PAGE_BYTES + 1;
        auto block = (uint8_t *)aligned_alloc(PAGE_BYTES, page_count * PAGE_BYTES);
        EXPECT(block);
        memset(block, GUARD_VALUE, bytes + 2 * GUARD_BYTES);
        elements = (T *)(block + GUARD_BYTES);
        OK(cudaHostRegister(elements, bytes, flags));
    }

    void unregister_and_free() {
        OK(cudaHostUnregister(elements));
        uint8_t *before = (uint8_t *)elements - GUARD_BYTES, *after = (uint8_t *)elements + bytes;
        EXPECT_EACH(before, GUARD_BYTES, GUARD_VALUE);
        EXPECT_EACH(after, GUARD_BYTES, GUARD_VALUE);
        free(before);
    }

    const MemoryKind kind;
    T *elements = nullptr;
};

class Stream {
  public:
    explicit Stream(unsigned flags = cudaStreamNonBlocking) { OK(cudaStreamCreateWithFlags(&stream, flags)); }
    Stream(const Stream &) = delete;
    ~Stream() { OK(cudaStreamDestroy(stream)); }
    operator cudaStream_t() const { return stream; }
    void sync() const { OK(cudaStreamSynchronize(stream)); }

  private:
    cudaStream_t stream;
};

class Event {
  public:
    explicit Event(unsigned flags = cudaEventDefault) { OK(cudaEventCreateWithFlags(&event, flags)); }
    Event(const Event &) = delete;
    ~Event() { OK(cudaEventDestroy(event)); }
    operator cudaEvent_t() const { return event; }

  private:
    cudaEvent_t event;
};

struct LaunchConfig {
    dim3 grid = 1, block = 1;
    size_t shared_bytes = 0;
};

const LaunchConfig SINGLE_THREAD, MULTI_BLOCK = {8, 128};

// Excludes arguments from template deduction, so that they convert to the kernel's parameter types.
template <typename T> struct TypeIdentity {
    using Type = T;
};

template <typename... Parameters>
cudaError_t try_launch(void (*kernel)(Parameters...), LaunchConfig config, cudaStream_t stream,
                       typename TypeIdentity<Parameters>::Type... arguments) {
    void *pointers[] = {(void *)&arguments..., nullptr};
    return cudaLaunchKernel((const void *)kernel, config.grid, config.block, pointers, config.shared_bytes, stream);
}

#define LAUNCH(...) OK(try_launch(__VA_ARGS__))

template <typename T> T read_value(const T *device, cudaStream_t stream = 0) {
    T value;
    OK(cudaMemcpyAsync(&value, device, sizeof value, DEVICE_TO_HOST, stream));
    OK(cudaStreamSynchronize(stream));
    return value;
}

inline uint32_t read_word(const uint32_t *device, cudaStream_t stream = 0) { return read_value(device, stream); }

// EXPECT_EACH for an array of words in device memory.
#define EXPECT_ON_DEVICE(device, count, expected)                                                                      \
    do {                                                                                                               \
        Buffer<> device##_copy(MemoryKind::pageable, count);                                                           \
        OK(cudaMemcpy(device##_copy, device, device##_copy.bytes, DEVICE_TO_HOST));                                    \
        EXPECT_EACH(device##_copy, count, expected);                                                                   \
    } while (0)

// Returns the state after the kernel `advance` has run with the salts 0 to step_count - 1.
inline uint32_t compute_state(uint32_t step_count, uint32_t state = 0) {
    for (uint32_t salt = 0; salt < step_count; salt++) state = advance_state(state, salt);
    return state;
}

// Loads every kernel. Lazy loading can synchronize the device, which deadlocks while a stream is blocked.
inline void load_kernels() {
    cudaFuncAttributes attributes;
#define LOAD(kernel) OK(cudaFuncGetAttributes(&attributes, (const void *)kernel));
    EACH_KERNEL(LOAD)
#undef LOAD
    LAUNCH(no_op, SINGLE_THREAD, 0);
    OK(cudaDeviceSynchronize());
}

// Blocks streams with cuStreamWaitValue32 until it is released. Do not allocate or free while a stream is blocked.
class StreamBarrier {
  public:
    explicit StreamBarrier(MemoryKind kind = MemoryKind::pinned) : flag(kind, 1) { load_kernels(); }
    void block(cudaStream_t stream) { OK(wait_value(stream, address(), 1, CU_STREAM_WAIT_VALUE_GEQ)); }
    void release() { __atomic_store_n((uint32_t *)flag, 1, __ATOMIC_SEQ_CST); }
    void release_from(cudaStream_t stream) { OK(write_value(stream, address(), 1, CU_STREAM_WRITE_VALUE_DEFAULT)); }

  private:
    CUdeviceptr address() const { return (CUdeviceptr)(uint32_t *)flag; }

    Buffer<> flag;
    decltype(&cuStreamWaitValue32) wait_value = DRIVER(cuStreamWaitValue32);
    decltype(&cuStreamWriteValue32) write_value = DRIVER(cuStreamWriteValue32);
};

} // namespace
