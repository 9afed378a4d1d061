// Copies and memsets access exactly the specified bytes.
#include "support.h"

using ByteBuffer = Buffer<uint8_t>;

// Does not repeat at any power of two that a chunked transfer might use.
static uint8_t compute_pattern(size_t index, size_t seed) { return (uint32_t)((index + seed) * 2654435761u) >> 24; }

static void fill_pattern(uint8_t *bytes, size_t count, size_t seed) {
    for (size_t i = 0; i < count; i++) bytes[i] = compute_pattern(i, seed);
}

static void check_round_trips(MemoryKind kind) {
    constexpr size_t max_bytes = 70 * MIB, margin = 64;
    constexpr uint8_t device_fill = 0xdd, host_fill = 0xee;
    const size_t sizes[] = {1,    2,     3,     7,       64,          255,          4095,
                            4097, 65535, 65537, MIB - 1, 4 * MIB + 3, 17 * MIB + 5, max_bytes};
    ByteBuffer source(kind, max_bytes + margin), target(kind, max_bytes + 2 * margin),
        device(MemoryKind::device, max_bytes + margin);
    Stream stream(cudaStreamDefault);
    for (bool is_async : {false, true}) {
        auto copy = [&](void *to, const void *from, size_t bytes, cudaMemcpyKind direction) {
            OK(is_async ? cudaMemcpyAsync(to, from, bytes, direction, stream) : cudaMemcpy(to, from, bytes, direction));
        };
        for (size_t size : sizes) {
            size_t seed = size + is_async;
            fill_pattern(source + 1, size, seed);
            memset(target, host_fill, size + 2 * margin);
            OK(cudaMemset(device, device_fill, size + margin));
            copy(device + 3, source + 1, size, HOST_TO_DEVICE);
            // A pageable source has been read by the time the call returns.
            if (kind == MemoryKind::pageable || !is_async) memset(source, 0, size + 1);
            copy(target + 5, device, size + margin, DEVICE_TO_HOST);
            if (is_async) stream.sync();
            EXPECT_EACH(target, 8, i < 5 ? host_fill : device_fill);
            EXPECT_EACH(target + 8, size, compute_pattern(i, seed));
            EXPECT_EACH(target + 8 + size, 2 * margin - 8, i < margin - 3 ? device_fill : host_fill);
        }
    }
}

CASE(pageable_copies) { check_round_trips(MemoryKind::pageable); }
CASE(pinned_copies) { check_round_trips(MemoryKind::pinned); }

CASE(copies_with_inferred_direction) {
    const MemoryKind kinds[] = {MemoryKind::device, MemoryKind::pinned, MemoryKind::pageable};
    size_t seed = 0;
    for (size_t size : {size_t(100), MIB + 1}) {
        for (MemoryKind from_kind : kinds) {
            for (MemoryKind to_kind : kinds) {
                ByteBuffer first(MemoryKind::pageable, size), from(from_kind, size), to(to_kind, size);
                ByteBuffer last(MemoryKind::pageable, size);
                fill_pattern(first, size, ++seed);
                OK(cudaMemcpy(from, first, size, cudaMemcpyDefault));
                OK(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, 0));
                OK(cudaStreamSynchronize(0));
                OK(cudaMemcpy(last, to, size, cudaMemcpyDefault));
                EXPECT_EACH(last, size, compute_pattern(i, seed));
            }
        }
    }
}

CASE(copies_2d) {
    constexpr size_t width = 301, row_count = 257, from_pitch = 333, to_pitch = 400;
    for (MemoryKind kind : {MemoryKind::pageable, MemoryKind::pinned}) {
        ByteBuffer from(kind, from_pitch * row_count), to(kind, to_pitch * row_count),
            packed(MemoryKind::device, width * row_count);
        void *pitched;
        size_t pitch;
        OK(cudaMallocPitch(&pitched, &pitch, width, row_count));
        fill_pattern(from, from.bytes, 1);
        memset(to, 0xee, to.bytes);
        OK(cudaMemcpy2D(pitched, pitch, from, from_pitch, width, row_count, HOST_TO_DEVICE));
        OK(cudaMemcpy2DAsync(packed, width, pitched, pitch, width, row_count, cudaMemcpyDeviceToDevice, 0));
        OK(cudaMemcpy2DAsync(to, to_pitch, packed, width, width, row_count, cudaMemcpyDefault, 0));
        OK(cudaDeviceSynchronize());
        EXPECT_EACH(to, to.bytes,
                    i % to_pitch < width ? compute_pattern(i / to_pitch * from_pitch + i % to_pitch, 1) : 0xee);
        OK(cudaFree(pitched));
    }
}

