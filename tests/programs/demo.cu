// An ordinary CUDA program: runs kernels on device memory and on managed memory, and checks the results.
#include "check.h"
#include "kernels.h"

#include <vector>

int main() {
    constexpr uint32_t count = 1 << 20, threads = 256, blocks = count / threads;
    constexpr size_t bytes = count * sizeof(float);

    cudaDeviceProp device;
    OK(cudaGetDeviceProperties(&device, 0));
    printf("device: %s\n", device.name);

    std::vector<float> x(count), y(count, 1);
    for (uint32_t i = 0; i < count; i++) x[i] = i;
    float *device_x, *device_y;
    OK(cudaMalloc(&device_x, bytes));
    OK(cudaMalloc(&device_y, bytes));
    OK(cudaMemcpy(device_x, x.data(), bytes, cudaMemcpyHostToDevice));
    OK(cudaMemcpy(device_y, y.data(), bytes, cudaMemcpyHostToDevice));
    saxpy<<<blocks, threads>>>(2, device_x, device_y, count);
    OK(cudaGetLastError());
    OK(cudaMemcpy(y.data(), device_y, bytes, cudaMemcpyDeviceToHost));
    for (uint32_t i = 0; i < count; i++) EXPECT(y[i] == 2 * x[i] + 1);
    printf("saxpy: %u elements correct, the last is %.0f\n", count, y.back());

    uint32_t *words;
    unsigned long long *total;
    OK(cudaMallocManaged(&words, count * sizeof *words));
    OK(cudaMallocManaged(&total, sizeof *total));
    fill_sequence<<<blocks, threads>>>(words, count, 0);
    OK(cudaGetLastError());
    OK(cudaDeviceSynchronize());
    // The CPU updates what the GPU wrote, and the GPU sums the result.
    for (uint32_t i = 0; i < count; i++) EXPECT_EQ(words[i]++, i);
    *total = 0;
    sum_words<<<64, threads>>>(words, count, total);
    OK(cudaGetLastError());
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(*total, count * (count + 1ull) / 2);
    printf("sum of 1 to %u: %llu, in managed memory\n", count, *total);

    for (void *memory : std::initializer_list<void *>{device_x, device_y, words, total}) OK(cudaFree(memory));
    puts("PASS");
}
