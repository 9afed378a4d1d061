// Every launch entry point passes on the dimensions and arguments.
#include "support.h"

CASE(launch_dimensions_and_arguments) {
    constexpr uint32_t thread_count = 2 * 3 * 4 * 5 * 6 * 7;
    Buffer<> words(MemoryKind::device, thread_count);
    LAUNCH(write_thread_indices, LaunchConfig{{2, 3, 4}, {5, 6, 7}}, 0, words);
    EXPECT_ON_DEVICE(words, thread_count, i);

    Buffer<uint64_t> total(MemoryKind::device, 1);
    PaddedStruct padded = {3, {}, 500};
    uint64_t expected = 200 + padded.tag + padded.tail + 60000 + 1000000;
    for (uint64_t i = 0; i < 40; i++) expected += padded.words[i] = i << 33 | i;
    LAUNCH(sum_arguments, SINGLE_THREAD, 0, 200, padded, 60000, 1e6, total);
    EXPECT_EQ(read_value<uint64_t>(total), expected);
}

CASE(launch_entry_points) {
    Buffer<> state(MemoryKind::device, 1);
    struct {
        uint32_t *state, salt;
    } packed = {state, 0};
    void *pointers[] = {&packed.state, &packed.salt};

    packed.salt = 0;
    OK(cudaLaunchCooperativeKernel((const void *)update_state, 1, 1, pointers, 0, 0));

    packed.salt = 1;
    cudaLaunchAttribute cluster = {};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {1, 1, 1};
    cudaLaunchConfig_t config = {1, 1, 0, 0, &cluster, 1};
    OK(cudaLaunchKernelExC(&config, (const void *)update_state, pointers));

    packed.salt = 2;
    cudaFunction_t function;
    OK(cudaGetFuncBySymbol(&function, (const void *)update_state));
    OK(DRIVER(cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, 0, pointers, nullptr));

    packed.salt = 3;
    size_t bytes = sizeof packed.state + sizeof packed.salt;
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &packed, CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
    OK(DRIVER(cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, 0, nullptr, extra));

    EXPECT_EQ(read_word(state), compute_state(4));
}

CASE(device_global) {
    uint32_t words[TABLE_WORDS];
    for (uint32_t &word : words) word = 40;
    OK(cudaMemcpyToSymbol(get_table_symbol(), words, sizeof words, 0, HOST_TO_DEVICE));
    LAUNCH(increment_table, MULTI_BLOCK, 0);
    OK(cudaMemcpyFromSymbol(words, get_table_symbol(), sizeof words, 0, DEVICE_TO_HOST));
    EXPECT_EACH(words, TABLE_WORDS, 40 + i);
}

// A kernel's output reaches the program's standard output by the time a synchronize returns.
CASE(device_printf) {
    FILE *file = tmpfile();
    int saved_stdout = dup(STDOUT_FILENO);
    EXPECT(file && saved_stdout >= 0 && dup2(fileno(file), STDOUT_FILENO) >= 0);
    for (int number : {1, 2}) {
        LAUNCH(print_number, SINGLE_THREAD, 0, number);
        OK(cudaDeviceSynchronize());
        printf("after %d\n", number);
        fflush(stdout);
    }
    EXPECT(dup2(saved_stdout, STDOUT_FILENO) >= 0);
    char text[200] = {};
    EXPECT(pread(fileno(file), text, sizeof text - 1, 0) >= 0);
    if (strcmp(text, "number 1 from the device\nafter 1\nnumber 2 from the device\nafter 2\n"))
        DIE("standard output was:\n%s", text);
    fputs(text, stdout);
}
