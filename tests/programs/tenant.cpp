// Executes one request per input line, for the tests of memory limits, weights, swap and isolation. Each response
// starts with "ok ". The simulated GPU is only tested with the allocation methods that precede "pool".
#include "cases/virtual_memory.h"

#include <dlfcn.h>
#include <functional>
#include <iostream>
#include <map>
#include <nvml.h>
#include <sstream>
#include <vector>

using std::string, std::to_string;
using Arguments = std::istringstream;

#define RETURN_IF_FAILED(...)                                                                                          \
    if (int status = (__VA_ARGS__)) return status
#define CALL_NVML(name, ...) EXPECT_EQ(((decltype(&name))dlsym(nvml, #name))(__VA_ARGS__), NVML_SUCCESS)

template <typename T> static T parse_next(Arguments &arguments) {
    T word{};
    arguments >> word;
    return word;
}

// A function that frees each live allocation.
static std::vector<std::function<int()>> release_functions;

static int defer_release(std::function<int()> release) { return release_functions.push_back(release), 0; }

static size_t get_max_resident_threads() {
    int processor_count, threads;
    OK(cudaDeviceGetAttribute(&processor_count, cudaDevAttrMultiProcessorCount, 0));
    OK(cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, 0));
    return size_t(processor_count) * threads;
}

static int raise_limit(cudaLimit limit, size_t increment) {
    size_t before;
    OK(cudaDeviceGetLimit(&before, limit));
    RETURN_IF_FAILED(cudaDeviceSetLimit(limit, before + increment));
    return defer_release([=] { return cudaDeviceSetLimit(limit, before); });
}

// Returns PTX for a kernel `k` that has a global array and a local one of these sizes.
static string generate_ptx(size_t global, size_t local) {
    return ".version 7.0\n.target sm_70\n.address_size 64\n.visible .global .align 8 .b8 g[" + to_string(global) +
           "];\n.visible .entry k() { .local .align 8 .b8 l[" + to_string(local) +
           "]; .reg .u64 a, b, c; ld.global.u64 b, [g]; and.b64 b, b, 8; mov.u64 a, l; add.u64 c, a, b;"
           "st.local.u64 [c], b; ld.local.u64 b, [a]; st.global.u64 [g], b; ret; }";
}

