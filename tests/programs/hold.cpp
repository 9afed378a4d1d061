// Allocates argv[1] MiB of device memory and waits, for tests that kill the client or worker or measure them while
// idle. For each input line, it launches a kernel, synchronizes and prints the status.
#include "cases/support.h"

int main(int, char **argv) {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    size_t bytes = atoi(argv[1]) * MIB;
    void *memory;
    OK(cudaMalloc(&memory, bytes));
    OK(cudaMemset(memory, 1, bytes));
    OK(cudaDeviceSynchronize());
    puts("ready");
    for (int character; (character = getchar()) != EOF;) {
        if (character != '\n') continue;
        cudaError_t status = try_launch(no_op, SINGLE_THREAD, 0);
        puts(cudaGetErrorName(status == cudaSuccess ? cudaDeviceSynchronize() : status));
    }
}
