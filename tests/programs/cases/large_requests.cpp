// Calls whose arrays exceed the 1 MiB limit of a message.
#include "support.h"

#include <algorithm>
#include <dlfcn.h>
#include <vector>

constexpr size_t LARGE_BUFFER_BYTES = 2 * MIB + 3;

CASE(large_node_list) {
    Stream stream;
    cudaGraph_t graph;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < 3; i++) LAUNCH(no_op, SINGLE_THREAD, stream);
    OK(cudaStreamEndCapture(stream, &graph));
    cudaGraphNode_t expected[3];
    size_t count = 3;
    OK(cudaGraphGetNodes(graph, expected, &count));

    // The capacities lie on both sides of the limit.
    for (size_t capacity : {130000, 130900, 131000, 131072, 140000, 1000000}) {
        std::vector<cudaGraphNode_t> nodes(capacity, expected[0]);
        count = capacity;
        OK(DRIVER(cuGraphGetNodes)(graph, nodes.data(), &count));
        EXPECT_EQ(count, 3);
        EXPECT(std::equal(expected, expected + 3, nodes.begin()));
        EXPECT_EQ(std::count(nodes.begin(), nodes.end(), nullptr), capacity - 3);
    }
    OK(cudaGraphDestroy(graph));
}

CASE(large_output_of_cached_call) {
    cudaDeviceProp properties;
    OK(cudaGetDeviceProperties(&properties, 0));
    for (int round = 0; round < 2; round++) {
        std::vector<char> name(LARGE_BUFFER_BYTES, 'x');
        OK(DRIVER(cuDeviceGetName)(name.data(), name.size(), 0));
        EXPECT(!strcmp(name.data(), properties.name));
    }
}

CASE(large_nvml_buffer) {
    OK(cudaFree(nullptr));
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    EXPECT(library);
    auto initialize = (int (*)())dlsym(library, "nvmlInit_v2");
    auto get_driver_version = (int (*)(char *, unsigned))dlsym(library, "nvmlSystemGetDriverVersion");
    char expected[96];
    EXPECT_EQ(initialize(), 0);
    EXPECT_EQ(get_driver_version(expected, sizeof expected), 0);
    for (int round = 0; round < 2; round++) {
        std::vector<char> version(LARGE_BUFFER_BYTES, 'x');
        EXPECT_EQ(get_driver_version(version.data(), version.size()), 0);
        EXPECT(!strcmp(version.data(), expected));
    }
}
