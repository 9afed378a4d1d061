// Runtime API features that need a real GPU. This file is compiled as relocatable device code.
#include "cases/case.h"
#include "check.h"

#include <assert.h>
#include <cooperative_groups.h>
#include <numeric>
#include <vector>

constexpr int LETTER_COUNT = 24, WIDTH = 100, HEIGHT = 37;

__constant__ int scores[LETTER_COUNT];
__managed__ int total = 7, *addends;

// Like a sequence search: reads letters from a texture over pitched memory, and scores from constant memory.
__global__ void score_rows(cudaTextureObject_t letters, int *sums) {
    for (int x = 0; x < WIDTH; x++) sums[threadIdx.x] += scores[tex2D<unsigned char>(letters, x, threadIdx.x)];
}

CASE(runtime_textures_and_constants) {
    std::vector<unsigned char> letters(WIDTH * HEIGHT);
    std::vector<int> weights(LETTER_COUNT), sums(HEIGHT);
    for (size_t i = 0; i < letters.size(); i++) letters[i] = i * i % LETTER_COUNT;
    std::iota(weights.begin(), weights.end(), -5);
    cudaResourceDesc resource = {cudaResourceTypePitch2D};
    auto &rows = resource.res.pitch2D;
    rows = {nullptr, cudaCreateChannelDesc<unsigned char>(), WIDTH, HEIGHT};
    cudaTextureDesc sampling = {};
    cudaTextureObject_t texture;
    int *device_sums;
    OK(cudaMallocPitch(&rows.devPtr, &rows.pitchInBytes, WIDTH, HEIGHT));
    OK(cudaMemcpy2D(rows.devPtr, rows.pitchInBytes, letters.data(), WIDTH, WIDTH, HEIGHT, cudaMemcpyHostToDevice));
    OK(cudaMemcpyToSymbol(scores, weights.data(), sizeof scores));
    OK(cudaCreateTextureObject(&texture, &resource, &sampling, nullptr));
    OK(cudaMalloc(&device_sums, 4 * HEIGHT));
    OK(cudaMemset(device_sums, 0, 4 * HEIGHT));
    score_rows<<<1, HEIGHT>>>(texture, device_sums);
    OK(cudaMemcpy(sums.data(), device_sums, 4 * HEIGHT, cudaMemcpyDeviceToHost));
    for (size_t i = 0; i < letters.size(); i++) sums[i / WIDTH] -= weights[letters[i]];
    for (int sum : sums) EXPECT_EQ(sum, 0);
}

__global__ void add_to_total() { atomicAdd(&total, addends[threadIdx.x]++); }

__global__ void launch_from_device() { add_to_total<<<1, 4>>>(); }

__global__ void add_twice_across_the_grid() {
    atomicAdd(&total, 1);
    cooperative_groups::this_grid().sync();
    atomicAdd(addends, total);
}

CASE(runtime_managed_globals_and_device_launches) {
    EXPECT_EQ(total, 7);
    OK(cudaMallocManaged(&addends, 16));
    std::iota(addends, addends + 4, 1);
    add_to_total<<<1, 4>>>();
    launch_from_device<<<1, 1>>>();
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(total, 7 + 10 + 14);
    total = *addends = 0;
    OK(cudaLaunchCooperativeKernel((void *)add_twice_across_the_grid, 10, 1, nullptr));
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(*addends, 100);
}

__global__ void assert_is_one(int value) { assert(value == 1); }

CASE(runtime_assert) {
    // The message then becomes part of the transcript.
    dup2(1, 2);
    assert_is_one<<<1, 1>>>(2);
    EXPECT_STATUS(cudaDeviceSynchronize(), cudaErrorAssert);
    fflush(stderr);
    _exit(0);
}
