// Graphs that are built node by node.
#include "support.h"

#include <algorithm>
#include <atomic>
#include <unistd.h>

static CUDA_MEMCPY3D describe_copy(const void *to, const void *from, size_t bytes) {
    return {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
            .srcDevice = (CUdeviceptr)from,
            .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
            .dstDevice = (CUdeviceptr)to,
            .WidthInBytes = bytes,
            .Height = 1,
            .Depth = 1};
}

static void triple_word(void *word) { *(uint32_t *)word *= 3; }

// A chain of nodes.
struct NodeChain {
    Fixture &fixture;
    CUgraph graph;
    CUgraphExec exec = nullptr;
    CUgraphNode last = nullptr;

    explicit NodeChain(Fixture &fixture) : fixture(fixture) {
        REQUIRE(cuGraphCreate, &graph, 0), REQUIRE(cuGraphAddEmptyNode, &last, graph, nullptr, 0);
    }
    ~NodeChain() { REQUIRE(cuGraphExecDestroy, exec), REQUIRE(cuGraphDestroy, graph); }
    void run() {
        if (!exec) REQUIRE(cuGraphInstantiateWithFlags, &exec, graph, 0);
        REQUIRE(cuGraphLaunch, exec, nullptr);
        fixture.print_buffers();
    }
};

#define APPEND(chain, node, call, ...)                                                                                 \
    CUgraphNode node = nullptr;                                                                                        \
    if (REQUIRE(call, &node, chain.graph, &chain.last, 1, __VA_ARGS__)) return;                                        \
    chain.last = node

FIXTURE_CASE(graph_kernel_nodes) {
    NodeChain chain(fixture);
    CUDA_KERNEL_NODE_PARAMS_v1 params_v1 = {fixture.fill, 1, 1, 1, 32, 1, 1, 0, fixture.arguments};
    CUDA_KERNEL_NODE_PARAMS params_v2 = {fixture.fill, 1, 1, 1, 16, 1, 1, 0, fixture.arguments}, actual;
    APPEND(chain, first, cuGraphAddKernelNode, &params_v1);
    APPEND(chain, second, cuGraphAddKernelNode_v2, &params_v2);
    fixture.first++;
    REQUIRE(cuGraphKernelNodeSetParams, first, &params_v1);
    fixture.first++;
    REQUIRE(cuGraphKernelNodeSetParams_v2, second, &params_v2);
    REQUIRE(cuGraphKernelNodeGetParams, first, (CUDA_KERNEL_NODE_PARAMS_v1 *)&actual);
    PRINT(*(uint32_t *)actual.kernelParams[1]);
    REQUIRE(cuGraphKernelNodeGetParams_v2, second, &actual);
    PRINT(*(uint32_t *)actual.kernelParams[1], actual.func == fixture.fill, actual.blockDimX);
    CUkernelNodeAttrValue value = {.priority = -1};
    REQUIRE(cuGraphKernelNodeSetAttribute, first, CU_LAUNCH_ATTRIBUTE_PRIORITY, &value);
    REQUIRE(cuGraphKernelNodeCopyAttributes, second, first);
    REQUIRE(cuGraphKernelNodeGetAttribute, second, CU_LAUNCH_ATTRIBUTE_PRIORITY, &value);
    PRINT(value.priority);
    chain.run();
    for (int round = 0; round < 3; round++) {
        fixture.first++;
        REQUIRE(cuGraphExecKernelNodeSetParams, chain.exec, first, &params_v1);
        fixture.first++;
        REQUIRE(cuGraphExecKernelNodeSetParams_v2, chain.exec, second, &params_v2);
        chain.run();
    }
    params_v2.blockDimX = 2000;
    RECORD(cuGraphExecKernelNodeSetParams_v2, chain.exec, second, &params_v2);
    unsigned enabled;
    REQUIRE(cuGraphNodeSetEnabled, chain.exec, second, 0);
    REQUIRE(cuGraphNodeGetEnabled, chain.exec, second, &enabled);
    PRINT(enabled);
    chain.run();
    CUgraphExecUpdateResultInfo update_result;
    REQUIRE(cuGraphExecUpdate_v2, chain.exec, chain.graph, &update_result);
    chain.run();
    REQUIRE(cuGraphDestroyNode, second);
    RECORD(cuGraphExecUpdate, chain.exec, chain.graph, &update_result.errorNode, &update_result.result);
    PRINT(update_result.result);
}

