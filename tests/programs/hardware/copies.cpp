// Copies and memsets. Each writes a different range, so that the final buffer hashes cover them all.
#include "support.h"

FIXTURE_CASE(copy_linear) {
    CUdeviceptr device = fixture.device, other = fixture.other;
    size_t offset = 0;
    for (uint32_t *words : {fixture.pinned, fixture.pageable.data()}) {
        CUdeviceptr host = (CUdeviceptr)words;
        REQUIRE(cuMemcpyHtoD_v2, device + offset, words, 1001);
        REQUIRE(cuMemcpyHtoDAsync_v2, device + offset + 2000, words + 1, 1002, nullptr);
        REQUIRE(cuMemcpy, device + offset + 4000, host + 8, 1003);
        REQUIRE(cuMemcpyAsync, host + 20000, device + offset, 5000, nullptr);
        REQUIRE(cuMemcpyDtoHAsync_v2, words + 8000, device + offset + 3, 5000, nullptr);
        REQUIRE(cuMemcpyDtoH_v2, words + 10000, device + offset + 5, 5000);
        offset += 8000;
    }
    REQUIRE(cuMemcpyDtoD_v2, other, device, 3000);
    REQUIRE(cuMemcpyDtoDAsync_v2, other + 3000, device, 3000, nullptr);
    REQUIRE(cuMemcpyPeer, other + 6000, fixture.context, device, fixture.context, 3000);
    REQUIRE(cuMemcpyPeerAsync, other + 9000, fixture.context, device, fixture.context, 3000, nullptr);
    REQUIRE(cuMemcpy, (CUdeviceptr)fixture.pageable.data() + 60000, (CUdeviceptr)fixture.pinned, 100);

    CUdeviceptr to[] = {other + 20000, other + 21000, (CUdeviceptr)fixture.pinned + 70000};
    CUdeviceptr from[] = {(CUdeviceptr)fixture.pinned, (CUdeviceptr)fixture.pageable.data(), device};
    size_t sizes[] = {500, 600, 700}, start = 0, failed_index = 0;
    CUmemcpyAttributes attributes = {CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    REQUIRE(cuMemcpyBatchAsync_v2, to, from, sizes, 3, &attributes, &start, 1, fixture.stream);
    fixture.print_buffers();
    for (CUdeviceptr &address : to) address += 5000;
    REQUIRE(cuMemcpyBatchAsync, to, from, sizes, 3, &attributes, &start, 1, &failed_index, fixture.stream);
    RECORD(cuMemcpyBatchAsync_v2, to, from, sizes, 3, &attributes, &start, 1, CU_STREAM_LEGACY);
}

FIXTURE_CASE(copy_memsets) {
    CUdeviceptr address = fixture.device;
    auto next_address = [&] { return address += 8192; };
    REQUIRE(cuMemsetD8_v2, next_address(), 1, 101);
    REQUIRE(cuMemsetD8Async, next_address(), 2, 102, nullptr);
    REQUIRE(cuMemsetD16_v2, next_address(), 0x304, 103);
    REQUIRE(cuMemsetD16Async, next_address(), 0x405, 104, nullptr);
    REQUIRE(cuMemsetD32_v2, next_address(), 0x50607, 105);
    REQUIRE(cuMemsetD32Async, next_address(), 0x60708, 106, nullptr);
    REQUIRE(cuMemsetD2D8_v2, next_address(), 512, 7, 31, 5);
    REQUIRE(cuMemsetD2D8Async, next_address(), 512, 8, 32, 6, nullptr);
    REQUIRE(cuMemsetD2D16_v2, next_address(), 512, 0x90a, 33, 5);
    REQUIRE(cuMemsetD2D16Async, next_address(), 512, 0xa0b, 34, 6, nullptr);
    REQUIRE(cuMemsetD2D32_v2, next_address(), 512, 0xb0c0d, 35, 5);
    REQUIRE(cuMemsetD2D32Async, next_address(), 512, 0xc0d0e, 36, 6, nullptr);
    RECORD(cuMemsetD32Async, next_address() + 1, 1, 1, nullptr);
    RECORD(cuMemsetD2D8Async, next_address(), 8, 1, 16, 2, nullptr);
    REQUIRE(cuMemsetD8_v2, (CUdeviceptr)fixture.pinned + 3, 9, 1000);
    print_hash(fixture.pinned, 2000);
}

template <typename Copy> static Copy describe_copy(const void *from, const void *to) {
    Copy copy = {};
    copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
    copy.srcDevice = (CUdeviceptr)from, copy.srcPitch = 512, copy.srcXInBytes = 8, copy.srcY = 1;
    copy.dstDevice = (CUdeviceptr)to, copy.dstPitch = 1024, copy.dstXInBytes = 4, copy.dstY = 2;
    copy.WidthInBytes = 100, copy.Height = 3;
    if constexpr (requires { copy.Depth; }) copy.Depth = 2, copy.srcHeight = 5, copy.dstHeight = 6;
    return copy;
}

FIXTURE_CASE(copy_pitched) {
    for (uint32_t *words : {fixture.pinned, fixture.pageable.data()}) {
        char *device = (char *)fixture.device, *host = (char *)words;
        for (auto [from, to] : {std::pair{host, device}, std::pair{device, host + 120000}}) {
            auto describe_2d = [&](int n) { return describe_copy<CUDA_MEMCPY2D>(from, to + 16384 * n); };
            CUDA_MEMCPY2D copies_2d[] = {describe_2d(0), describe_2d(1), describe_2d(2)};
            REQUIRE(cuMemcpy2D_v2, copies_2d);
            REQUIRE(cuMemcpy2DUnaligned_v2, copies_2d + 1);
            REQUIRE(cuMemcpy2DAsync_v2, copies_2d + 2, nullptr);
            CUDA_MEMCPY3D copies_3d[] = {describe_copy<CUDA_MEMCPY3D>(from, to + 16384 * 3),
                                         describe_copy<CUDA_MEMCPY3D>(from, to + 16384 * 4)};
            REQUIRE(cuMemcpy3D_v2, copies_3d);
            REQUIRE(cuMemcpy3DAsync_v2, copies_3d + 1, nullptr);
            for (int n : {5, 6}) {
                auto peer = describe_copy<CUDA_MEMCPY3D_PEER>(from, to + 16384 * n);
                peer.srcContext = peer.dstContext = fixture.context;
                n == 5 ? REQUIRE(cuMemcpy3DPeer, &peer) : REQUIRE(cuMemcpy3DPeerAsync, &peer, nullptr);
            }
            fixture.print_buffers();
        }
    }
}

FIXTURE_CASE(copy_arrays) {
    CUarray rows[2], box;
    CUDA_ARRAY_DESCRIPTOR row = {1024, 0, CU_AD_FORMAT_UNSIGNED_INT32, 1};
    for (CUarray &array : rows) {
        REQUIRE(cuArrayCreate_v2, &array, &row);
        REQUIRE(cuMemcpyDtoA_v2, array, 0, fixture.device, 4096);
    }
    REQUIRE(cuMemcpyHtoA_v2, rows[0], 4, fixture.pageable.data(), 400);
    REQUIRE(cuMemcpyHtoAAsync_v2, rows[0], 800, fixture.pinned, 400, nullptr);
    REQUIRE(cuMemcpyAtoA_v2, rows[1], 16, rows[0], 0, 2000);
    REQUIRE(cuMemcpyAtoD_v2, fixture.other, rows[1], 0, 4096);
    REQUIRE(cuMemcpyAtoH_v2, fixture.pageable.data() + 2000, rows[1], 8, 2000);
    REQUIRE(cuMemcpyAtoHAsync_v2, fixture.pinned + 2000, rows[1], 12, 2000, nullptr);
    RECORD(cuMemcpyHtoA_v2, rows[0], 4000, fixture.pageable.data(), 400);

    CUDA_ARRAY3D_DESCRIPTOR shape = {16, 8, 4, CU_AD_FORMAT_UNSIGNED_INT16, 4, 0};
    REQUIRE(cuArray3DCreate_v2, &box, &shape);
    REQUIRE(cuCtxSynchronize);
    auto describe_pointer = [](const void *address, size_t row, size_t layer) {
        return CUmemcpy3DOperand{CU_MEMCPY_OPERAND_TYPE_POINTER, {.ptr = {(CUdeviceptr)address, row, layer, {}}}};
    };
    CUmemcpy3DOperand whole = {CU_MEMCPY_OPERAND_TYPE_ARRAY, {.array = {box, {}}}}, inner = whole;
    inner.op.array.offset = {2, 1, 1};
    constexpr auto order = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    CUDA_MEMCPY3D_BATCH_OP uploads[] = {
        {describe_pointer(fixture.pinned, 0, 0), whole, {16, 8, 4}, order},
        {describe_pointer(fixture.pinned, 100, 7), describe_pointer((void *)fixture.device, 64, 5), {30, 4, 3}, order}};
    CUDA_MEMCPY3D_BATCH_OP download = {inner, describe_pointer(fixture.pinned + 9000, 20, 9), {5, 4, 2}, order};
    size_t failed_index = 0;
    REQUIRE(cuMemcpy3DBatchAsync_v2, 2, uploads, 0, fixture.stream);
    REQUIRE(cuMemcpy3DBatchAsync, 1, &download, &failed_index, 0, fixture.stream);
    REQUIRE(cuCtxSynchronize);
    for (CUarray array : {rows[0], rows[1], box}) REQUIRE(cuArrayDestroy, array);
}
