// Streams, events and stream capture.
#include "support.h"

FIXTURE_CASE(stream_queries) {
    CUstream high_priority;
    REQUIRE(cuStreamCreateWithPriority, &high_priority, CU_STREAM_NON_BLOCKING, -2);
    CUstreamAttrValue value = {.syncPolicy = CU_SYNC_POLICY_YIELD};
    REQUIRE(cuStreamSetAttribute, high_priority, CU_LAUNCH_ATTRIBUTE_SYNCHRONIZATION_POLICY, &value);
    REQUIRE(cuStreamCopyAttributes, fixture.stream, high_priority);
    for (CUstream stream : {high_priority, fixture.stream, (CUstream) nullptr, CU_STREAM_PER_THREAD}) {
        int priority;
        unsigned flags;
        unsigned long long id;
        CUcontext context;
        CUdevice device;
        REQUIRE(cuStreamGetPriority, stream, &priority);
        REQUIRE(cuStreamGetFlags, stream, &flags);
        REQUIRE(cuStreamGetId, stream, &id);
        REQUIRE(cuStreamGetCtx, stream, &context);
        REQUIRE(cuStreamGetDevice, stream, &device);
        RECORD(cuStreamGetAttribute, stream, CU_LAUNCH_ATTRIBUTE_SYNCHRONIZATION_POLICY, &value);
        PRINT(priority, flags, context == fixture.context, device, value.syncPolicy);
        REQUIRE(cuStreamSynchronize, stream);
        REQUIRE(cuStreamQuery, stream);
    }
    REQUIRE(cuStreamDestroy, high_priority);
    RECORD(cuStreamDestroy_v2, nullptr);
}

FIXTURE_CASE(stream_events_and_callbacks) {
    CUevent start, end, untimed;
    float time;
    REQUIRE(cuEventCreate, &start, 0);
    REQUIRE(cuEventCreate, &end, CU_EVENT_BLOCKING_SYNC);
    REQUIRE(cuEventCreate, &untimed, CU_EVENT_DISABLE_TIMING);
    RECORD(cuEventCreate, &untimed, CU_EVENT_INTERPROCESS);
    REQUIRE(cuEventQuery, start);
    RECORD(cuEventElapsedTime_v2, &time, start, end);
    REQUIRE(cuEventRecord, start, nullptr);
    REQUIRE(cuEventRecord, untimed, nullptr);
    REQUIRE(cuLaunchHostFunc, nullptr, [](void *word) { *(uint32_t *)word *= 3; }, fixture.pinned);
    REQUIRE(
        cuStreamAddCallback, nullptr, [](CUstream, CUresult status, void *word) { *(uint32_t *)word += 1 + status; },
        fixture.pinned, 0);
    REQUIRE(cuEventRecordWithFlags, end, nullptr, 0);
    REQUIRE(cuStreamWaitEvent, fixture.stream, end, 0);
    REQUIRE(cuEventSynchronize, end);
    REQUIRE(cuEventElapsedTime, &time, start, end);
    REQUIRE(cuEventElapsedTime_v2, &time, start, end);
    PRINT(time > 0);
    RECORD(cuEventElapsedTime_v2, &time, start, untimed);
    REQUIRE(cuEventDestroy, start);
    REQUIRE(cuEventDestroy_v2, end);
    REQUIRE(cuEventDestroy_v2, untimed);
}

FIXTURE_CASE(stream_memory_operations) {
    CUdeviceptr address = fixture.device;
    RECORD(cuStreamWriteValue32, nullptr, address, 1, 0);
    RECORD(cuStreamWaitValue32, nullptr, address, 0, 0);
    RECORD(cuStreamWriteValue64, nullptr, address + 8, 2, 0);
    RECORD(cuStreamWaitValue64, nullptr, address + 8, 0, 0);
    REQUIRE(cuStreamWriteValue32_v2, nullptr, address + 16, 3, 0);
    REQUIRE(cuStreamWaitValue32_v2, nullptr, address + 16, 3, 0);
    REQUIRE(cuStreamWriteValue64_v2, nullptr, address + 24, 4, 0);
    REQUIRE(cuStreamWaitValue64_v2, nullptr, address + 24, 4, 0);
    CUstreamBatchMemOpParams write = {.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, address + 32, {5}}};
    RECORD(cuStreamBatchMemOp, nullptr, 1, &write, 0);
    write.writeValue.address = (CUdeviceptr)fixture.pinned;
    REQUIRE(cuStreamBatchMemOp_v2, nullptr, 1, &write, 0);
}

FIXTURE_CASE(stream_capture) {
    CUstream stream = fixture.stream;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    CUstreamCaptureStatus status;
    CUgraph graph, actual;
    CUgraphExec exec;
    cuuint64_t id;
    const CUgraphNode *dependencies;
    const CUgraphEdgeData *edges;
    size_t count;
    for (int round = 0; round < 2; round++) {
        REQUIRE(cuThreadExchangeStreamCaptureMode, &mode);
        PRINT(mode);
    }
    RECORD(cuStreamBeginCapture_v2, CU_STREAM_LEGACY, CU_STREAM_CAPTURE_MODE_GLOBAL);
    REQUIRE(cuStreamBeginCapture, stream);
    REQUIRE(cuStreamIsCapturing, stream, &status);
    PRINT(status);
    REQUIRE(cuLaunchKernel, fixture.fill, 1, 1, 1, 32, 1, 1, 0, stream, fixture.arguments, nullptr);
    REQUIRE(cuStreamGetCaptureInfo, stream, &status, &id);
    REQUIRE(cuStreamGetCaptureInfo_v2, stream, &status, &id, &actual, &dependencies, &count);
    PRINT(count);
    CUgraphNode node = dependencies[0];
    REQUIRE(cuStreamUpdateCaptureDependencies, stream, nullptr, 0, CU_STREAM_SET_CAPTURE_DEPENDENCIES);
    REQUIRE(cuStreamUpdateCaptureDependencies_v2, stream, &node, nullptr, 1, CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
    REQUIRE(cuStreamGetCaptureInfo_v3, stream, &status, &id, &actual, &dependencies, &edges, &count);
    PRINT(count, dependencies[0] == node, edges[0].type);
    REQUIRE(cuStreamEndCapture, stream, &graph);
    PRINT(graph == actual);
    REQUIRE(cuStreamBeginCaptureToGraph, stream, graph, &node, nullptr, 1, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    CUdeviceptr temporary;
    REQUIRE(cuMemAllocAsync, &temporary, 128, stream);
    REQUIRE(cuMemcpyDtoDAsync_v2, temporary, fixture.device, 128, stream);
    REQUIRE(cuMemcpyDtoHAsync_v2, fixture.pageable.data(), temporary, 128, stream);
    REQUIRE(cuMemFreeAsync, temporary, stream);
    REQUIRE(cuMemcpyHtoDAsync_v2, fixture.other, fixture.pageable.data(), 256, stream);
    REQUIRE(cuStreamEndCapture, stream, &actual);
    REQUIRE(cuGraphInstantiateWithFlags, &exec, graph, 0);
    REQUIRE(cuGraphDestroy, graph);
    for (int round = 0; round < 2; round++) {
        fixture.pageable[40]++;
        REQUIRE(cuGraphLaunch, exec, nullptr);
        fixture.print_buffers();
    }
    REQUIRE(cuGraphExecDestroy, exec);
}
