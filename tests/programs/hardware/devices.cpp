// The driver, its devices and its contexts.
#include "support.h"

#include <algorithm>
#include <thread>
#include <unistd.h>

CASE(device_queries) {
    int value = 0, minor = 0;
    CUdevice device;
    RECORD(cuDeviceGetCount, &value);
    RECORD(cuInit, 1);
    REQUIRE(cuInit, 0);
    REQUIRE(cuDriverGetVersion, &value);
    PRINT(value);
    REQUIRE(cuDeviceGetCount, &value);
    PRINT(value);
    RECORD(cuDeviceGet, &device, value);
    REQUIRE(cuDeviceGet, &device, 0);
    char text[256] = {};
    REQUIRE(cuDeviceGetName, text, sizeof text, device);
    puts(text);
    REQUIRE(cuDeviceGetPCIBusId, text, sizeof text, device);
    puts(text);
    REQUIRE(cuDeviceGetByPCIBusId, &device, text);
    PRINT(device);
    CUuuid uuid;
    REQUIRE(cuDeviceGetUuid, &uuid, device);
    print_hash(&uuid, sizeof uuid);
    REQUIRE(cuDeviceGetUuid_v2, &uuid, device);
    print_hash(&uuid, sizeof uuid);
    unsigned mask = 0;
    RECORD(cuDeviceGetLuid, text, &mask, device);
    size_t size = 0;
    REQUIRE(cuDeviceTotalMem_v2, &size, device);
    PRINT(size);
    CUdevprop properties = {};
    REQUIRE(cuDeviceGetProperties, &properties, device);
    print_hash(&properties, sizeof properties);
    REQUIRE(cuDeviceComputeCapability, &value, &minor, device);
    PRINT(value, minor);
    REQUIRE(cuDeviceGetTexture1DLinearMaxWidth, &size, CU_AD_FORMAT_FLOAT, 4, device);
    PRINT(size);
    REQUIRE(cuDeviceGetExecAffinitySupport, &value, CU_EXEC_AFFINITY_TYPE_SM_COUNT, device);
    PRINT(value);
    REQUIRE(cuDeviceCanAccessPeer, &value, device, device);
    PRINT(value);
    RECORD(cuDeviceGetP2PAttribute, &value, CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED, device, device);
    CUatomicOperation operation = CU_ATOMIC_OPERATION_INTEGER_ADD;
    REQUIRE(cuDeviceGetHostAtomicCapabilities, &mask, &operation, 1, device);
    PRINT(mask);
    RECORD(cuDeviceGetP2PAtomicCapabilities, &mask, &operation, 1, device, device);
    // Features that a remote program cannot use read as 0, so only the statuses of the later attributes have to match.
    for (int attribute = 0; attribute <= CU_DEVICE_ATTRIBUTE_MAX; attribute++)
        if (!RECORD(cuDeviceGetAttribute, &value, (CUdevice_attribute)attribute, device) && attribute < 86)
            PRINT(value);
    for (int error : {0, 1, 700, 12345}) {
        const char *name = "", *description = "";
        RECORD(cuGetErrorName, (CUresult)error, &name);
        RECORD(cuGetErrorString, (CUresult)error, &description);
        printf("  %s: %s\n", name ? name : "null", description ? description : "null");
    }
    void *entry;
    REQUIRE(cuGetProcAddress, "cuInit", &entry, 11030, 0);
    RECORD(cuGetProcAddress, "cuNothing", &entry, 11030, 0);
    REQUIRE(cuGetProcAddress_v2, "cuInit", &entry, 13000, 0, nullptr);
    const CUuuid runtime = {{'\x6b', '\xd5', '\xfb', '\x6c', '\x5b', '\xf4', '\xe7', '\x4a', '\x89', '\x87', '\xd9',
                             '\x39', '\x12', '\xfd', '\x9d', '\xf9'}};
    REQUIRE(cuGetExportTable, (const void **)&entry, &runtime);
    PRINT(*(size_t *)entry);
    CUasyncCallbackHandle notification;
    if (!RECORD(cuDeviceRegisterAsyncNotification, device, [](auto, auto, auto) {}, nullptr, &notification))
        REQUIRE(cuDeviceUnregisterAsyncNotification, device, notification);
}

extern "C" CUresult cuProfilerStart(), cuProfilerStop();