FIXTURE_CASE(graph_copy_and_host_nodes) {
    for (uint32_t *host : {fixture.pinned, fixture.pageable.data()}) {
        NodeChain chain(fixture);
        void *device = (void *)fixture.device;
        CUDA_MEMSET_NODE_PARAMS memset_params = {fixture.device, 0, 7, 4, 100, 1};
        CUDA_MEMCPY3D download_params = describe_copy(host, device, 800),
                      upload_params = describe_copy((void *)fixture.other, host + 50, 1000), actual;
        CUDA_HOST_NODE_PARAMS call = {triple_word, host + 1};
        CUgraphNodeType type;
        APPEND(chain, memset_node, cuGraphAddMemsetNode, &memset_params, fixture.context);
        APPEND(chain, download_node, cuGraphAddMemcpyNode, &download_params, fixture.context);
        APPEND(chain, host_node, cuGraphAddHostNode, &call);
        APPEND(chain, upload_node, cuGraphAddMemcpyNode, &upload_params, fixture.context);
        memset_params.value++;
        REQUIRE(cuGraphMemsetNodeSetParams, memset_node, &memset_params);
        REQUIRE(cuGraphMemsetNodeGetParams, memset_node, &memset_params);
        PRINT(memset_params.value);
        upload_params.WidthInBytes = 1200;
        REQUIRE(cuGraphMemcpyNodeSetParams, upload_node, &upload_params);
        REQUIRE(cuGraphMemcpyNodeGetParams, upload_node, &actual);
        REQUIRE(cuGraphNodeGetType, upload_node, &type);
        PRINT(type, actual.WidthInBytes, actual.srcDevice == upload_params.srcDevice);
        call.userData = host + 2;
        REQUIRE(cuGraphHostNodeSetParams, host_node, &call);
        REQUIRE(cuGraphHostNodeGetParams, host_node, &call);
        PRINT(call.fn == triple_word, call.userData == host + 2);
        chain.run();
        memset_params.value++;
        REQUIRE(cuGraphExecMemsetNodeSetParams, chain.exec, memset_node, &memset_params, fixture.context);
        download_params.dstDevice += 4;
        REQUIRE(cuGraphExecMemcpyNodeSetParams, chain.exec, download_node, &download_params, fixture.context);
        call.userData = host + 3;
        REQUIRE(cuGraphExecHostNodeSetParams, chain.exec, host_node, &call);
        chain.run();
    }
}

