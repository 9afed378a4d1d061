// A CPU implementation of the subset of CUDA C++ that the test kernels use.
#pragma once

#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

struct Dim {
    uint32_t x, y, z;
};

static thread_local Dim gridDim, blockDim, blockIdx, threadIdx;
static thread_local jmp_buf trap_handler;

// Each context has its own copy of a global, in device memory. A launch points `name` at that copy.
#define DEVICE_ARRAY(type, name, count)                                                                                \
    static thread_local type *name;                                                                                    \
    constexpr size_t name##_bytes = sizeof(type) * (count)

[[noreturn]] static inline void __trap() { longjmp(trap_handler, 1); }

static inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

static inline void __nanosleep(unsigned nanoseconds) {
    timespec time = {0, nanoseconds};
    nanosleep(&time, nullptr);
}

template <typename T> static inline T atomicAdd(T *address, T addend) {
    return __atomic_fetch_add(address, addend, __ATOMIC_RELAXED);
}
