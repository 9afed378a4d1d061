// Memory that both the CPU and kernels can access.
#include "support.h"

CASE(kernel_uses_pinned_memory) {
    for (uint32_t count : {SMALL_COUNT, LARGE_COUNT}) {
        Buffer<> input(MemoryKind::pinned, count), output(MemoryKind::pinned, count);
        uint32_t *mapped;
        OK(cudaHostGetDevicePointer((void **)&mapped, output, 0));
        EXPECT(mapped == output);
        for (uint32_t round = 1; round <= 3; round++) {
            for (uint32_t i = 0; i < count; i++) input[i] = round * i;
            LAUNCH(add_words, MULTI_BLOCK, 0, output, input, count, round);
            OK(cudaDeviceSynchronize());
            EXPECT_EACH(output, count, round * i + round);
        }
    }
}

CASE(cpu_and_gpu_share_a_page) {
    constexpr uint32_t count = 4096;
    Buffer<uint8_t> page(MemoryKind::pinned, count);
    load_kernels();
    for (uint8_t round = 1; round <= 6; round++) {
        // The CPU writes before the kernel in some rounds, and after it in others.
        LAUNCH(delay_stream, SINGLE_THREAD, 0, round % 2 * 10);
        LAUNCH(set_odd_bytes, MULTI_BLOCK, 0, page, count, 100 + round);
        sleep_ms(round % 3 * 3);
        for (uint32_t i = 0; i < count; i += 2) ((volatile uint8_t *)page)[i] = round;
        OK(cudaDeviceSynchronize());
        EXPECT_EACH(page, count, i % 2 ? 100 + round : round);
    }
}

// `pointer` is readable by kernels, and already holds the address of `words`.
static void check_indirect_access(uint32_t *const *pointer, uint32_t *words, uint32_t count) {
    for (uint32_t round = 1; round <= 2; round++) {
        for (uint32_t i = 0; i < count; i++) words[i] = round * i;
        LAUNCH(add_indirect, MULTI_BLOCK, 0, pointer, count, 11);
        OK(cudaDeviceSynchronize());
        EXPECT_EACH(words, count, round * i + 11);
    }
}

static void check_pointer_in_upload(size_t slot_count) {
    for (MemoryKind source : {MemoryKind::pageable, MemoryKind::pinned}) {
        Buffer<> words(MemoryKind::pinned, 3000);
        Buffer<uint32_t *> host(source, slot_count), device(MemoryKind::device, slot_count);
        size_t slot = slot_count * 2 / 3;
        host[slot] = words + 1000;
        OK(cudaMemcpyAsync(device, host, host.bytes, HOST_TO_DEVICE, 0));
        check_indirect_access(device + slot, words + 1000, 2000);
    }
}

CASE(pinned_pointer_through_small_upload) { check_pointer_in_upload(1); }
CASE(pinned_pointer_through_large_upload) { check_pointer_in_upload(LARGE_COUNT / 2); }

CASE(pinned_pointer_through_pinned_memory) {
    // Large, so that no allocator places them together.
    Buffer<> first(MemoryKind::pinned, LARGE_COUNT), second(MemoryKind::pinned, LARGE_COUNT);
    Buffer<uint32_t *> pointer_table(MemoryKind::pinned, 1);
    for (uint32_t *words : {(uint32_t *)first, (uint32_t *)second}) {
        pointer_table[0] = words;
        check_indirect_access(pointer_table, words, 5000);
    }
}

// No CUDA call is made while the CPU and the kernel alternate.
CASE(flag_polled_by_cpu_and_kernel) {
    constexpr uint32_t round_count = 20;
    Buffer<> flags(MemoryKind::pinned, 2);
    volatile uint32_t *ping = flags, *pong = flags + 1;
    LAUNCH(echo_pings, SINGLE_THREAD, 0, ping, pong, round_count);
    for (uint32_t round = 1; round <= round_count; round++) {
        EXPECT_EQ(*pong, round - 1);
        *ping = round;
        while (*pong != round) usleep(50);
    }
    OK(cudaDeviceSynchronize());
}

CASE(system_calls_on_pinned_memory) {
    constexpr uint32_t count = 10000;
    Buffer<> written(MemoryKind::pinned, count), filled(MemoryKind::pinned, count), device(MemoryKind::device, count);
    FILE *file = tmpfile();
    EXPECT(file);
    int descriptor = fileno(file);
    for (uint32_t round = 1; round <= 3; round++) {
        LAUNCH(fill_sequence, MULTI_BLOCK, 0, round % 2 ? written : device, count, round);
        if (round % 2 == 0) OK(cudaMemcpyAsync(written, device, written.bytes, DEVICE_TO_HOST, 0));
        OK(cudaDeviceSynchronize());
        EXPECT_EQ(lseek(descriptor, 0, SEEK_SET), 0);
        EXPECT_EQ(write(descriptor, written, written.bytes), written.bytes);
        EXPECT_EQ(lseek(descriptor, 0, SEEK_SET), 0);
        EXPECT_EQ(read(descriptor, filled, filled.bytes), filled.bytes);
        LAUNCH(add_words, MULTI_BLOCK, 0, device, filled, count, 100);
        EXPECT_ON_DEVICE(device, count, round + i + 100);
    }
    fclose(file);
}

