// Graphs that are built node by node, and updates of their executable graphs.
#include "support.h"

#include <fstream>
#include <string>
#include <vector>

namespace {

// A graph that is instantiated at its first launch.
struct Graph {
    cudaGraph_t handle;
    cudaGraphExec_t executable = nullptr;

    Graph() { OK(cudaGraphCreate(&handle, 0)); }
    Graph(const Graph &) = delete;
    ~Graph() {
        if (executable) OK(cudaGraphExecDestroy(executable));
        OK(cudaGraphDestroy(handle));
    }
    operator cudaGraph_t() const { return handle; }

    void launch(cudaStream_t stream = 0) {
        if (!executable) OK(cudaGraphInstantiate(&executable, handle, 0));
        OK(cudaGraphLaunch(executable, stream));
    }

    void launch_and_synchronize() {
        launch();
        OK(cudaStreamSynchronize(0));
    }
};

// The parameters of a node that runs the kernel `advance`.
struct AdvanceParameters {
    uint32_t *state, salt;
    void *arguments[2] = {&state, &salt};
    cudaKernelNodeParams node = {(void *)update_state, 1, 1, 0, arguments, nullptr};

    AdvanceParameters(uint32_t *state, uint32_t salt) : state(state), salt(salt) {}
    AdvanceParameters(const AdvanceParameters &) = delete;
};

cudaGraphNode_t add_advance_node(cudaGraph_t graph, std::vector<cudaGraphNode_t> dependencies, uint32_t *state,
                                 uint32_t salt) {
    cudaGraphNode_t node;
    AdvanceParameters parameters(state, salt);
    OK(cudaGraphAddKernelNode(&node, graph, dependencies.data(), dependencies.size(), &parameters.node));
    return node;
}

uint32_t apply_salts(std::initializer_list<uint32_t> salts, uint32_t state = 0) {
    for (uint32_t salt : salts) state = advance_state(state, salt);
    return state;
}

cudaGraphNodeType get_node_type(cudaGraphNode_t node) {
    cudaGraphNodeType type;
    OK(cudaGraphNodeGetType(node, &type));
    return type;
}

size_t count_edges(cudaGraph_t graph) {
    size_t count;
    OK(cudaGraphGetEdges(graph, nullptr, nullptr, nullptr, &count));
    return count;
}

void triple_word(void *word) { *(uint32_t *)word *= 3; }

} // namespace

CASE(graph_follows_dependencies) {
    Buffer<> state(MemoryKind::device, 1);
    Graph graph;
    cudaGraphNode_t last = add_advance_node(graph, {}, state, 2), first = add_advance_node(graph, {}, state, 0), empty;
    cudaGraphNode_t second = add_advance_node(graph, {first}, state, 1);
    OK(cudaGraphAddEmptyNode(&empty, graph, &second, 1));
    OK(cudaGraphAddDependencies(graph, &empty, &last, nullptr, 1));
    graph.launch();
    EXPECT_EQ(read_word(state), compute_state(3));
}

CASE(graph_topology_queries) {
    Graph graph;
    cudaGraphNode_t root, leaves[2], nodes[4], targets[4];
    OK(cudaGraphAddEmptyNode(&root, graph, nullptr, 0));
    for (cudaGraphNode_t &leaf : leaves) OK(cudaGraphAddEmptyNode(&leaf, graph, &root, 1));

    size_t count = 4;
    OK(cudaGraphGetNodes(graph, nodes, &count));
    EXPECT(count == 3 && !nodes[3]);
    OK(cudaGraphGetRootNodes(graph, nodes, &count));
    EXPECT(count == 1 && nodes[0] == root);
    OK(cudaGraphNodeGetDependencies(leaves[1], nodes, nullptr, &count));
    EXPECT(count == 1 && nodes[0] == root);
    OK(cudaGraphNodeGetDependentNodes(root, nullptr, nullptr, &count));
    EXPECT_EQ(count, 2);

    OK(cudaGraphRemoveDependencies(graph, &root, leaves, nullptr, 1));
    OK(cudaGraphGetEdges(graph, nodes, targets, nullptr, &count));
    EXPECT(count == 1 && nodes[0] == root && targets[0] == leaves[1]);
    OK(cudaGraphDestroyNode(root));
    EXPECT_EQ(count_edges(graph), 0);
}

