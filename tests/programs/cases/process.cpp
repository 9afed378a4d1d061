// The driver as part of a process: function lookup, contexts, fork, exit and NVML.
#include "support.h"

#include <dlfcn.h>
#include <sys/wait.h>

static void *find_symbol(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_NOW);
    void *result = handle ? dlsym(handle, name) : nullptr;
    if (!result) DIE("%s", dlerror());
    return result;
}

CASE(get_proc_address) {
    OK(cudaFree(nullptr));
    auto get_proc_address_v2 = (decltype(&cuGetProcAddress))find_symbol("libcuda.so.1", "cuGetProcAddress_v2");
    auto find_entry = [&](const char *name, int version, cuuint64_t flag = CU_GET_PROC_ADDRESS_LEGACY_STREAM) {
        void *entry = nullptr;
        CUdriverProcAddressQueryResult result;
        OK(get_proc_address_v2(name, &entry, version, flag, &result));
        EXPECT(entry && result == CU_GET_PROC_ADDRESS_SUCCESS);
        return entry;
    };

    // From version 13.0, this name resolves to the variant that takes a context.
    CUdevice device = -1;
    CUcontext context;
    EXPECT(find_entry("cuCtxGetDevice", 12000) != find_entry("cuCtxGetDevice", 13000));
    OK(((decltype(&cuCtxGetDevice))find_entry("cuCtxGetDevice", 12000))(&device));
    EXPECT_EQ(device, 0);
    OK(((decltype(&cuCtxPopCurrent))find_entry("cuCtxPopCurrent", 13000))(&context));
    device = -1;
    OK(((decltype(&cuCtxGetDevice_v2))find_entry("cuCtxGetDevice", 13000))(&device, context));
    EXPECT_EQ(device, 0);
    OK(((decltype(&cuCtxPushCurrent))find_symbol("libcuda.so.1", "cuCtxPushCurrent_v2"))(context));

    // The flag decides what stream 0 means.
    auto get_stream_id = [&](cuuint64_t flag, CUstream stream) {
        unsigned long long result;
        OK(((decltype(&cuStreamGetId))find_entry("cuStreamGetId", 13000, flag))(stream, &result));
        return result;
    };
    const cuuint64_t legacy = CU_GET_PROC_ADDRESS_LEGACY_STREAM,
                     per_thread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    EXPECT_EQ(get_stream_id(legacy, nullptr), get_stream_id(legacy, CU_STREAM_LEGACY));
    EXPECT_EQ(get_stream_id(per_thread, nullptr), get_stream_id(legacy, CU_STREAM_PER_THREAD));
    EXPECT(get_stream_id(per_thread, nullptr) != get_stream_id(legacy, nullptr));

    auto get_lookup_error = [&](const char *name, int version) {
        void *entry = nullptr;
        CUdriverProcAddressQueryResult result = CU_GET_PROC_ADDRESS_SUCCESS;
        printf("%s at %d: status %d\n", name, version, get_proc_address_v2(name, &entry, version, legacy, &result));
        EXPECT(!entry);
        return result;
    };
    EXPECT_EQ(get_lookup_error("cuNoSuchFunction", 13000), CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    EXPECT_EQ(get_lookup_error("cuStreamGetId", 11030), CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
}

CASE(created_context) {
    Buffer<> outer(MemoryKind::device, 1);
    CUcontext primary, created, current;
    auto get_current = DRIVER(cuCtxGetCurrent);
    OK(get_current(&primary));
    OK(DRIVER(cuCtxCreate)(&created, nullptr, 0, 0));
    OK(get_current(&current));
    EXPECT(current == created && created != primary);
    {
        Buffer<> inner(MemoryKind::device, 1);
        LAUNCH(update_state, SINGLE_THREAD, 0, inner, 5);
        EXPECT_EQ(read_word(inner), 5);
    }
    OK(DRIVER(cuCtxDestroy)(created));
    OK(get_current(&current));
    EXPECT(current == primary);
    LAUNCH(update_state, SINGLE_THREAD, 0, outer, 6);
    EXPECT_EQ(read_word(outer), 6);
}

CASE(fork_after_init) {
    Buffer<> state(MemoryKind::device, 1), result(MemoryKind::pinned, 1);
    LAUNCH(update_state, SINGLE_THREAD, 0, state, 0);
    LAUNCH(update_state, SINGLE_THREAD, 0, state, 1);
    pid_t child = fork();
    EXPECT(child >= 0);
    if (child == 0) {
        void *memory;
        EXPECT(cudaMalloc(&memory, 4) != cudaSuccess);
        _exit(0);
    }
    int status;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
    LAUNCH(update_state, SINGLE_THREAD, 0, state, 2);
    OK(cudaMemcpy(result, state, result.bytes, DEVICE_TO_HOST));
    EXPECT_EQ(result[0], compute_state(3));
}

// The check is that the process exits, and with status 0.
CASE(exit_with_work_in_flight) {
    auto &device = *new Buffer<>(MemoryKind::device, LARGE_COUNT),
         &host = *new Buffer<>(MemoryKind::pinned, LARGE_COUNT);
    auto &stream = *new Stream;
    load_kernels();
    LAUNCH(delay_stream, SINGLE_THREAD, stream, 300);
    for (uint32_t salt = 0; salt < 200; salt++) LAUNCH(update_state, SINGLE_THREAD, stream, device, salt);
    OK(cudaMemcpyAsync(host, device, host.bytes, DEVICE_TO_HOST, stream));
}

// NVML's arguments are all integers and pointers, and its header is not part of every toolkit.
template <typename... Arguments> static void call_nvml(const char *name, Arguments... arguments) {
    int status = ((int (*)(Arguments...))find_symbol("libnvidia-ml.so.1", name))(arguments...);
    if (status)
        DIE("%s: %s", name, ((const char *(*)(int))find_symbol("libnvidia-ml.so.1", "nvmlErrorString"))(status));
}

CASE(nvml_agrees_with_cuda) {
    call_nvml("nvmlInit_v2");
    cudaDeviceProp properties;
    int device_count, version;
    char bus_id[32], uuid[96] = "GPU-", text[96];
    OK(cudaGetDeviceCount(&device_count));
    OK(cudaDriverGetVersion(&version));
    OK(cudaGetDeviceProperties(&properties, 0));
    OK(cudaDeviceGetPCIBusId(bus_id, sizeof bus_id, 0));
    for (int i = 0; i < 16; i++) {
        const char *dash = i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "";
        sprintf(uuid + strlen(uuid), "%s%02x", dash, (uint8_t)properties.uuid.bytes[i]);
    }

    int count, major, minor, nvml_version;
    void *device, *other_handle;
    call_nvml("nvmlDeviceGetCount_v2", &count);
    EXPECT(count >= device_count);
    call_nvml("nvmlDeviceGetHandleByUUID", uuid, &device);
    call_nvml("nvmlDeviceGetHandleByPciBusId_v2", bus_id, &other_handle);
    EXPECT(other_handle == device);
    bool is_listed = false;
    for (int index = 0; index < count; index++) {
        call_nvml("nvmlDeviceGetHandleByIndex_v2", index, &other_handle);
        is_listed |= other_handle == device;
    }
    EXPECT(is_listed);
    call_nvml("nvmlDeviceGetUUID", device, text, (unsigned)sizeof text);
    EXPECT(!strcmp(text, uuid));
    call_nvml("nvmlDeviceGetName", device, text, (unsigned)sizeof text);
    EXPECT(!strcmp(text, properties.name));
    call_nvml("nvmlDeviceGetCudaComputeCapability", device, &major, &minor);
    EXPECT(major == properties.major && minor == properties.minor);
    call_nvml("nvmlSystemGetCudaDriverVersion", &nvml_version);
    EXPECT_EQ(nvml_version, version);

    // CUDA's total excludes the memory that the driver reserves.
    struct {
        size_t total, free, used;
    } memory;
    call_nvml("nvmlDeviceGetMemoryInfo", device, &memory);
    EXPECT(memory.total >= properties.totalGlobalMem && memory.total / 2 < properties.totalGlobalMem);
    EXPECT(memory.free <= memory.total && memory.used <= memory.total);
    call_nvml("nvmlShutdown");
    puts(properties.name);
}