CASE(register_unaligned_heap_memory) {
    constexpr uint32_t margin = 37, count = 10007;
    Buffer<> heap(MemoryKind::pageable, margin + count + margin), device(MemoryKind::device, count);
    uint32_t *words = heap + margin, *after = words + count, *mapped;
    for (uint32_t round = 1; round <= 2; round++) {
        for (uint32_t i = 0; i < count; i++) words[i] = i;
        OK(cudaHostRegister(words, device.bytes, cudaHostRegisterMapped));
        EXPECT_STATUS(cudaHostRegister(words, device.bytes, 0), cudaErrorHostMemoryAlreadyRegistered);
        OK(cudaHostGetDevicePointer((void **)&mapped, words, 0));
        OK(cudaMemcpyAsync(device, words, device.bytes, HOST_TO_DEVICE, 0));
        LAUNCH(add_words, MULTI_BLOCK, 0, mapped, device, count, round);
        // The adjacent words share pages with the registered range, and CUDA must not overwrite them.
        for (uint32_t i = 0; i < margin; i++) heap[i] = after[i] = round;
        OK(cudaDeviceSynchronize());
        EXPECT_EACH(words, count, i + round);
        OK(cudaHostUnregister(words));
        EXPECT_EACH(words, count, i + round);
        EXPECT_EACH(heap, margin, round);
        EXPECT_EACH(after, margin, round);
    }
    EXPECT_STATUS(cudaHostUnregister(words), cudaErrorHostMemoryNotRegistered);
}

CASE(managed_memory) {
    constexpr uint32_t count = 100000;
    Buffer<> managed(MemoryKind::managed, count), device(MemoryKind::device, count);
    for (uint32_t i = 0; i < count; i++) managed[i] = i;
    for (uint32_t round = 1; round <= 3; round++) {
        LAUNCH(add_words, MULTI_BLOCK, 0, managed, managed, count, 10);
        OK(cudaDeviceSynchronize());
        EXPECT_EACH(managed, count, i + 11 * round - 1);
        for (uint32_t i = 0; i < count; i++) managed[i]++;
    }
    OK(cudaMemcpy(device, managed, managed.bytes, cudaMemcpyDefault));
    EXPECT_ON_DEVICE(device, count, i + 33);
    OK(cudaMemset(managed, 0, managed.bytes));
    OK(cudaDeviceSynchronize());
    EXPECT_EACH(managed, count, 0);
}

CASE(pointer_attributes) {
    constexpr uint32_t count = 1000, offset = 123;
    Buffer<> device(MemoryKind::device, count), pinned(MemoryKind::pinned, count);
    Buffer<> managed(MemoryKind::managed, count), pageable(MemoryKind::pageable, count);
    auto check_attributes = [](const uint32_t *start, cudaMemoryType type) {
        cudaPointerAttributes actual;
        OK(cudaPointerGetAttributes(&actual, start + offset));
        EXPECT_EQ(actual.type, type);
        if (type == cudaMemoryTypeUnregistered) return;
        EXPECT_EQ(actual.device, 0);
        EXPECT(actual.devicePointer == start + offset);
        EXPECT(actual.hostPointer == (type == cudaMemoryTypeDevice ? nullptr : start + offset));
    };
    check_attributes(device, cudaMemoryTypeDevice);
    check_attributes(pinned, cudaMemoryTypeHost);
    check_attributes(managed, cudaMemoryTypeManaged);
    check_attributes(pageable, cudaMemoryTypeUnregistered);

    CUdeviceptr start, address = (CUdeviceptr)(device + offset);
    size_t bytes;
    OK(DRIVER(cuMemGetAddressRange)(&start, &bytes, address));
    EXPECT_EQ(start, (uint32_t *)device);
    EXPECT_EQ(bytes, device.bytes);
    CUcontext current, owner;
    auto get_attribute = DRIVER(cuPointerGetAttribute);
    OK(DRIVER(cuCtxGetCurrent)(&current));
    OK(get_attribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, address));
    EXPECT(owner == current);
    EXPECT_STATUS(get_attribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, (CUdeviceptr)&bytes), CUDA_ERROR_INVALID_VALUE);
}
