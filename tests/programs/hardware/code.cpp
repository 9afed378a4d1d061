// Loading, linking and launching code.
#include "support.h"

#include <algorithm>

// Two halves of a separately compiled program.
static const char CALLER[] = R"(.version 8.0
.target sm_90
.address_size 64
.extern .func (.param .b32 result) get_constant();
.visible .entry store_constant(.param .u64 to) {
    .reg .b64 address;
    .reg .b32 value;
    { .param .b32 result; call.uni (result), get_constant, (); ld.param.b32 value, [result]; }
    ld.param.u64 address, [to];
    st.u32 [address], value;
    ret;
})";
static const char CALLEE[] = R"(.version 8.0
.target sm_90
.address_size 64
.visible .func (.param .b32 result) get_constant() { st.param.b32 [result], 42; ret; })";

static void launch(Fixture &fixture, CUfunction function) {
    fixture.first++;
    REQUIRE(cuLaunchKernel, function, 4, 1, 1, 32, 1, 1, 0, nullptr, fixture.arguments, nullptr);
    print_device_hash(fixture.device, 512);
}

static void launch_and_unload(Fixture &fixture, CUmodule module, const char *name) {
    CUfunction function;
    if (!REQUIRE(cuModuleGetFunction, &function, module, name)) launch(fixture, function);
    REQUIRE(cuModuleUnload, module);
}

FIXTURE_CASE(code_modules) {
    CUmodule module;
    for (const char *file : {"device_code.cubin", "device_code.ptx", "device_code.fatbin"}) {
        REQUIRE(cuModuleLoadData, &module, read_file(get_artifact_path(file)).c_str());
        launch_and_unload(fixture, module, "fill");
    }
    REQUIRE(cuModuleLoadFatBinary, &module, read_file(get_artifact_path("device_code.fatbin")).c_str());
    launch_and_unload(fixture, module, "fill");
    RECORD(cuModuleLoad, &module, "/nonexistent");
    RECORD(cuModuleLoadData, &module, "not code");
    char log[1000] = {};
    CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {log, (void *)sizeof log};
    RECORD(cuModuleLoadDataEx, &module, CALLER, 2, options, values);
    puts(log);
    PRINT((size_t)values[1]);
    CUmoduleLoadingMode mode;
    REQUIRE(cuModuleGetLoadingMode, &mode);
    PRINT(mode);
    unsigned count;
    CUfunction functions[16], missing;
    RECORD(cuModuleGetFunction, &missing, fixture.module, "missing");
    REQUIRE(cuModuleGetFunctionCount, &count, fixture.module);
    REQUIRE(cuModuleEnumerateFunctions, functions, count, fixture.module);
    PRINT(count, std::count(functions, functions + count, fixture.fill));
    CUdeviceptr table, counter;
    size_t size;
    REQUIRE(cuModuleGetGlobal_v2, &table, &size, fixture.module, "table");
    print_device_hash(table, size);
    REQUIRE(cuModuleGetGlobal_v2, &counter, nullptr, fixture.module, "counter");
    *(uint32_t *)counter += 10;
    REQUIRE(cuLaunchKernel, fixture.get_function("increment_counter"), 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr);
    REQUIRE(cuCtxSynchronize);
    PRINT(*(uint32_t *)counter);
}

FIXTURE_CASE(code_libraries) {
    CUlibrary library, actual;
    CUkernel kernel, kernels[16];
    CUfunction function;
    CUmodule module;
    REQUIRE(cuLibraryLoadFromFile, &library, get_artifact_path("device_code.fatbin").c_str(), nullptr, nullptr, 0,
            nullptr, nullptr, 0);
    REQUIRE(cuLibraryUnload, library);
    REQUIRE(cuLibraryLoadData, &library, read_file(get_artifact_path("device_code.ptx")).c_str(), nullptr, nullptr, 0,
            nullptr, nullptr, 0);
    REQUIRE(cuLibraryGetKernel, &kernel, library, "fill");
    launch(fixture, (CUfunction)kernel);
    REQUIRE(cuKernelGetFunction, &function, kernel);
    launch(fixture, function);
    REQUIRE(cuKernelGetLibrary, &actual, kernel);
    PRINT(actual == library);
    REQUIRE(cuLibraryGetModule, &module, library);
    unsigned count;
    REQUIRE(cuLibraryGetKernelCount, &count, library);
    REQUIRE(cuLibraryEnumerateKernels, kernels, count, library);
    PRINT(count, std::count(kernels, kernels + count, kernel));
    CUdeviceptr address;
    size_t size, offset;
    void *unified;
    REQUIRE(cuLibraryGetGlobal, &address, &size, library, "table");
    print_device_hash(address, size);
    if (!REQUIRE(cuLibraryGetManaged, &address, &size, library, "counter")) PRINT(*(uint32_t *)address, size);
    RECORD(cuLibraryGetUnifiedFunction, &unified, library, "fill");
    const char *name;
    int value;
    REQUIRE(cuKernelGetName, &name, kernel);
    puts(name);
    for (size_t index = 0; !RECORD(cuKernelGetParamInfo, kernel, index, &offset, &size); index++) PRINT(offset, size);
    REQUIRE(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 60000, kernel, 0);
    REQUIRE(cuKernelSetCacheConfig, kernel, CU_FUNC_CACHE_PREFER_SHARED, 0);
    for (int attribute = 0; attribute <= CU_FUNC_ATTRIBUTE_MAX; attribute++)
        if (!RECORD(cuKernelGetAttribute, &value, (CUfunction_attribute)attribute, kernel, 0)) PRINT(value);
    REQUIRE(cuFuncGetAttribute, &value, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, function);
    PRINT(value);
    REQUIRE(cuLibraryUnload, library);
}

