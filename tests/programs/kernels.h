// The kernels of every test program. nvcc compiles them for the GPU. tests/sim compiles the same source for the CPU and
// runs a launch's threads sequentially, so kernels must not use barriers, shared memory or warp operations.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifndef __CUDACC__
#undef __global__
#define __global__
#endif

// Larger than a register and padded, so that passing it checks the parameter layout.
struct PaddedStruct {
    uint8_t tag;
    uint64_t words[40];
    uint16_t tail;
};

// Holds a pointer at an unaligned offset.
struct __attribute__((packed)) PackedPointer {
    uint8_t tag;
    uint32_t *words;
};

// A message is a sequence number and its payload, which may be in different allocations.
struct Mailbox {
    volatile uint32_t *sequence, *payload;
};

constexpr uint32_t TABLE_WORDS = 16;
// The bits of a tagged pointer that hold the address.
constexpr uint64_t ADDRESS_MASK = (uint64_t(1) << 48) - 4;

// One step of a generator whose result depends on the order of the steps.
#ifdef __CUDACC__
__host__ __device__
#endif
inline uint32_t advance_state(uint32_t state, uint32_t salt) { return state * 1664525u + salt; }

extern "C" {
__global__ void no_op();
__global__ void saxpy(float a, const float *x, float *y, uint32_t count);
__global__ void sum_words(const uint32_t *words, uint32_t count, unsigned long long *total);
// words[i] = first + i
__global__ void fill_sequence(uint32_t *words, uint32_t count, uint32_t first);
__global__ void add_words(uint32_t *to, const uint32_t *from, uint32_t count, uint32_t addend);
// (*pointer)[i] += addend
__global__ void add_indirect(uint32_t *const *pointer, uint32_t count, uint32_t addend);
// Each of these adds `addend` to `count` words, at an address that the kernel has to compute.
__global__ void add_indexed(uint32_t *base, int64_t first_index, uint32_t count, uint32_t addend);
__global__ void add_packed(PackedPointer packed, uint32_t count, uint32_t addend);
__global__ void add_tagged(uint64_t tagged_address, uint32_t count, uint32_t addend);
__global__ void add_split(uint32_t address_high, uint32_t count, uint32_t address_low, uint32_t addend);
// Atomically increments bins[i % bin_count] for each i below `count`.
__global__ void fill_histogram(uint32_t *bins, uint32_t bin_count, uint32_t count);
// For each sequence number from 1 to message_count: waits for that request, stores its `count` payload words plus one
// as the reply's payload, and then stores the reply's sequence number. Launch it with one thread.
__global__ void echo_messages(Mailbox request, Mailbox reply, uint32_t count, uint32_t message_count);
__global__ void update_state(uint32_t *state, uint32_t salt);
__global__ void set_odd_bytes(uint8_t *bytes, uint32_t count, uint8_t value);
// For each round from 1: waits until *ping is the round, then sets *pong to it.
__global__ void echo_pings(const volatile uint32_t *ping, volatile uint32_t *pong, uint32_t rounds);
__global__ void delay_stream(uint32_t milliseconds);
// Each thread writes its own index in the whole three-dimensional launch.
__global__ void write_thread_indices(uint32_t *words);
__global__ void sum_arguments(uint8_t small, PaddedStruct mixed, uint16_t middle, double real, uint64_t *total);
// Adds each word's index to the global `table`.
__global__ void increment_table();
__global__ void print_number(int number);
__global__ void raise_trap();
// On the simulated GPU, makes system call words[0] with the arguments words[1..6], and stores its result or -errno in
// words[0].
__global__ void invoke_syscall(int64_t *words);
}

// Returns the host-side symbol of the global `table`, for calls such as cudaMemcpyToSymbol.
const void *get_table_symbol();

#define EACH_KERNEL(X) \
    X(no_op) X(saxpy) X(sum_words) X(fill_sequence) X(add_words) X(add_indirect) X(update_state) X(set_odd_bytes) \
    X(echo_pings) X(delay_stream) X(write_thread_indices) X(sum_arguments) X(increment_table) X(print_number) \
    X(raise_trap) X(invoke_syscall) X(add_indexed) X(add_packed) X(add_tagged) X(add_split) X(fill_histogram) \
    X(echo_messages)
#define EACH_GLOBAL(X) X(table)