CASE(device_logs) {
    Fixture fixture;
    CUlogIterator start;
    CUlogsCallbackHandle callback;
    std::string messages;
    auto append_message = [](void *messages, CUlogLevel level, char *message, size_t length) {
        *(std::string *)messages += std::to_string(level) + " " + std::string(message, length) + "\n";
    };
    // Outboard queries a kernel's parameters until the query fails, and the driver logs that failure.
    REQUIRE(cuLaunchKernel, fixture.fill, 1, 1, 1, 1, 1, 1, 0, nullptr, fixture.arguments, nullptr);
    REQUIRE(cuLogsCurrent, &start, 0);
    REQUIRE(cuLogsRegisterCallback, append_message, &messages, &callback);
    RECORD(cuLaunchKernel, fixture.fill, 1, 1, 1, 2000, 1, 1, 0, nullptr, fixture.arguments, nullptr);
    REQUIRE(cuLogsUnregisterCallback, callback);
    RECORD(cuLaunchKernel, fixture.fill, 1, 1, 1, 3000, 1, 1, 0, nullptr, fixture.arguments, nullptr);
    printf("%s", messages.c_str());
    // The lines start with a timestamp and a thread ID.
    std::string text(4096, 0), path = "/tmp/outboard-log-" + std::to_string(getpid());
    size_t size = text.size();
    CUlogIterator start_copy = start;
    REQUIRE(cuLogsDumpToMemory, &start, text.data(), &size, 0);
    PRINT(std::ranges::count(text, '\n'));
    REQUIRE(cuLogsDumpToFile, &start_copy, path.c_str(), 0);
    PRINT(std::ranges::count(read_file(path), '\n'), start_copy == start);
    unlink(path.c_str());
    REQUIRE(cuProfilerStart);
    REQUIRE(cuProfilerStop);
    RECORD(cuFlushGPUDirectRDMAWrites, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
           CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
}

static void print_primary_state() {
    unsigned flags = 0;
    int active = 0;
    REQUIRE(cuDevicePrimaryCtxGetState, 0, &flags, &active);
    PRINT(flags, active);
}

CASE(context_primary) {
    CUcontext context, actual;
    CUdeviceptr address;
    REQUIRE(cuInit, 0);
    print_primary_state();
    RECORD(cuMemAlloc_v2, &address, 4);
    RECORD(cuDevicePrimaryCtxRelease_v2, 0);
    REQUIRE(cuDevicePrimaryCtxSetFlags_v2, 0, CU_CTX_SCHED_YIELD);
    print_primary_state();
    REQUIRE(cuDevicePrimaryCtxRetain, &context, 0);
    print_primary_state();
    RECORD(cuDevicePrimaryCtxSetFlags, 0, CU_CTX_SCHED_SPIN);
    print_primary_state();
    REQUIRE(cuCtxSetCurrent, context);
    REQUIRE(cuMemAlloc_v2, &address, 4);
    REQUIRE(cuDevicePrimaryCtxReset_v2, 0);
    print_primary_state();
    RECORD(cuMemFree_v2, address);
    REQUIRE(cuDevicePrimaryCtxRetain, &actual, 0);
    PRINT(actual == context);
    print_primary_state();
    REQUIRE(cuDevicePrimaryCtxRelease, 0);
    print_primary_state();
    REQUIRE(cuDevicePrimaryCtxRelease_v2, 0);
    print_primary_state();
    RECORD(cuCtxSynchronize);
    REQUIRE(cuDevicePrimaryCtxRetain, &actual, 0);
    REQUIRE(cuDevicePrimaryCtxReset, 0);
    print_primary_state();
}

CASE(context_created) {
    CUcontext first, second, third, actual;
    CUctxCreateParams parameters = {};
    REQUIRE(cuInit, 0);
    REQUIRE(cuCtxCreate_v2, &first, 0, 0);
    REQUIRE(cuCtxCreate_v3, &second, nullptr, 0, CU_CTX_SCHED_BLOCKING_SYNC, 0);
    REQUIRE(cuCtxCreate_v4, &third, &parameters, 0, 0);
    RECORD(cuCtxEnablePeerAccess, first, 0);
    RECORD(cuCtxDisablePeerAccess, first);
    REQUIRE(cuCtxPopCurrent_v2, &actual);
    PRINT(actual == third);
    REQUIRE(cuCtxPopCurrent, &actual);
    PRINT(actual == second);
    REQUIRE(cuCtxPushCurrent, third);
    REQUIRE(cuCtxPushCurrent_v2, second);
    std::thread([&] { REQUIRE(cuCtxGetCurrent, &actual), PRINT(actual == nullptr), RECORD(cuCtxSynchronize); }).join();
    unsigned value;
    unsigned long long ids[2];
    int least, greatest;
    size_t limit;
    CUdevice device;
    REQUIRE(cuCtxGetDevice, &device);
    REQUIRE(cuCtxGetDevice_v2, &device, first);
    PRINT(device);
    REQUIRE(cuCtxGetId, first, &ids[0]);
    REQUIRE(cuCtxGetId, nullptr, &ids[1]);
    PRINT(ids[0] != ids[1]);
    REQUIRE(cuCtxGetFlags, &value);
    PRINT(value);
    REQUIRE(cuCtxSetFlags, CU_CTX_SCHED_SPIN);
    REQUIRE(cuCtxGetFlags, &value);
    PRINT(value);
    REQUIRE(cuCtxGetApiVersion, first, &value);
    PRINT(value);
    REQUIRE(cuCtxGetStreamPriorityRange, &least, &greatest);
    PRINT(least, greatest);
    for (CUlimit limit_kind : {CU_LIMIT_STACK_SIZE, CU_LIMIT_PRINTF_FIFO_SIZE, CU_LIMIT_MALLOC_HEAP_SIZE}) {
        REQUIRE(cuCtxGetLimit, &limit, limit_kind);
        REQUIRE(cuCtxSetLimit, limit_kind, 2 * limit);
        REQUIRE(cuCtxGetLimit, &limit, limit_kind);
        PRINT(limit);
    }
    CUfunc_cache cache;
    CUsharedconfig bank_config;
    REQUIRE(cuCtxSetCacheConfig, CU_FUNC_CACHE_PREFER_L1);
    REQUIRE(cuCtxGetCacheConfig, &cache);
    PRINT(cache);
    REQUIRE(cuCtxSetSharedMemConfig, CU_SHARED_MEM_CONFIG_EIGHT_BYTE_BANK_SIZE);
    REQUIRE(cuCtxGetSharedMemConfig, &bank_config);
    PRINT(bank_config);
    REQUIRE(cuCtxResetPersistingL2Cache);
    CUexecAffinityParam affinity = {};
    RECORD(cuCtxGetExecAffinity, &affinity, CU_EXEC_AFFINITY_TYPE_SM_COUNT);
    PRINT(affinity.param.smCount.val);
    CUevent event;
    REQUIRE(cuEventCreate, &event, 0);
    REQUIRE(cuCtxRecordEvent, second, event);
    REQUIRE(cuCtxWaitEvent, first, event);
    REQUIRE(cuCtxSynchronize_v2, first);
    REQUIRE(cuCtxAttach, &actual, 0);
    PRINT(actual == second);
    REQUIRE(cuCtxDetach, actual);
    REQUIRE(cuCtxDestroy_v2, second);
    REQUIRE(cuCtxGetCurrent, &actual);
    PRINT(actual == third);
    std::thread([&] { REQUIRE(cuCtxDestroy_v2, third); }).join();
    RECORD(cuCtxSynchronize);
    REQUIRE(cuCtxSetCurrent, first);
    REQUIRE(cuCtxDestroy, first);
}

FIXTURE_CASE(context_green) {
    CUdevResource all = {}, part = {}, remainder = {};
    CUdevResourceDesc description;
    CUgreenCtx green, actual;
    CUcontext context, owner;
    CUstream stream;
    CUevent event;
    unsigned groups = 1;
    unsigned long long id;
    REQUIRE(cuCtxGetDevResource, fixture.context, &all, CU_DEV_RESOURCE_TYPE_SM);
    PRINT(all.sm.smCount);
    REQUIRE(cuDeviceGetDevResource, 0, &all, CU_DEV_RESOURCE_TYPE_SM);
    REQUIRE(cuDevSmResourceSplitByCount, &part, &groups, &all, &remainder, 0, 16);
    PRINT(groups, part.sm.smCount, remainder.sm.smCount);
    REQUIRE(cuDevResourceGenerateDesc, &description, &part, 1);
    if (REQUIRE(cuGreenCtxCreate, &green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM)) return;
    REQUIRE(cuGreenCtxGetDevResource, green, &part, CU_DEV_RESOURCE_TYPE_SM);
    PRINT(part.sm.smCount);
    REQUIRE(cuGreenCtxGetId, green, &id);
    REQUIRE(cuGreenCtxStreamCreate, &stream, green, CU_STREAM_NON_BLOCKING, 0);
    REQUIRE(cuStreamGetGreenCtx, stream, &actual);
    PRINT(actual == green);
    REQUIRE(cuStreamGetCtx_v2, stream, &owner, &actual);
    PRINT(owner == fixture.context, actual == green);
    REQUIRE(cuCtxFromGreenCtx, &context, green);
    REQUIRE(cuCtxSetCurrent, context);
    for (int round = 0; round < 2; round++)
        REQUIRE(cuLaunchKernel, fixture.fill, 8, 1, 1, 32, 1, 1, 0, stream, fixture.arguments, nullptr);
    REQUIRE(cuEventCreate, &event, 0);
    REQUIRE(cuGreenCtxRecordEvent, green, event);
    REQUIRE(cuGreenCtxWaitEvent, green, event);
    REQUIRE(cuEventSynchronize, event);
    REQUIRE(cuEventDestroy_v2, event);
    REQUIRE(cuStreamDestroy_v2, stream);
    REQUIRE(cuCtxSetCurrent, fixture.context);
    REQUIRE(cuGreenCtxDestroy, green);
}