CASE(graph_clone_is_independent) {
    Buffer<> state(MemoryKind::device, 1);
    Graph graph, clone;
    cudaGraphNode_t node = add_advance_node(graph, {}, state, 1), cloned_node;
    OK(cudaGraphDestroy(clone));
    OK(cudaGraphClone(&clone.handle, graph));
    OK(cudaGraphNodeFindInClone(&cloned_node, node, clone));
    AdvanceParameters parameters(state, 2);
    OK(cudaGraphKernelNodeSetParams(cloned_node, &parameters.node));
    graph.launch();
    clone.launch();
    EXPECT_EQ(read_word(state), apply_salts({1, 2}));
}

CASE(graph_prints_dot_file) {
    Graph graph;
    cudaGraphNode_t first, second;
    OK(cudaGraphAddEmptyNode(&first, graph, nullptr, 0));
    OK(cudaGraphAddEmptyNode(&second, graph, &first, 1));
    char path[] = "/tmp/outboard-graph-XXXXXX";
    EXPECT(close(mkstemp(path)) == 0);
    OK(cudaGraphDebugDotPrint(graph, path, 0));
    std::string text;
    std::getline(std::ifstream(path), text, '\0');
    unlink(path);
    EXPECT(text.find("digraph") == 0 && text.find("->") != text.npos);
}

CASE(graph_kernel_node_returns_arguments) {
    Buffer<> state(MemoryKind::device, 1);
    Graph graph;
    cudaGraphNode_t node = add_advance_node(graph, {}, state, 7);
    CUDA_KERNEL_NODE_PARAMS parameters;
    OK(DRIVER(cuGraphKernelNodeGetParams)(node, &parameters));
    EXPECT(*(uint32_t **)parameters.kernelParams[0] == state);
    EXPECT_EQ(*(uint32_t *)parameters.kernelParams[1], 7);
    // The returned parameters are valid input.
    cudaGraphNode_t copy;
    OK(DRIVER(cuGraphAddKernelNode)(&copy, graph, &node, 1, &parameters));
    graph.launch();
    EXPECT_EQ(read_word(state), apply_salts({7, 7}));
}

// Each update affects only later launches, although nothing synchronizes in between.
CASE(graph_kernel_updates_keep_order) {
    constexpr uint32_t LAUNCH_COUNT = 100;
    Buffer<> state(MemoryKind::device, 1);
    Stream stream;
    Graph graph;
    cudaGraphNode_t node = add_advance_node(graph, {}, state, 0);
    graph.launch(stream);
    AdvanceParameters parameters(state, 1);
    for (; parameters.salt < LAUNCH_COUNT; parameters.salt++) {
        OK(cudaGraphExecKernelNodeSetParams(graph.executable, node, &parameters.node));
        graph.launch(stream);
    }
    parameters.node.blockDim = 2000;
    EXPECT(cudaGraphExecKernelNodeSetParams(graph.executable, node, &parameters.node) != cudaSuccess);
    EXPECT_EQ(read_word(state, stream), compute_state(LAUNCH_COUNT));
}

CASE(graph_disabled_node_is_skipped) {
    Buffer<> state(MemoryKind::device, 1);
    Graph graph;
    cudaGraphNode_t first = add_advance_node(graph, {}, state, 1);
    add_advance_node(graph, {first}, state, 2);
    graph.launch();
    unsigned is_enabled = 1;
    OK(cudaGraphNodeSetEnabled(graph.executable, first, 0));
    OK(cudaGraphNodeGetEnabled(graph.executable, first, &is_enabled));
    EXPECT_EQ(is_enabled, 0);
    graph.launch();
    EXPECT_EQ(read_word(state), apply_salts({1, 2, 2}));
}

CASE(graph_update_requires_same_topology) {
    Buffer<> state(MemoryKind::device, 1);
    Graph graph, updated;
    add_advance_node(graph, {}, state, 1);
    graph.launch();
    cudaGraphNode_t node = add_advance_node(updated, {}, state, 2);
    cudaGraphExecUpdateResultInfo info;
    OK(cudaGraphExecUpdate(graph.executable, updated, &info));
    graph.launch();
    add_advance_node(updated, {node}, state, 3);
    EXPECT_STATUS(cudaGraphExecUpdate(graph.executable, updated, &info), cudaErrorGraphExecUpdateFailure);
    EXPECT_EQ(info.result, cudaGraphExecUpdateErrorTopologyChanged);
    graph.launch();
    EXPECT_EQ(read_word(state), apply_salts({1, 2, 2}));
}

