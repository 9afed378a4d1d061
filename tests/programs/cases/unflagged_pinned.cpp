// Large pinned or registered buffers without the mapped flag. Outboard maps one for kernels when its address appears.
#include "host_memory.h"

constexpr MemoryKind UNFLAGGED_KINDS[] = {MemoryKind::pinned_default, MemoryKind::registered_default};
constexpr uint32_t WORD_COUNT = MIB + 3;

// The buffer is first passed to a kernel while a download into it is still pending.
CASE(unflagged_download_then_kernel) {
    Buffer<> source(MemoryKind::device, WORD_COUNT), result(MemoryKind::device, WORD_COUNT);
    Stream stream;
    load_kernels();
    for (MemoryKind kind : UNFLAGGED_KINDS) {
        for (uint32_t delay_ms : {0, 20}) {
            Buffer<> host(kind, WORD_COUNT);
            for (uint32_t round = 1; round <= 2; round++) {
                LAUNCH(delay_stream, SINGLE_THREAD, stream, delay_ms);
                LAUNCH(fill_sequence, MULTI_BLOCK, stream, source, WORD_COUNT, round);
                OK(cudaMemcpyAsync(host, source, host.bytes, DEVICE_TO_HOST, stream));
                LAUNCH(add_words, MULTI_BLOCK, stream, host, host, WORD_COUNT, 10);
                OK(cudaMemcpyAsync(result, host, host.bytes, HOST_TO_DEVICE, stream));
                stream.sync();
                EXPECT_EACH(host, WORD_COUNT, round + i + 10);
                EXPECT_ON_DEVICE(result, WORD_COUNT, round + i + 10);
            }
        }
    }
}

// Calls `launch_add` with a new buffer of each kind. It must launch a kernel that adds 11 to each word.
template <typename Launch> static void check_kernel_access(Launch launch_add) {
    for (MemoryKind kind : UNFLAGGED_KINDS) {
        Buffer<> words(kind, WORD_COUNT);
        for (uint32_t round = 1; round <= 2; round++) {
            for (uint32_t i = 0; i < WORD_COUNT; i++) words[i] = round * i;
            launch_add(words);
            OK(cudaDeviceSynchronize());
            EXPECT_EACH(words, WORD_COUNT, round * i + 11);
        }
    }
}

CASE(unflagged_address_in_upload) {
    Buffer<uint32_t *> table(MemoryKind::device, 1);
    check_kernel_access([&](uint32_t *words) {
        OK(cudaMemcpy(table, &words, sizeof words, HOST_TO_DEVICE));
        LAUNCH(add_indirect, MULTI_BLOCK, 0, table, WORD_COUNT, 11);
    });
}

CASE(unflagged_address_in_coherent_memory) {
    for (MemoryKind table_kind : {MemoryKind::pinned, MemoryKind::pinned_default, MemoryKind::managed}) {
        Buffer<uint32_t *> table(table_kind, 1);
        check_kernel_access([&](uint32_t *words) {
            table[0] = words;
            LAUNCH(add_indirect, MULTI_BLOCK, 0, table, WORD_COUNT, 11);
        });
    }
}

CASE(unflagged_device_pointer_requested) {
    check_kernel_access([](uint32_t *words) {
        uint32_t *mapped;
        OK(cudaHostGetDevicePointer((void **)&mapped, words, 0));
        launch_computed_add(PointerForm::split, 0, mapped, WORD_COUNT, 11, nullptr);
    });
}
