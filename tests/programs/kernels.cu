#include "kernels.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#ifdef __CUDACC__
#define DEVICE_ARRAY(type, name, count) __device__ type name[count]
#endif

DEVICE_ARRAY(uint32_t, table, TABLE_WORDS);

#ifdef __CUDACC__
const void *get_table_symbol() { return table; }
#endif

#define FOR_EACH_INDEX(i, count)                                                                                       \
    for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)

extern "C" {

__global__ void no_op() {}

__global__ void saxpy(float a, const float *x, float *y, uint32_t count) {
    FOR_EACH_INDEX(i, count) y[i] = a * x[i] + y[i];
}

__global__ void sum_words(const uint32_t *words, uint32_t count, unsigned long long *total) {
    unsigned long long partial_sum = 0;
    FOR_EACH_INDEX(i, count) partial_sum += words[i];
    atomicAdd(total, partial_sum);
}

__global__ void fill_sequence(uint32_t *words, uint32_t count, uint32_t first) {
    FOR_EACH_INDEX(i, count) words[i] = first + i;
}

__global__ void add_words(uint32_t *to, const uint32_t *from, uint32_t count, uint32_t addend) {
    FOR_EACH_INDEX(i, count) to[i] = from[i] + addend;
}

__global__ void add_indirect(uint32_t *const *pointer, uint32_t count, uint32_t addend) {
    FOR_EACH_INDEX(i, count) (*pointer)[i] += addend;
}

__global__ void add_indexed(uint32_t *base, int64_t first_index, uint32_t count, uint32_t addend) {
    FOR_EACH_INDEX(i, count) base[first_index + i] += addend;
}

__global__ void add_packed(PackedPointer packed, uint32_t count, uint32_t addend) {
    FOR_EACH_INDEX(i, count) packed.words[i] += addend;
}

__global__ void add_tagged(uint64_t tagged_address, uint32_t count, uint32_t addend) {
    uint32_t *words = (uint32_t *)(tagged_address & ADDRESS_MASK);
    FOR_EACH_INDEX(i, count) words[i] += addend;
}

__global__ void add_split(uint32_t address_high, uint32_t count, uint32_t address_low, uint32_t addend) {
    uint32_t *words = (uint32_t *)(uint64_t(address_high) << 32 | address_low);
    FOR_EACH_INDEX(i, count) words[i] += addend;
}

__global__ void fill_histogram(uint32_t *bins, uint32_t bin_count, uint32_t count) {
    FOR_EACH_INDEX(i, count) atomicAdd(&bins[i % bin_count], 1u);
}

__global__ void echo_messages(Mailbox request, Mailbox reply, uint32_t count, uint32_t message_count) {
    for (uint32_t sequence = 1; sequence <= message_count; sequence++) {
        while (*request.sequence != sequence) __nanosleep(20000);
        __threadfence_system();
        for (uint32_t i = 0; i < count; i++) reply.payload[i] = request.payload[i] + 1;
        __threadfence_system();
        *reply.sequence = sequence;
        __threadfence_system();
    }
}

__global__ void update_state(uint32_t *state, uint32_t salt) { *state = advance_state(*state, salt); }

__global__ void set_odd_bytes(uint8_t *bytes, uint32_t count, uint8_t value) {
    FOR_EACH_INDEX(i, count / 2) bytes[2 * i + 1] = value;
}

__global__ void echo_pings(const volatile uint32_t *ping, volatile uint32_t *pong, uint32_t rounds) {
    for (uint32_t round = 1; round <= rounds; round++) {
        while (*ping != round) __nanosleep(20000);
        *pong = round;
        __threadfence_system();
    }
}

// One __nanosleep lasts at most a millisecond, and may be shorter than requested.
__global__ void delay_stream(uint32_t milliseconds) {
    for (uint32_t i = 0; i < milliseconds; i++) __nanosleep(1000000);
}

__global__ void write_thread_indices(uint32_t *words) {
    uint32_t block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    uint32_t thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    uint32_t index = block * blockDim.x * blockDim.y * blockDim.z + thread;
    words[index] = index;
}

__global__ void sum_arguments(uint8_t small, PaddedStruct mixed, uint16_t middle, double real, uint64_t *total) {
    uint64_t sum = small + mixed.tag + mixed.tail + middle + (uint64_t)real;
    for (uint64_t word : mixed.words) sum += word;
    *total = sum;
}

__global__ void increment_table() { FOR_EACH_INDEX(i, TABLE_WORDS) table[i] += i; }

__global__ void print_number(int number) { printf("number %d from the device\n", number); }

__global__ void raise_trap() { __trap(); }

__global__ void invoke_syscall([[maybe_unused]] int64_t *words) {
#ifndef __CUDACC__
    long result = syscall(words[0], words[1], words[2], words[3], words[4], words[5], words[6]);
    words[0] = result < 0 ? -errno : result;
#endif
}
}
