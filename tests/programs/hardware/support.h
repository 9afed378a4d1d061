// Helpers shared by the hardware cases. Each case prints a transcript of its driver calls, which tests/gpu compares
// with a native run. So a transcript holds statuses and values, and never a handle, an address or a time.
#pragma once

// Declares every version of each call under its own name.
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>

#include "cases/case.h"

#include <numeric>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <string>
#include <vector>

void *find_driver_entry(const char *name);
CUresult record_status(CUresult status, bool must_succeed);

// Both print the status. REQUIRE marks a failure as UNEXPECTED; RECORD's status only has to equal the native one.
#define REQUIRE(name, ...) record_status(((decltype(&name))find_driver_entry(#name))(__VA_ARGS__), true)
#define RECORD(name, ...) record_status(((decltype(&name))find_driver_entry(#name))(__VA_ARGS__), false)

template <typename... T> void print_values(const char *label, T... values) {
    printf("  %s =", label);
    (printf(" %.17g", (double)values), ...);
    puts("");
}
#define PRINT(...) print_values(#__VA_ARGS__, __VA_ARGS__)

void print_hash(const void *bytes, size_t count);
void print_device_hash(CUdeviceptr address, size_t count);

// Returns the path of a file that the build put in this program's directory.
std::string get_artifact_path(const char *name);
std::string read_file(const std::string &path);

// The initial state of most cases: the primary context, a stream, the kernels and some memory of each kind.
struct Fixture {
    static constexpr size_t WORD_COUNT = 1 << 16, BYTES = 4 * WORD_COUNT;
    CUcontext context;
    CUstream stream;
    CUmodule module;
    // fill(words, first) sets words[i] = first + i for each thread.
    CUfunction fill;
    CUdeviceptr device, other;
    uint32_t *pinned;
    std::vector<uint32_t> pageable;
    uint32_t first = 100;
    void *arguments[2] = {&device, &first};

    Fixture();
    ~Fixture();
    CUfunction get_function(const char *name);
    // Synchronizes, and prints the hashes of all four buffers.
    void print_buffers();
};

// Runs once with the legacy entry points, and once with the per-thread ones.
void run_with_both_default_streams(void (*run)(Fixture &));

#define FIXTURE_CASE(name)                                                                                             \
    static void name##_body(Fixture &);                                                                                \
    CASE(name) { run_with_both_default_streams(name##_body); }                                                         \
    static void name##_body([[maybe_unused]] Fixture &fixture)

constexpr CUmemLocation GPU = {CU_MEM_LOCATION_TYPE_DEVICE, 0}, CPU = {CU_MEM_LOCATION_TYPE_HOST, 0};
constexpr CUmemAccessDesc GPU_ACCESS = {GPU, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
