// Arrays, textures and surfaces.
#include "support.h"

constexpr CUDA_ARRAY3D_DESCRIPTOR PLANE = {32, 16, 0, CU_AD_FORMAT_FLOAT, 1, CUDA_ARRAY3D_SURFACE_LDST};

static void check_sampling(Fixture &fixture, CUDA_RESOURCE_DESC resource) {
    CUtexObject texture;
    CUDA_TEXTURE_DESC sampling = {.filterMode = CU_TR_FILTER_MODE_LINEAR};
    CUDA_RESOURCE_VIEW_DESC view = {};
    void *arguments[] = {&fixture.other, &texture};
    if (REQUIRE(cuTexObjectCreate, &texture, &resource, &sampling, nullptr)) return;
    REQUIRE(cuLaunchKernel, fixture.get_function("sample_texture"), 16, 1, 1, 32, 1, 1, 0, nullptr, arguments, nullptr);
    print_device_hash(fixture.other, 2048);
    REQUIRE(cuTexObjectGetResourceDesc, &resource, texture);
    REQUIRE(cuTexObjectGetTextureDesc, &sampling, texture);
    RECORD(cuTexObjectGetResourceViewDesc, &view, texture);
    PRINT(resource.resType, sampling.filterMode, view.format);
    REQUIRE(cuTexObjectDestroy, texture);
}

FIXTURE_CASE(texture_objects) {
    CUarray array;
    CUsurfObject surface;
    CUDA_ARRAY_DESCRIPTOR descriptor_2d = {};
    CUDA_ARRAY3D_DESCRIPTOR descriptor_3d = {};
    REQUIRE(cuArray3DCreate_v2, &array, &PLANE);
    REQUIRE(cuArrayGetDescriptor_v2, &descriptor_2d, array);
    REQUIRE(cuArray3DGetDescriptor_v2, &descriptor_3d, array);
    PRINT(descriptor_2d.Width, descriptor_3d.Flags);
    CUDA_RESOURCE_DESC resource = {CU_RESOURCE_TYPE_ARRAY, {.array = {array}}};
    void *arguments[] = {&surface};
    REQUIRE(cuSurfObjectCreate, &surface, &resource);
    REQUIRE(cuSurfObjectGetResourceDesc, &resource, surface);
    REQUIRE(cuLaunchKernel, fixture.get_function("write_surface"), 16, 1, 1, 32, 1, 1, 0, nullptr, arguments, nullptr);
    check_sampling(fixture, resource);
    REQUIRE(cuSurfObjectDestroy, surface);
    REQUIRE(cuArrayDestroy, array);
    // Pinned memory that the kernel accesses only through the texture.
    std::iota((float *)fixture.pinned, (float *)fixture.pinned + 4096, 0.5f);
    check_sampling(fixture, {CU_RESOURCE_TYPE_PITCH2D,
                             {.pitch2D = {(CUdeviceptr)fixture.pinned, CU_AD_FORMAT_FLOAT, 1, 32, 16, 512}}});
}

FIXTURE_CASE(texture_special_arrays) {
    CUarray array, subarray;
    CUmipmappedArray levels;
    CUDA_ARRAY_MEMORY_REQUIREMENTS requirements = {};
    CUDA_ARRAY_SPARSE_PROPERTIES sparse = {};
    CUDA_ARRAY3D_DESCRIPTOR shape = {
        256, 256, 0, CU_AD_FORMAT_NV12, 3, CUDA_ARRAY3D_SURFACE_LDST | CUDA_ARRAY3D_VIDEO_ENCODE_DECODE};
    if (RECORD(cuArray3DCreate_v2, &array, &shape)) REQUIRE(cuArray3DCreate_v2, &array, &PLANE);
    RECORD(cuArrayGetPlane, &subarray, array, 1);
    REQUIRE(cuArrayDestroy, array);
    for (unsigned flags : {CUDA_ARRAY3D_SPARSE, CUDA_ARRAY3D_DEFERRED_MAPPING}) {
        shape = {256, 256, 0, CU_AD_FORMAT_FLOAT, 1, flags};
        REQUIRE(cuArray3DCreate_v2, &array, &shape);
        REQUIRE(cuMipmappedArrayCreate, &levels, &shape, 3);
        REQUIRE(cuMipmappedArrayGetLevel, &subarray, levels, 1);
        REQUIRE(cuArray3DGetDescriptor_v2, &shape, subarray);
        PRINT(shape.Width);
        RECORD(cuMipmappedArrayGetSparseProperties, &sparse, levels);
        RECORD(cuArrayGetSparseProperties, &sparse, array);
        RECORD(cuMipmappedArrayGetMemoryRequirements, &requirements, levels, 0);
        RECORD(cuArrayGetMemoryRequirements, &requirements, array, 0);
        PRINT(sparse.tileExtent.width, requirements.size);
        CUmemAllocationProp tiles = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                     .location = GPU,
                                     .allocFlags = {.usage = CU_MEM_CREATE_USAGE_TILE_POOL}};
        CUarrayMapInfo mapping = {.resourceType = CU_RESOURCE_TYPE_ARRAY,
                                  .resource = {.array = array},
                                  .subresource = {.sparseLevel = {0, 0, 0, 0, 0, 256, 256, 1}},
                                  .memOperationType = CU_MEM_OPERATION_TYPE_MAP,
                                  .deviceBitMask = 1};
        REQUIRE(cuMemCreate, &mapping.memHandle.memHandle, 2 << 20, &tiles, 0);
        REQUIRE(cuMemMapArrayAsync, &mapping, 1, nullptr);
        REQUIRE(cuCtxSynchronize);
        REQUIRE(cuArrayDestroy, array);
        REQUIRE(cuMipmappedArrayDestroy, levels);
        REQUIRE(cuMemRelease, mapping.memHandle.memHandle);
    }
}