// Copies a box from one volume to a different position in another.
CASE(copies_3d) {
    constexpr size_t side = 40, volume = side * side * side;
    const cudaExtent box = {21, 13, 7};
    const cudaPos source_position = {3, 5, 7}, target_position = {11, 2, 30};
    for (MemoryKind kind : {MemoryKind::pageable, MemoryKind::pinned}) {
        ByteBuffer from(kind, volume), to(kind, volume);
        cudaPitchedPtr device;
        OK(cudaMalloc3D(&device, box));
        fill_pattern(from, volume, 2);
        memset(to, 0xee, volume);
        cudaMemcpy3DParms upload = {}, download = {};
        upload.srcPtr = {from, side, side, side};
        upload.srcPos = source_position;
        upload.dstPtr = download.srcPtr = device;
        download.dstPtr = {to, side, side, side};
        download.dstPos = target_position;
        upload.extent = download.extent = box;
        upload.kind = HOST_TO_DEVICE;
        download.kind = DEVICE_TO_HOST;
        OK(cudaMemcpy3D(&upload));
        OK(cudaMemcpy3DAsync(&download, 0));
        OK(cudaDeviceSynchronize());
        auto get_expected = [&](size_t index) -> uint8_t {
            // Unsigned, so a point before the box wraps around to beyond it.
            size_t x = index % side - target_position.x, y = index / side % side - target_position.y,
                   z = index / side / side - target_position.z;
            if (x >= box.width || y >= box.height || z >= box.depth) return 0xee;
            return compute_pattern(
                ((z + source_position.z) * side + y + source_position.y) * side + x + source_position.x, 2);
        };
        EXPECT_EACH(to, volume, get_expected(i));
        OK(cudaFree(device.ptr));
    }
}

CASE(memsets) {
    constexpr size_t size = 8192;
    for (MemoryKind kind : {MemoryKind::device, MemoryKind::pinned}) {
        ByteBuffer memory(kind, size), expected(MemoryKind::pageable, size), downloaded(MemoryKind::pageable, size);
        auto get_address = [&](size_t offset) { return (CUdeviceptr)(memory + offset); };
        auto set_expected = [&](size_t offset, uint32_t value, size_t width, size_t count) {
            for (size_t i = 0; i < count; i++) memcpy(expected + offset + i * width, &value, width);
        };
        OK(cudaMemset(memory + 1, 0x11, 999));
        set_expected(1, 0x11, 1, 999);
        OK(cudaMemsetAsync(memory + 500, 0x22, 1001, 0));
        set_expected(500, 0x22, 1, 1001);
        OK(DRIVER(cuMemsetD16)(get_address(2002), 0x3344, 101));
        set_expected(2002, 0x3344, 2, 101);
        OK(DRIVER(cuMemsetD32Async)(get_address(3004), 0x55667788, 77, 0));
        set_expected(3004, 0x55667788, 4, 77);
        OK(cudaMemset2D(memory + 4096, 512, 0x99, 33, 7));
        for (size_t row = 0; row < 7; row++) set_expected(4096 + row * 512, 0x99, 1, 33);
        OK(cudaDeviceSynchronize());
        if (kind == MemoryKind::device) OK(cudaMemcpy(downloaded, memory, size, DEVICE_TO_HOST));
        const uint8_t *actual = kind == MemoryKind::device ? downloaded : memory;
        EXPECT_EACH(actual, size, expected[i]);
    }
}