CASE(graph_memset_node) {
    Buffer<> words(MemoryKind::device, SMALL_COUNT);
    Graph graph;
    cudaGraphNode_t node;
    cudaMemsetParams parameters = {words, 0, 1, sizeof(uint32_t), SMALL_COUNT, 1}, stored;
    OK(cudaGraphAddMemsetNode(&node, graph, nullptr, 0, &parameters));
    parameters.value = 2;
    OK(cudaGraphMemsetNodeSetParams(node, &parameters));
    OK(cudaGraphMemsetNodeGetParams(node, &stored));
    EXPECT_EQ(stored.value, 2);
    graph.launch();
    EXPECT_ON_DEVICE(words, SMALL_COUNT, 2);
    parameters.value = 3;
    OK(cudaGraphExecMemsetNodeSetParams(graph.executable, node, &parameters));
    graph.launch();
    EXPECT_ON_DEVICE(words, SMALL_COUNT, 3);
}

// A copy node reads and writes host memory at each launch.
static void check_copy_nodes(MemoryKind kind, uint32_t count) {
    Buffer<> input(kind, count), other_input(kind, count), output(kind, count), device(MemoryKind::device, count);
    Graph graph;
    cudaGraphNode_t upload, download;
    OK(cudaGraphAddMemcpyNode1D(&upload, graph, nullptr, 0, device, other_input, device.bytes, HOST_TO_DEVICE));
    OK(cudaGraphAddMemcpyNode1D(&download, graph, &upload, 1, output, device, device.bytes, DEVICE_TO_HOST));
    OK(cudaGraphMemcpyNodeSetParams1D(upload, device, input, device.bytes, HOST_TO_DEVICE));
    cudaMemcpy3DParms stored;
    OK(cudaGraphMemcpyNodeGetParams(upload, &stored));
    EXPECT(stored.srcPtr.ptr == input && stored.extent.width == device.bytes);
    EXPECT_EQ(get_node_type(upload), cudaGraphNodeTypeMemcpy);
    for (uint32_t round = 1; round <= 2; round++) {
        for (uint32_t i = 0; i < count; i++) input[i] = round * i;
        graph.launch_and_synchronize();
        EXPECT_EACH(output, count, round * i);
    }
    for (uint32_t i = 0; i < count; i++) other_input[i] = i + 5;
    OK(cudaGraphExecMemcpyNodeSetParams1D(graph.executable, upload, device, other_input, device.bytes, HOST_TO_DEVICE));
    graph.launch_and_synchronize();
    EXPECT_EACH(output, count, i + 5);
}