// The compiler no longer has texture references, but programs built before CUDA 12 contain them.
static const char REFERENCES[] = R"(.version 8.0
.target sm_90
.address_size 64
.global .texref input_texture;
.global .surfref output_surface;
.visible .entry fetch_texel(.param .u64 to) {
    .reg .b64 address;
    .reg .f32 r, g, b, a;
    tex.1d.v4.f32.s32 {r, g, b, a}, [input_texture, {7}];
    ld.param.u64 address, [to];
    st.f32 [address], r;
    ret;
})";

FIXTURE_CASE(texture_references) {
    CUmodule module;
    CUfunction fetch_texel;
    CUtexref texture;
    CUsurfref surface;
    CUarray array, actual;
    CUmipmappedArray levels, actual_levels;
    CUdeviceptr address;
    size_t offset;
    REQUIRE(cuTexRefCreate, &texture);
    REQUIRE(cuTexRefDestroy, texture);
    if (REQUIRE(cuModuleLoadData, &module, REFERENCES) || REQUIRE(cuModuleGetTexRef, &texture, module, "input_texture"))
        return;
    REQUIRE(cuModuleGetFunction, &fetch_texel, module, "fetch_texel");
    RECORD(cuParamSetTexRef, fetch_texel, CU_PARAM_TR_DEFAULT, texture);
    REQUIRE(cuMemcpyHtoD_v2, fixture.other, fixture.pinned, 8192);
    REQUIRE(cuTexRefSetFormat, texture, CU_AD_FORMAT_FLOAT, 1);
    for (CUdeviceptr start : {fixture.other, fixture.other + 512, fixture.other + 1024}) {
        REQUIRE(cuTexRefSetAddress_v2, &offset, texture, start, 1024);
        REQUIRE(cuTexRefGetAddress_v2, &address, texture);
        PRINT(offset, address == start);
        REQUIRE(cuLaunchKernel, fetch_texel, 1, 1, 1, 1, 1, 1, 0, nullptr, fixture.arguments, nullptr);
        print_device_hash(fixture.device, 4);
    }
    CUDA_ARRAY_DESCRIPTOR descriptor_2d = {32, 16, CU_AD_FORMAT_FLOAT, 1};
    REQUIRE(cuTexRefSetAddress2D_v2, texture, &descriptor_2d, fixture.other, 512);
    REQUIRE(cuTexRefSetAddress2D_v3, texture, &descriptor_2d, fixture.other, 512);
    REQUIRE(cuArray3DCreate_v2, &array, &PLANE);
    REQUIRE(cuMipmappedArrayCreate, &levels, &PLANE, 2);
    REQUIRE(cuTexRefSetArray, texture, array, CU_TRSA_OVERRIDE_FORMAT);
    REQUIRE(cuTexRefGetArray, &actual, texture);
    PRINT(actual == array);
    REQUIRE(cuTexRefSetMipmappedArray, texture, levels, CU_TRSA_OVERRIDE_FORMAT);
    REQUIRE(cuTexRefGetMipmappedArray, &actual_levels, texture);
    PRINT(actual_levels == levels);
    if (!REQUIRE(cuModuleGetSurfRef, &surface, module, "output_surface")) {
        REQUIRE(cuSurfRefSetArray, surface, array, 0);
        REQUIRE(cuSurfRefGetArray, &actual, surface);
        PRINT(actual == array);
    }
    CUaddress_mode mode;
    CUfilter_mode filter;
    CUarray_format format;
    float colour[4] = {1, 2, 3, 4}, low, high;
    int value;
    unsigned flags;
    REQUIRE(cuTexRefSetAddressMode, texture, 1, CU_TR_ADDRESS_MODE_BORDER);
    REQUIRE(cuTexRefGetAddressMode, &mode, texture, 1);
    PRINT(mode);
    REQUIRE(cuTexRefSetFilterMode, texture, CU_TR_FILTER_MODE_LINEAR);
    REQUIRE(cuTexRefGetFilterMode, &filter, texture);
    PRINT(filter);
    REQUIRE(cuTexRefSetMipmapFilterMode, texture, CU_TR_FILTER_MODE_POINT);
    REQUIRE(cuTexRefGetMipmapFilterMode, &filter, texture);
    PRINT(filter);
    REQUIRE(cuTexRefSetMipmapLevelBias, texture, 0.5f);
    REQUIRE(cuTexRefGetMipmapLevelBias, &low, texture);
    PRINT(low);
    REQUIRE(cuTexRefSetMipmapLevelClamp, texture, 0.25f, 1.5f);
    REQUIRE(cuTexRefGetMipmapLevelClamp, &low, &high, texture);
    PRINT(low, high);
    REQUIRE(cuTexRefSetMaxAnisotropy, texture, 4);
    REQUIRE(cuTexRefGetMaxAnisotropy, &value, texture);
    PRINT(value);
    REQUIRE(cuTexRefSetBorderColor, texture, colour);
    colour[2] = 0;
    REQUIRE(cuTexRefGetBorderColor, colour, texture);
    PRINT(colour[2]);
    REQUIRE(cuTexRefSetFlags, texture, CU_TRSF_NORMALIZED_COORDINATES);
    REQUIRE(cuTexRefGetFlags, &flags, texture);
    PRINT(flags);
    REQUIRE(cuTexRefGetFormat, &format, &value, texture);
    PRINT(format, value);
    REQUIRE(cuModuleUnload, module);
    REQUIRE(cuArrayDestroy, array);
    REQUIRE(cuMipmappedArrayDestroy, levels);
}
