// The calls of CUDA 3.1 and earlier, whose addresses and sizes have 32 bits. Current contexts reject most of them.
#include "support.h"

CASE(legacy_32_bit_calls) {
    Fixture fixture;
    CUdeviceptr_v1 address = 0, base = 0, pitched = 0;
    unsigned size = 0, pitch = 512, free = 0;
    void *host = nullptr;
    uint32_t *words = fixture.pageable.data();
    RECORD(cuDeviceTotalMem, &size, 0);
    PRINT(size);
    RECORD(cuMemGetInfo, &free, &size);
    RECORD(cuMemAlloc, &address, 8192);
    RECORD(cuMemAllocPitch, &pitched, &pitch, 100, 10, 4);
    RECORD(cuMemGetAddressRange, &base, &size, address);
    RECORD(cuMemAllocHost, &host, 100);
    RECORD(cuMemHostGetDevicePointer, &base, fixture.pinned, 0);
    RECORD(cuModuleGetGlobal, &base, &size, fixture.module, "table");
    RECORD(cuMemsetD8, address, 1, 8192);
    RECORD(cuMemsetD16, address, 2, 100);
    RECORD(cuMemsetD32, address, 3, 20);
    RECORD(cuMemsetD2D8, pitched, pitch, 4, 100, 10);
    RECORD(cuMemsetD2D16, pitched, pitch, 5, 20, 9);
    RECORD(cuMemsetD2D32, pitched, pitch, 6, 4, 8);
    RECORD(cuMemcpyHtoD, address, words, 8);
    RECORD(cuMemcpyHtoDAsync, address + 8, fixture.pinned, 8, nullptr);
    RECORD(cuMemcpyDtoD, address + 1000, address, 100);
    RECORD(cuMemcpyDtoDAsync, address + 2000, address, 100, nullptr);
    RECORD(cuMemcpyDtoHAsync, fixture.pinned, address, 4000, nullptr);
    RECORD(cuMemcpyDtoH, words, address, 4000);
    CUDA_MEMCPY2D_v1 copy_2d = {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                .srcDevice = pitched,
                                .srcPitch = pitch,
                                .dstMemoryType = CU_MEMORYTYPE_HOST,
                                .dstHost = words + 2000,
                                .dstPitch = 100,
                                .WidthInBytes = 100,
                                .Height = 10};
    CUDA_MEMCPY3D_v1 copy_3d = {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                .srcDevice = pitched,
                                .srcPitch = pitch,
                                .dstMemoryType = CU_MEMORYTYPE_HOST,
                                .dstHost = words + 3000,
                                .dstPitch = 100,
                                .WidthInBytes = 100,
                                .Height = 10,
                                .Depth = 1};
    RECORD(cuMemcpy2D, &copy_2d);
    RECORD(cuMemcpy2DUnaligned, &copy_2d);
    RECORD(cuMemcpy2DAsync, &copy_2d, nullptr);
    RECORD(cuMemcpy3D, &copy_3d);
    RECORD(cuMemcpy3DAsync, &copy_3d, nullptr);

    CUarray array = nullptr, box = nullptr;
    CUDA_ARRAY_DESCRIPTOR_v1 row = {64, 0, CU_AD_FORMAT_FLOAT, 1};
    CUDA_ARRAY3D_DESCRIPTOR_v1 shape = {4, 4, 4, CU_AD_FORMAT_FLOAT, 1, 0};
    RECORD(cuArrayCreate, &array, &row);
    RECORD(cuArrayGetDescriptor, &row, array);
    RECORD(cuArray3DCreate, &box, &shape);
    RECORD(cuArray3DGetDescriptor, &shape, box);
    RECORD(cuMemcpyDtoA, array, 0, address, 256);
    RECORD(cuMemcpyHtoA, array, 0, words, 16);
    RECORD(cuMemcpyHtoAAsync, array, 16, fixture.pinned, 16, nullptr);
    RECORD(cuMemcpyAtoA, array, 128, array, 0, 64);
    RECORD(cuMemcpyAtoD, address, array, 0, 256);
    RECORD(cuMemcpyAtoHAsync, fixture.pinned + 5000, array, 0, 256, nullptr);
    RECORD(cuMemcpyAtoH, words + 5000, array, 0, 256);
    CUtexref texture;
    REQUIRE(cuTexRefCreate, &texture);
    RECORD(cuTexRefSetAddress, &size, texture, address, 256);
    RECORD(cuTexRefGetAddress, &base, texture);
    RECORD(cuTexRefSetAddress2D, texture, &row, pitched, pitch);
    RECORD(cuMemFree, address);
    fixture.print_buffers();
}
