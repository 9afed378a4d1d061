#include "support.h"

#include <dlfcn.h>
#include <filesystem>
#include <fstream>
#include <signal.h>
#include <sstream>
#include <unistd.h>

static bool uses_per_thread_stream;
static thread_local std::string last_call;

void *find_driver_entry(const char *name) {
    static void *driver = [] {
        setvbuf(stdout, nullptr, _IOLBF, 0);
        signal(SIGSEGV, [](int) { fprintf(stderr, "crashed in or after %s\n", last_call.c_str()), _exit(1); });
        return dlopen("libcuda.so.1", RTLD_NOW);
    }();
    for (const char *suffix : {"_ptsz", "_ptds", ""}) {
        last_call = std::string(name) + suffix;
        if (void *entry = dlsym(driver, last_call.c_str()); entry && (uses_per_thread_stream || !*suffix)) return entry;
    }
    fprintf(stderr, "the driver does not export %s\n", name);
    _exit(1);
}

CUresult record_status(CUresult status, bool must_succeed) {
    printf("%s: %d%s\n", last_call.c_str(), status, status && must_succeed ? " UNEXPECTED" : "");
    return status;
}

void print_hash(const void *bytes, size_t count) {
    printf("  %zu bytes, hash %zx\n", count, std::hash<std::string_view>()({(const char *)bytes, count}));
}

void print_device_hash(CUdeviceptr address, size_t count) {
    std::vector<char> copy(count);
    REQUIRE(cuCtxSynchronize);
    REQUIRE(cuMemcpyDtoH_v2, copy.data(), address, count);
    print_hash(copy.data(), count);
}

std::string get_artifact_path(const char *name) {
    return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

std::string read_file(const std::string &path) { return (std::stringstream() << std::ifstream(path).rdbuf()).str(); }

Fixture::Fixture() : pageable(WORD_COUNT) {
    if (REQUIRE(cuInit, 0) || REQUIRE(cuDevicePrimaryCtxRetain, &context, 0)) _exit(1);
    REQUIRE(cuCtxSetCurrent, context);
    REQUIRE(cuStreamCreate, &stream, 0);
    REQUIRE(cuModuleLoad, &module, get_artifact_path("device_code.cubin").c_str());
    fill = get_function("fill");
    for (CUdeviceptr *address : {&device, &other}) {
        REQUIRE(cuMemAlloc_v2, address, BYTES);
        REQUIRE(cuMemsetD8_v2, *address, 0, BYTES);
    }
    REQUIRE(cuMemHostAlloc, (void **)&pinned, BYTES, 0);
    std::iota(pinned, pinned + WORD_COUNT, 1 << 20);
    std::iota(pageable.begin(), pageable.end(), 2 << 20);
    REQUIRE(cuCtxSynchronize);
}

Fixture::~Fixture() {
    REQUIRE(cuCtxSetCurrent, context);
    REQUIRE(cuMemFreeHost, pinned);
    for (CUdeviceptr address : {device, other}) REQUIRE(cuMemFree_v2, address);
    REQUIRE(cuStreamDestroy_v2, stream);
    REQUIRE(cuModuleUnload, module);
}

CUfunction Fixture::get_function(const char *name) {
    CUfunction function = nullptr;
    REQUIRE(cuModuleGetFunction, &function, module, name);
    return function;
}

void Fixture::print_buffers() {
    print_device_hash(device, BYTES);
    print_device_hash(other, BYTES);
    print_hash(pinned, BYTES);
    print_hash(pageable.data(), BYTES);
}

void run_with_both_default_streams(void (*run)(Fixture &)) {
    for (bool is_per_thread : {false, true}) {
        uses_per_thread_stream = is_per_thread;
        Fixture fixture;
        run(fixture);
        fixture.print_buffers();
    }
}