FIXTURE_CASE(code_linking) {
    CUlinkState state;
    CUmodule module;
    void *image;
    size_t size;
    char log[1000] = {};
    CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {log, (void *)sizeof log};
    REQUIRE(cuLinkCreate_v2, 0, nullptr, nullptr, &state);
    REQUIRE(cuLinkAddData_v2, state, CU_JIT_INPUT_PTX, (void *)CALLER, sizeof CALLER, "caller", 0, nullptr, nullptr);
    REQUIRE(cuLinkAddData, state, CU_JIT_INPUT_PTX, (void *)CALLEE, sizeof CALLEE, nullptr, 0, nullptr, nullptr);
    REQUIRE(cuLinkAddFile_v2, state, CU_JIT_INPUT_PTX, get_artifact_path("device_code.ptx").c_str(), 0, nullptr,
            nullptr);
    if (!REQUIRE(cuLinkComplete, state, &image, &size)) {
        REQUIRE(cuModuleLoadData, &module, image);
        launch_and_unload(fixture, module, "store_constant");
    }
    REQUIRE(cuLinkDestroy, state);
    REQUIRE(cuLinkCreate, 2, options, values, &state);
    RECORD(cuLinkAddFile, state, CU_JIT_INPUT_PTX, "/nonexistent", 0, nullptr, nullptr);
    REQUIRE(cuLinkAddData_v2, state, CU_JIT_INPUT_PTX, (void *)CALLER, sizeof CALLER, "caller", 0, nullptr, nullptr);
    RECORD(cuLinkComplete, state, &image, &size);
    PRINT(strstr(log, "get_constant") != nullptr);
    REQUIRE(cuLinkDestroy, state);
}

FIXTURE_CASE(code_functions) {
    CUfunction fill = fixture.fill;
    CUmodule module;
    CUfunctionLoadingState state;
    const char *name;
    size_t offset, size;
    int value, grid;
    REQUIRE(cuFuncLoad, fill);
    REQUIRE(cuFuncIsLoaded, &state, fill);
    PRINT(state);
    REQUIRE(cuFuncGetName, &name, fill);
    puts(name);
    REQUIRE(cuFuncGetModule, &module, fill);
    PRINT(module == fixture.module);
    REQUIRE(cuFuncGetParamInfo, fill, 1, &offset, &size);
    PRINT(offset, size);
    REQUIRE(cuFuncSetAttribute, fill, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 90000);
    RECORD(cuFuncSetAttribute, fill, CU_FUNC_ATTRIBUTE_NUM_REGS, 3);
    REQUIRE(cuFuncSetCacheConfig, fill, CU_FUNC_CACHE_PREFER_SHARED);
    REQUIRE(cuFuncSetSharedMemConfig, fill, CU_SHARED_MEM_CONFIG_DEFAULT_BANK_SIZE);
    for (int attribute = 0; attribute <= CU_FUNC_ATTRIBUTE_MAX; attribute++)
        if (!RECORD(cuFuncGetAttribute, &value, (CUfunction_attribute)attribute, fill)) PRINT(value);
    REQUIRE(cuOccupancyMaxActiveBlocksPerMultiprocessor, &value, fill, 128, 20000);
    PRINT(value);
    REQUIRE(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, &value, fill, 96, 0, 1);
    PRINT(value);
    REQUIRE(cuOccupancyMaxPotentialBlockSize, &grid, &value, fill, nullptr, 1000, 0);
    PRINT(grid, value);
    auto get_shared_bytes = [](int block) { return size_t(block) * 200; };
    REQUIRE(cuOccupancyMaxPotentialBlockSizeWithFlags, &grid, &value, fill, get_shared_bytes, 0, 700, 0);
    PRINT(grid, value);
    REQUIRE(cuOccupancyAvailableDynamicSMemPerBlock, &size, fill, 4, 128);
    PRINT(size);
    CUlaunchAttribute cluster = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {2, 1, 1}}};
    CUlaunchConfig config = {8, 1, 1, 32, 1, 1, 0, nullptr, &cluster, 1};
    REQUIRE(cuOccupancyMaxPotentialClusterSize, &value, fill, &config);
    PRINT(value);
    REQUIRE(cuOccupancyMaxActiveClusters, &value, fill, &config);
    PRINT(value);
}

