// The kernels that the hardware cases load through the driver, as a cubin, as PTX and as a fatbin.
#include <cuda.h>
#include <stdint.h>

__device__ uint32_t table[4] = {1, 2, 3, 4};
__managed__ uint32_t counter = 5;

extern "C" {

__global__ void fill(uint32_t *words, uint32_t first) {
    uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
    words[index] = first + index;
}

__global__ void increment_counter() { counter += table[1]; }

__global__ void sample_texture(float *to, cudaTextureObject_t from) {
    to[blockIdx.x * blockDim.x + threadIdx.x] = tex2D<float>(from, threadIdx.x + 0.75f, blockIdx.x + 0.25f);
}

__global__ void write_surface(cudaSurfaceObject_t to) {
    surf2Dwrite(1.f * threadIdx.x * blockIdx.x, to, 4 * threadIdx.x, blockIdx.x);
}

// Increments the word, and repeats the graph loop while it is below 5.
__global__ void step_loop(uint32_t *word, cudaGraphConditionalHandle condition) {
    cudaGraphSetConditional(condition, ++*word < 5);
}

// Stores a tile of 16 by 16 words through a tensor map.
__global__ void store_tile(const __grid_constant__ CUtensorMap map) {
    __shared__ alignas(128) uint32_t tile[256];
    for (int i = 0; i < 256; i++) tile[i] = i;
    asm volatile("fence.proxy.async;\n"
                 "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {16, 8}], [%1];\n"
                 "cp.async.bulk.commit_group;\n"
                 "cp.async.bulk.wait_group 0;" ::"l"(&map),
                 "r"((uint32_t)__cvta_generic_to_shared(tile))
                 : "memory");
}
}
