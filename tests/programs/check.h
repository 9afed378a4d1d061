// Assertions that print the source location and the failed expression, then exit with status 1.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <unistd.h>

// Uses _exit, because other threads may be blocked inside CUDA.
#define DIE(format, ...)                                                                                               \
    (fflush(stdout), fprintf(stderr, "%s:%d: " format "\n", __FILE__, __LINE__, __VA_ARGS__), _exit(1))

#define EXPECT(condition) ((condition) ? (void)0 : DIE("expected %s", #condition))

#define EXPECT_EQ(actual, expected)                                                                                    \
    do {                                                                                                               \
        long long actual_ = (long long)(actual), expected_ = (long long)(expected);                                    \
        if (actual_ != expected_) DIE("%s is %lld, expected %lld", #actual, actual_, expected_);                       \
    } while (0)

inline const char *get_status_name(cudaError_t status) { return cudaGetErrorName(status); }
// Driver and runtime error codes have the same numeric values.
inline const char *get_status_name(CUresult status) { return cudaGetErrorName((cudaError_t)status); }

#define EXPECT_STATUS(call, expected)                                                                                  \
    do {                                                                                                               \
        auto status_ = (call);                                                                                         \
        if ((int)status_ != (int)(expected))                                                                           \
            DIE("%s returned %s (%d), expected %s", #call, get_status_name(status_), (int)status_,                     \
                get_status_name(expected));                                                                            \
    } while (0)

// Asserts that a runtime or driver call succeeds.
#define OK(...) EXPECT_STATUS((__VA_ARGS__), cudaSuccess)