static int run_library(const string &text) {
    CUlibrary library;
    CUkernel kernel;
    RETURN_IF_FAILED(DRIVER(cuLibraryLoadData)(&library, text.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
    defer_release([=] { return DRIVER(cuLibraryUnload)(library); });
    RETURN_IF_FAILED(DRIVER(cuLibraryGetKernel)(&kernel, library, "k"));
    return DRIVER(cuLaunchKernel)((CUfunction)kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr);
}

static int run_graph(size_t bytes) {
    Stream stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (int round = 0; round < 3; round++) {
        void *memory;
        OK(cudaMallocAsync(&memory, bytes, stream));
        OK(cudaMemsetAsync(memory, 1, bytes, stream));
        OK(cudaFreeAsync(memory, stream));
    }
    OK(cudaStreamEndCapture(stream, &graph));
    RETURN_IF_FAILED(cudaGraphInstantiate(&executable, graph, 0));
    defer_release([=] { return cudaGraphExecDestroy(executable) | cudaGraphDestroy(graph); });
    RETURN_IF_FAILED(cudaGraphLaunch(executable, stream));
    return cudaStreamSynchronize(stream);
}

static int reimport_and_release(CUmemGenericAllocationHandle original, size_t bytes) {
    int descriptor;
    CUmemGenericAllocationHandle imported;
    CUdeviceptr address;
    OK(DRIVER(cuMemExportToShareableHandle)(&descriptor, original, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    OK(DRIVER(cuMemImportFromShareableHandle)(&imported, (void *)(size_t)descriptor,
                                              CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    close(descriptor);
    OK(DRIVER(cuMemAddressReserve)(&address, bytes, 0, 0, 0));
    OK(DRIVER(cuMemMap)(address, bytes, 0, imported, 0));
    for (auto handle : {original, imported}) OK(DRIVER(cuMemRelease)(handle));
    return defer_release([=] { return DRIVER(cuMemUnmap)(address, bytes); });
}

static int allocate(const string &method, size_t bytes) {
    void *memory;
    size_t pitch;
    RETURN_IF_FAILED(cudaFree(nullptr));
    auto defer_free = [&] { return defer_release([=] { return cudaFree(memory); }); };
    auto defer_free_async = [&] { return defer_release([=] { return cudaFreeAsync(memory, 0); }); };
    if (method == "plain") return cudaMalloc(&memory, bytes) ?: defer_free();
    if (method == "pitched") return cudaMallocPitch(&memory, &pitch, 1000, bytes / 1024) ?: defer_free();
    if (method == "async") return cudaMallocAsync(&memory, bytes, 0) ?: defer_free_async();
    if (method == "managed") return cudaMallocManaged(&memory, bytes, cudaMemAttachGlobal) ?: defer_free();
    if (method == "pinned")
        return cudaMallocHost(&memory, bytes) ?: defer_release([=] { return cudaFreeHost(memory); });
    if (method == "registered") {
        memory = calloc(1, bytes);
        return cudaHostRegister(memory, bytes, 0) ?: defer_release([=] { return cudaHostUnregister(memory); });
    }
    if (method == "stack") return raise_limit(cudaLimitStackSize, bytes / get_max_resident_threads());
    if (method == "heap") return raise_limit(cudaLimitMallocHeapSize, bytes);
    if (method == "context") {
        CUcontext context;
        RETURN_IF_FAILED(DRIVER(cuCtxCreate)(&context, nullptr, 0, 0));
        OK(DRIVER(cuCtxPopCurrent)(&context));
        return defer_release([=] { return DRIVER(cuCtxDestroy)(context); });
    }
    if (method == "pool") {
        cudaMemPoolProps properties = {};
        properties.allocType = cudaMemAllocationTypePinned, properties.location.type = cudaMemLocationTypeDevice;
        cudaMemPool_t pool;
        OK(cudaMemPoolCreate(&pool, &properties));
        return cudaMallocFromPoolAsync(&memory, bytes, pool, 0) ?: defer_free_async();
    }
    if (method == "physical" || method == "imported") {
        CUmemAllocationProp properties = {};
        properties.type = CU_MEM_ALLOCATION_TYPE_PINNED, properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
        properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        CUmemGenericAllocationHandle handle;
        RETURN_IF_FAILED(DRIVER(cuMemCreate)(&handle, bytes, &properties, 0));
        return method == "imported" ? reimport_and_release(handle, bytes)
                                    : defer_release([=] { return DRIVER(cuMemRelease)(handle); });
    }
    if (method == "array") {
        cudaChannelFormatDesc format = {32, 0, 0, 0, cudaChannelFormatKindFloat};
        cudaArray_t array;
        RETURN_IF_FAILED(cudaMallocArray(&array, &format, 32768, bytes / 4 / 32768, 0));
        return defer_release([=] { return cudaFreeArray(array); });
    }
    if (method == "module") {
        CUmodule module;
        RETURN_IF_FAILED(DRIVER(cuModuleLoadData)(&module, generate_ptx(bytes, 16).c_str()));
        return defer_release([=] { return DRIVER(cuModuleUnload)(module); });
    }
    if (method == "library") return run_library(generate_ptx(bytes, 16));
    if (method == "local")
        return raise_limit(cudaLimitStackSize, 0) ?: run_library(generate_ptx(8, bytes / get_max_resident_threads()));
    if (method == "graph") return run_graph(bytes);
    DIE("unknown allocation method %s", method.c_str());
}

static string release_all(Arguments &) {
    for (; !release_functions.empty(); release_functions.pop_back()) EXPECT_EQ(release_functions.back()(), 0);
    return get_status_name(cudaDeviceSynchronize());
}

// Copies the given number of MiB of pageable memory to the GPU and back.
static string copy_round_trip(Arguments &arguments) {
    std::vector<char> sent(parse_next<size_t>(arguments) * MIB, 7), received(sent.size());
    void *memory;
    OK(cudaMalloc(&memory, sent.size()));
    cudaError_t status = cudaMemcpy(memory, sent.data(), sent.size(), cudaMemcpyHostToDevice)
                             ?: cudaMemcpy(received.data(), memory, sent.size(), cudaMemcpyDeviceToHost);
    EXPECT(status || sent == received);
    OK(cudaFree(memory));
    return get_status_name(status);
}

// Returns the total and free memory, in MiB.
static string query_memory(Arguments &) {
    size_t free, total;
    cudaDeviceProp properties;
    OK(cudaMemGetInfo(&free, &total));
    OK(cudaGetDeviceProperties(&properties, 0));
    EXPECT_EQ(properties.totalGlobalMem, total);
    return to_string(total / MIB) + " " + to_string(free / MIB);
}

// Returns the total and free MiB and the process count of each device that NVML lists.
static string query_nvml(Arguments &) {
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    unsigned count;
    CALL_NVML(nvmlInit_v2);
    CALL_NVML(nvmlDeviceGetCount_v2, &count);
    string response;
    for (unsigned index = 0; index < count; index++) {
        nvmlDevice_t device;
        nvmlMemory_t memory;
        nvmlProcessInfo_t processes[64];
        unsigned process_count = 64;
        CALL_NVML(nvmlDeviceGetHandleByIndex_v2, index, &device);
        CALL_NVML(nvmlDeviceGetMemoryInfo, device, &memory);
        CALL_NVML(nvmlDeviceGetComputeRunningProcesses_v3, device, &process_count, processes);
        response += (index ? " " : "") + to_string(memory.total / MIB) + " " + to_string(memory.free / MIB) + " " +
                    to_string(process_count);
    }
    return response;
}

// Enqueues the given number of kernels, each of which takes about a millisecond.
static string enqueue_kernels(Arguments &arguments) {
    for (auto count = parse_next<unsigned>(arguments); count > 0; count--) LAUNCH(delay_stream, SINGLE_THREAD, 0, 1);
    return "queued";
}

// Launches a kernel that spins until the next such request.
static string toggle_spinning_kernel(Arguments &) {
    static Buffer<> flags(MemoryKind::pinned, 2);
    static bool is_spinning = false;
    flags[0] = is_spinning;
    if ((is_spinning = !is_spinning))
        return get_status_name(try_launch(echo_pings, SINGLE_THREAD, 0, flags, flags + 1, 1));
    return get_status_name(cudaDeviceSynchronize());
}

// Memory of every movable kind, and a graph that uses it.
class MovableState {
  public:
    MovableState() {
        OK(cudaMallocAsync((void **)&pooled, BYTES, stream));
        CUmemGenericAllocationHandle aliased = create_physical_memory(BYTES);
        for (auto &alias : aliases) alias = map_read_write(reserve_addresses(BYTES), BYTES, aliased);
        OK(DRIVER(cuMemRelease)(aliased));
        with_unmapped([&](uint32_t *words) { LAUNCH(fill_sequence, MULTI_BLOCK, stream, words, COUNT, 0); });
        cudaGraph_t graph;
        for (uint32_t *words : list_mapped()) LAUNCH(fill_sequence, MULTI_BLOCK, stream, words, COUNT, 0);
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        for (uint32_t *words : list_mapped()) LAUNCH(add_words, MULTI_BLOCK, stream, words, words, COUNT, 1);
        OK(cudaMemcpyAsync(copy, linear, BYTES, cudaMemcpyDeviceToDevice, stream));
        OK(cudaStreamEndCapture(stream, &graph));
        OK(cudaGraphInstantiate(&executable, graph, 0));
    }

    // Adds 1 to every word, checks them all, and returns the number of calls so far.
    uint32_t advance() {
        round++;
        OK(cudaGraphLaunch(executable, stream));
        uint32_t *moved;
        OK(cudaMallocAsync((void **)&moved, BYTES, stream));
        OK(cudaMemcpyAsync(moved, copy, BYTES, cudaMemcpyDeviceToDevice, stream));
        stream.sync();
        for (uint32_t *words : {moved, pooled, aliases[1]}) EXPECT_ON_DEVICE(words, COUNT, i + round);
        OK(cudaFreeAsync(moved, stream));
        EXPECT_EACH(managed, COUNT, i + round);
        with_unmapped([&](uint32_t *words) { EXPECT_ON_DEVICE(words, COUNT, i); });
        return round;
    }

  private:
    static constexpr uint32_t BYTES = 2 * MIB, COUNT = BYTES / 4;

    std::vector<uint32_t *> list_mapped() { return {linear, managed, pooled, aliases[0]}; }

    // Maps the memory that otherwise has only a handle.
    void with_unmapped(std::function<void(uint32_t *)> use) {
        use(map_read_write(spare_addresses, BYTES, unmapped));
        stream.sync();
        OK(DRIVER(cuMemUnmap)(spare_addresses, BYTES));
    }

    Stream stream;
    Buffer<> linear{MemoryKind::device, COUNT}, copy{MemoryKind::device, COUNT + 3};
    Buffer<> managed{MemoryKind::managed, COUNT};
    uint32_t *pooled, *aliases[2], round = 0;
    CUmemGenericAllocationHandle unmapped = create_physical_memory(BYTES);
    CUdeviceptr spare_addresses = reserve_addresses(BYTES);
    cudaGraphExec_t executable;
};

static string advance_movable_state(Arguments &) {
    static auto state = new MovableState;
    return to_string(state->advance());
}

// Returns what pointer queries report for a large linear allocation, for one from a pool, and for freed memory.
static string describe_allocations(Arguments &) {
    char *linear, *pooled;
    OK(cudaMalloc((void **)&linear, 3 * MIB + 12));
    OK(cudaMallocAsync((void **)&pooled, 3 * MIB + 12, 0));
    string text;
    auto describe = [&](char *start) {
        CUdeviceptr base = 0;
        size_t size = 0;
        text += to_string(DRIVER(cuMemGetAddressRange)(&base, &size, (CUdeviceptr)start + 8));
        text += ":" + to_string(base == (CUdeviceptr)start) + ":" + to_string(size);
        for (auto attribute : {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                               CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                               CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES}) {
            uint64_t value = 0;
            text += " " + to_string(DRIVER(cuPointerGetAttribute)(&value, attribute, (CUdeviceptr)start + 8));
            text += ":" + to_string(value);
        }
        text += "; ";
    };
    describe(linear), describe(pooled);
    OK(cudaFree(linear));
    describe(linear);
    OK(cudaFreeAsync(pooled, 0));
    return text;
}

// Begins a capture, or ends the one that the previous such request began.
static string toggle_capture(Arguments &) {
    static auto &stream = *new Stream;
    static bool is_capturing = false;
    cudaGraph_t graph;
    return get_status_name((is_capturing = !is_capturing) ? cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)
                                                          : cudaStreamEndCapture(stream, &graph));
}

// The allocation that was last exported or opened.
static uint32_t *shared_words;

static string increment_shared_word(Arguments &) {
    LAUNCH(add_words, SINGLE_THREAD, 0, shared_words, shared_words, 1, 1);
    return to_string(read_word(shared_words));
}

static string export_ipc_handle(Arguments &) {
    cudaIpcMemHandle_t handle;
    OK(cudaMalloc((void **)&shared_words, 2 * MIB));
    OK(cudaMemset(shared_words, 0, 2 * MIB));
    OK(cudaDeviceSynchronize());
    OK(cudaIpcGetMemHandle(&handle, shared_words));
    string text;
    for (char byte : handle.reserved) text += to_string(byte) + " ";
    return text;
}

static string open_ipc_handle(Arguments &arguments) {
    cudaIpcMemHandle_t handle;
    for (char &byte : handle.reserved) byte = parse_next<int>(arguments);
    return get_status_name(cudaIpcOpenMemHandle((void **)&shared_words, handle, cudaIpcMemLazyEnablePeerAccess));
}

// Makes a system call inside the worker. A non-numeric argument is passed as the address of that string.
static string invoke_syscall_in_worker(Arguments &arguments) {
    Buffer<int64_t> numbers(MemoryKind::pinned, 7);
    Buffer<char> texts(MemoryKind::pinned, 7 * 512);
    string word;
    for (int index = 0; index < 7 && arguments >> word; index++) {
        bool is_number = isdigit(word[0]) || word[0] == '-';
        numbers[index] = is_number ? stoll(word) : (int64_t)strncpy(texts + 512 * index, word.c_str(), 511);
    }
    LAUNCH(invoke_syscall, SINGLE_THREAD, 0, numbers);
    OK(cudaDeviceSynchronize());
    return to_string(numbers[0]);
}

int main() {
    const std::map<string, string (*)(Arguments &)> handlers = {
        {"take",
         [](Arguments &arguments) -> string {
             string method = parse_next<string>(arguments);
             return get_status_name((cudaError_t)allocate(method, parse_next<size_t>(arguments) * MIB));
         }},
        {"wait", [](Arguments &) -> string { return get_status_name(cudaDeviceSynchronize()); }},
        {"give-back", release_all},
        {"memory", query_memory},
        {"view", query_nvml},
        {"queue", enqueue_kernels},
        {"spin", toggle_spinning_kernel},
        {"share", export_ipc_handle},
        {"open", open_ipc_handle},
        {"increment", increment_shared_word},
        {"advance", advance_movable_state},
        {"describe", describe_allocations},
        {"capture", toggle_capture},
        {"call", invoke_syscall_in_worker},
        {"round-trip", copy_round_trip},
    };
    for (string line; getline(std::cin, line);) {
        Arguments arguments(line);
        string response = handlers.at(parse_next<string>(arguments))(arguments);
        std::cout << "ok " << response << std::endl;
    }
}