FIXTURE_CASE(graph_other_nodes) {
    NodeChain chain(fixture);
    CUevent event, actual_event;
    CUgraph child, actual_graph;
    CUgraphNode inner;
    CUgraphNodeParams memset_params = {.type = CU_GRAPH_NODE_TYPE_MEMSET,
                                       .memset = {fixture.other, 0, 1, 4, 10, 1, fixture.context}};
    CUstreamBatchMemOpParams write = {.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, fixture.device, {5}}};
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch = {fixture.context, 1, &write, 0}, actual_batch;
    REQUIRE(cuEventCreate, &event, 0);
    REQUIRE(cuGraphCreate, &child, 0);
    REQUIRE(cuGraphAddNode, &inner, child, nullptr, 0, &memset_params);
    APPEND(chain, child_node, cuGraphAddChildGraphNode, child);
    APPEND(chain, record_node, cuGraphAddEventRecordNode, event);
    APPEND(chain, wait_node, cuGraphAddEventWaitNode, event);
    APPEND(chain, write_node, cuGraphAddBatchMemOpNode, &batch);
    memset_params.memset.dst += 100;
    APPEND(chain, generic_node, cuGraphAddNode, &memset_params);
    REQUIRE(cuGraphChildGraphNodeGetGraph, child_node, &actual_graph);
    PRINT(actual_graph != child);
    REQUIRE(cuGraphEventRecordNodeSetEvent, record_node, event);
    REQUIRE(cuGraphEventRecordNodeGetEvent, record_node, &actual_event);
    PRINT(actual_event == event);
    REQUIRE(cuGraphEventWaitNodeSetEvent, wait_node, event);
    REQUIRE(cuGraphEventWaitNodeGetEvent, wait_node, &actual_event);
    PRINT(actual_event == event);
    write.writeValue.value++;
    REQUIRE(cuGraphBatchMemOpNodeSetParams, write_node, &batch);
    REQUIRE(cuGraphBatchMemOpNodeGetParams, write_node, &actual_batch);
    PRINT(actual_batch.paramArray->writeValue.value);
    memset_params.memset.value++;
    REQUIRE(cuGraphNodeSetParams, generic_node, &memset_params);
    chain.run();
    memset_params.memset.value++;
    REQUIRE(cuGraphExecNodeSetParams, chain.exec, generic_node, &memset_params);
    write.writeValue.value++;
    REQUIRE(cuGraphExecBatchMemOpNodeSetParams, chain.exec, write_node, &batch);
    REQUIRE(cuGraphExecEventRecordNodeSetEvent, chain.exec, record_node, event);
    REQUIRE(cuGraphExecEventWaitNodeSetEvent, chain.exec, wait_node, event);
    for (int round = 0; round < 2; round++) {
        REQUIRE(cuGraphExecChildGraphNodeSetParams, chain.exec, child_node, child);
        chain.run();
    }
    REQUIRE(cuGraphAddEmptyNode, &inner, child, nullptr, 0);
    RECORD(cuGraphExecChildGraphNodeSetParams, chain.exec, child_node, child);
    REQUIRE(cuGraphDestroy, child);
}

FIXTURE_CASE(graph_memory_nodes) {
    NodeChain chain(fixture);
    CUDA_MEM_ALLOC_NODE_PARAMS alloc_params = {.poolProps = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                                             .location = GPU},
                                               .bytesize = 4096},
                               actual;
    APPEND(chain, alloc_node, cuGraphAddMemAllocNode, &alloc_params);
    CUDA_MEMCPY3D in = describe_copy((void *)alloc_params.dptr, fixture.pinned, 4096),
                  out = describe_copy((void *)fixture.device, (void *)alloc_params.dptr, 4096);
    APPEND(chain, upload_node, cuGraphAddMemcpyNode, &in, fixture.context);
    APPEND(chain, read_node, cuGraphAddMemcpyNode, &out, fixture.context);
    APPEND(chain, free_node, cuGraphAddMemFreeNode, alloc_params.dptr);
    CUdeviceptr freed;
    uint64_t bytes = 0;
    REQUIRE(cuGraphMemAllocNodeGetParams, alloc_node, &actual);
    REQUIRE(cuGraphMemFreeNodeGetParams, free_node, &freed);
    PRINT(actual.dptr == freed);
    chain.run();
    REQUIRE(cuDeviceGetGraphMemAttribute, 0, CU_GRAPH_MEM_ATTR_USED_MEM_HIGH, &bytes);
    PRINT(bytes);
    bytes = 0;
    REQUIRE(cuDeviceGraphMemTrim, 0);
    REQUIRE(cuDeviceSetGraphMemAttribute, 0, CU_GRAPH_MEM_ATTR_USED_MEM_HIGH, &bytes);
}

FIXTURE_CASE(graph_loop) {
    NodeChain chain(fixture);
    CUgraphConditionalHandle condition;
    CUgraphNode loop, step;
    REQUIRE(cuGraphConditionalHandleCreate, &condition, chain.graph, fixture.context, 1, CU_GRAPH_COND_ASSIGN_DEFAULT);
    CUgraphNodeParams node = {.type = CU_GRAPH_NODE_TYPE_CONDITIONAL,
                              .conditional = {condition, CU_GRAPH_COND_TYPE_WHILE, 1, nullptr, fixture.context}};
    if (REQUIRE(cuGraphAddNode_v2, &loop, chain.graph, nullptr, nullptr, 0, &node)) return;
    void *arguments[] = {&fixture.device, &condition};
    CUDA_KERNEL_NODE_PARAMS body = {fixture.get_function("step_loop"), 1, 1, 1, 1, 1, 1, 0, arguments};
    REQUIRE(cuGraphAddKernelNode_v2, &step, node.conditional.phGraph_out[0], nullptr, 0, &body);
    chain.run();
}