CASE(graph_pinned_copy_nodes) {
    for (uint32_t count : {SMALL_COUNT, 100'000u}) check_copy_nodes(MemoryKind::pinned_default, count);
}

CASE(graph_pageable_copy_nodes) {
    for (uint32_t count : {SMALL_COUNT, 100'000u}) check_copy_nodes(MemoryKind::pageable, count);
}

// The host function sees the first kernel's write, and the second kernel sees the host function's.
CASE(graph_host_node) {
    Buffer<> state(MemoryKind::pinned, 1);
    uint32_t other_word = 1;
    Graph graph;
    cudaGraphNode_t first = add_advance_node(graph, {}, state, 5), node;
    cudaHostNodeParams parameters = {triple_word, &other_word}, stored;
    OK(cudaGraphAddHostNode(&node, graph, &first, 1, &parameters));
    add_advance_node(graph, {node}, state, 6);
    parameters.userData = state;
    OK(cudaGraphHostNodeSetParams(node, &parameters));
    OK(cudaGraphHostNodeGetParams(node, &stored));
    EXPECT(stored.fn == triple_word && stored.userData == state);
    graph.launch_and_synchronize();
    EXPECT_EQ(state[0], apply_salts({15, 6}));

    parameters.userData = &other_word;
    OK(cudaGraphExecHostNodeSetParams(graph.executable, node, &parameters));
    graph.launch_and_synchronize();
    EXPECT_EQ(state[0], apply_salts({15, 6, 5, 6}));
    EXPECT_EQ(other_word, 3);
}

CASE(graph_child_node) {
    Buffer<> state(MemoryKind::device, 1);
    Graph parent, child;
    cudaGraphNode_t inner = add_advance_node(child, {}, state, 1), node;
    OK(cudaGraphAddChildGraphNode(&node, parent, nullptr, 0, child));
    add_advance_node(parent, {node}, state, 9);
    cudaGraph_t embedded;
    OK(cudaGraphChildGraphNodeGetGraph(node, &embedded));
    EXPECT(embedded != child);
    parent.launch();
    for (uint32_t salt : {2, 3}) {
        AdvanceParameters parameters(state, salt);
        OK(cudaGraphKernelNodeSetParams(inner, &parameters.node));
        OK(cudaGraphExecChildGraphNodeSetParams(parent.executable, node, child));
        parent.launch();
    }
    add_advance_node(child, {inner}, state, 4);
    EXPECT(cudaGraphExecChildGraphNodeSetParams(parent.executable, node, child) != cudaSuccess);
    EXPECT_EQ(read_word(state), apply_salts({1, 9, 2, 9, 3, 9}));
}

CASE(graph_event_nodes_order_streams) {
    Buffer<> state(MemoryKind::device, 1);
    Stream producer_stream, consumer_stream;
    Event event(cudaEventDisableTiming), unused_event(cudaEventDisableTiming);
    Graph producer, consumer;
    cudaGraphNode_t produce = add_advance_node(producer, {}, state, 0), record, wait;
    OK(cudaGraphAddEventRecordNode(&record, producer, &produce, 1, unused_event));
    OK(cudaGraphEventRecordNodeSetEvent(record, event));
    OK(cudaGraphAddEventWaitNode(&wait, consumer, nullptr, 0, unused_event));
    add_advance_node(consumer, {wait}, state, 1);
    cudaEvent_t stored;
    OK(cudaGraphEventRecordNodeGetEvent(record, &stored));
    EXPECT(stored == event);
    OK(cudaGraphEventWaitNodeGetEvent(wait, &stored));
    EXPECT(stored == unused_event);
    OK(cudaGraphInstantiate(&consumer.executable, consumer, 0));
    OK(cudaGraphExecEventWaitNodeSetEvent(consumer.executable, wait, event));

    // Without the event, the consumer would run while the producer's stream sleeps.
    load_kernels();
    LAUNCH(delay_stream, SINGLE_THREAD, producer_stream, 50);
    producer.launch(producer_stream);
    consumer.launch(consumer_stream);
    EXPECT_EQ(read_word(state, consumer_stream), compute_state(2));
}

CASE(graph_generic_node_parameters) {
    Buffer<> words(MemoryKind::device, SMALL_COUNT);
    Graph graph;
    cudaGraphNode_t node;
    cudaGraphNodeParams parameters = {};
    parameters.type = cudaGraphNodeTypeMemset;
    parameters.memset = {words, 0, 1, sizeof(uint32_t), SMALL_COUNT, 1};
    OK(cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &parameters));
    parameters.memset.value = 2;
    OK(cudaGraphNodeSetParams(node, &parameters));
    graph.launch();
    EXPECT_ON_DEVICE(words, SMALL_COUNT, 2);
    parameters.memset.value = 3;
    OK(cudaGraphExecNodeSetParams(graph.executable, node, &parameters));
    graph.launch();
    EXPECT_ON_DEVICE(words, SMALL_COUNT, 3);
}

CASE(graph_owns_user_object) {
    static std::atomic<uint32_t> destroyed_count;
    {
        Graph graph;
        cudaUserObject_t object;
        auto destroy = [](void *) { destroyed_count++; };
        OK(cudaUserObjectCreate(&object, &destroyed_count, destroy, 1, cudaUserObjectNoDestructorSync));
        OK(cudaGraphRetainUserObject(graph, object, 1, 0));
        OK(cudaUserObjectRelease(object, 1));
        OK(cudaDeviceSynchronize());
        EXPECT_EQ(destroyed_count, 0);
    }
    wait_until(destroyed_count, 1);
}