FIXTURE_CASE(code_launches) {
    CUlaunchAttribute cluster = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {2, 1, 1}}};
    for (unsigned grid : {8, 6, 7}) {
        CUlaunchConfig config = {grid, 1, 1, 32, 1, 1, 0, nullptr, &cluster, 1};
        fixture.first++;
        RECORD(cuLaunchKernelEx, &config, fixture.fill, fixture.arguments, nullptr);
        print_device_hash(fixture.device, 1024);
    }
    REQUIRE(cuLaunchCooperativeKernel, fixture.fill, 9, 1, 1, 32, 1, 1, 0, nullptr, fixture.arguments);
    print_device_hash(fixture.device, 2048);
    CUDA_LAUNCH_PARAMS launch_parameters = {fixture.fill, 10, 1, 1, 32, 1, 1, 0, fixture.stream, fixture.arguments};
    RECORD(cuLaunchCooperativeKernelMultiDevice, &launch_parameters, 1, 0);
    print_device_hash(fixture.device, 2048);
    struct {
        CUdeviceptr words;
        uint32_t first;
    } packed = {fixture.other, 7};
    size_t size = 12;
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &packed, CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
    REQUIRE(cuLaunchKernel, fixture.fill, 1, 1, 1, 32, 1, 1, 0, nullptr, nullptr, extra);
    RECORD(cuLaunchKernel, fixture.fill, 1, 1, 1, 32, 1, 1, 0, nullptr, fixture.arguments, extra);
    RECORD(cuLaunchKernel, fixture.fill, 1, 1, 1, 32, 1, 1, 0, nullptr, nullptr, nullptr);

    REQUIRE(cuFuncSetBlockShape, fixture.fill, 64, 1, 1);
    REQUIRE(cuFuncSetSharedSize, fixture.fill, 0);
    REQUIRE(cuParamSetv, fixture.fill, 0, &fixture.other, 8);
    REQUIRE(cuParamSetf, fixture.fill, 8, 1.5f);
    REQUIRE(cuParamSetSize, fixture.fill, 12);
    REQUIRE(cuLaunch, fixture.fill);
    print_device_hash(fixture.other, 2048);
    REQUIRE(cuParamSeti, fixture.fill, 8, 9);
    REQUIRE(cuLaunchGrid, fixture.fill, 2, 1);
    print_device_hash(fixture.other, 2048);
    REQUIRE(cuLaunchGridAsync, fixture.fill, 3, 1, fixture.stream);
}

FIXTURE_CASE(code_tensor_maps) {
    CUtensorMap map;
    void *base = (void *)fixture.other, *arguments[] = {&map};
    const cuuint64_t sizes[] = {64, 16, 16}, strides[] = {256, 4096};
    const cuuint32_t box[] = {16, 16}, element_strides[] = {1, 1, 1};
    const int lower[] = {0}, upper[] = {0};
    constexpr auto type = CU_TENSOR_MAP_DATA_TYPE_UINT32;
    RECORD(cuTensorMapEncodeIm2col, &map, type, 3, base, sizes, strides, lower, upper, 16, 8, element_strides, {}, {},
           {}, {});
    RECORD(cuTensorMapEncodeIm2colWide, &map, type, 3, base, sizes, strides, 0, 0, 16, 8, element_strides, {}, {},
           CU_TENSOR_MAP_SWIZZLE_64B, {}, {});
    RECORD(cuTensorMapEncodeTiled, &map, type, 2, (char *)base + 4, sizes, strides, box, element_strides, {}, {}, {},
           {});
    REQUIRE(cuTensorMapEncodeTiled, &map, type, 2, base, sizes, strides, box, element_strides, {}, {}, {}, {});
    REQUIRE(cuLaunchKernel, fixture.get_function("store_tile"), 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr);
    REQUIRE(cuTensorMapReplaceAddress, &map, (void *)fixture.device);
    REQUIRE(cuLaunchKernel, fixture.get_function("store_tile"), 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr);
}