FIXTURE_CASE(graph_structure) {
    NodeChain chain(fixture);
    CUgraph graph = chain.graph, clone;
    CUgraphNode root = chain.last, leaves[2], from[4], to[4];
    CUgraphEdgeData edges[4] = {};
    size_t count = 0;
    for (CUgraphNode &leaf : leaves) REQUIRE(cuGraphAddEmptyNode, &leaf, graph, nullptr, 0);
    REQUIRE(cuGraphAddDependencies, graph, &root, leaves, 1);
    REQUIRE(cuGraphAddDependencies_v2, graph, &root, leaves + 1, edges, 1);
    REQUIRE(cuGraphGetNodes, graph, nullptr, &count);
    PRINT(count);
    count = 4;
    REQUIRE(cuGraphGetRootNodes, graph, from, &count);
    PRINT(count, from[0] == root, from[3] == nullptr);
    count = 4;
    REQUIRE(cuGraphGetEdges, graph, from, to, &count);
    PRINT(count, to[1] == leaves[1]);
    count = 1;
    REQUIRE(cuGraphGetEdges_v2, graph, from, to, edges, &count);
    PRINT(count);
    count = 4;
    REQUIRE(cuGraphNodeGetDependencies, leaves[0], from, &count);
    REQUIRE(cuGraphNodeGetDependencies_v2, leaves[0], from, edges, &count);
    PRINT(count);
    count = 4;
    REQUIRE(cuGraphNodeGetDependentNodes, root, to, &count);
    REQUIRE(cuGraphNodeGetDependentNodes_v2, root, to, edges, &count);
    PRINT(count);
    REQUIRE(cuGraphClone, &clone, graph);
    REQUIRE(cuGraphNodeFindInClone, from, root, clone);
    REQUIRE(cuGraphDestroy, clone);
    std::string path = "/tmp/outboard-graph-" + std::to_string(getpid());
    REQUIRE(cuGraphDebugDotPrint, graph, path.c_str(), 0);
    PRINT(std::ranges::count(read_file(path), '\n'));
    unlink(path.c_str());
    RECORD(cuGraphDebugDotPrint, graph, "/nonexistent/graph", 0);
    REQUIRE(cuGraphRemoveDependencies, graph, &root, leaves, 1);
    REQUIRE(cuGraphRemoveDependencies_v2, graph, &root, leaves + 1, edges, 1);

    CUgraphExec exec;
    CUDA_GRAPH_INSTANTIATE_PARAMS parameters = {.flags = CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD |
                                                         CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH};
    cuuint64_t flags;
    char log[100];
    REQUIRE(cuGraphInstantiate, &exec, graph, nullptr, nullptr, 0);
    REQUIRE(cuGraphExecDestroy, exec);
    REQUIRE(cuGraphInstantiate_v2, &exec, graph, from, log, sizeof log);
    REQUIRE(cuGraphUpload, exec, nullptr);
    REQUIRE(cuGraphExecDestroy, exec);
    REQUIRE(cuGraphInstantiateWithParams, &chain.exec, graph, &parameters);
    REQUIRE(cuGraphExecGetFlags, chain.exec, &flags);
    PRINT(flags, parameters.result_out);

    static std::atomic<int> destroyed;
    int before = destroyed;
    CUuserObject object;
    REQUIRE(cuUserObjectCreate, &object, nullptr, [](void *) { destroyed++; }, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    REQUIRE(cuUserObjectRetain, object, 1);
    REQUIRE(cuGraphRetainUserObject, graph, object, 1, 0);
    REQUIRE(cuUserObjectRelease, object, 2);
    PRINT(destroyed - before);
    REQUIRE(cuGraphReleaseUserObject, graph, object, 1);
    while (destroyed == before) usleep(1000);
}
