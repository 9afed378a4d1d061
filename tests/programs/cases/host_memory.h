// Helpers for cases that run on every kind of host-visible memory, and with every form of computed pointer.
#pragma once

#include "support.h"

// Defines the cases NAME_pinned, NAME_registered and NAME_managed. The body that follows receives a zeroed buffer's
// `kind` and its word `count`, once for each variant.
#define HOST_MEMORY_CASE(name)                                                                                         \
    static void name(MemoryKind kind, uint32_t count);                                                                 \
    CASE(name##_pinned) { run_variants(name, PINNED_VARIANTS); }                                                       \
    CASE(name##_registered) { run_variants(name, REGISTERED_VARIANTS); }                                               \
    CASE(name##_managed) { run_variants(name, MANAGED_VARIANTS); }                                                     \
    static void name(MemoryKind kind, uint32_t count)

namespace {

// The largest pinned or registered allocation that is coherent without the mapped flag.
constexpr size_t MAX_IMPLICITLY_MAPPED_BYTES = 256 * KIB;

struct MemoryVariant {
    const char *name;
    MemoryKind kind;
    size_t bytes;
};

constexpr MemoryVariant PINNED_VARIANTS[] = {
    {"small mapped", MemoryKind::pinned, 64 * KIB},
    {"large mapped", MemoryKind::pinned, 4 * MIB},
    {"small unflagged pinned", MemoryKind::pinned_default, MAX_IMPLICITLY_MAPPED_BYTES},
};
constexpr MemoryVariant REGISTERED_VARIANTS[] = {
    {"small unflagged registered", MemoryKind::registered_default, 64 * KIB},
    {"large registered", MemoryKind::registered, 4 * MIB},
};
constexpr MemoryVariant MANAGED_VARIANTS[] = {
    {"small managed", MemoryKind::managed, 64 * KIB},
    {"large managed", MemoryKind::managed, 4 * MIB},
};

template <size_t N> void run_variants(void (*run)(MemoryKind, uint32_t), const MemoryVariant (&variants)[N]) {
    for (auto &variant : variants) {
        // The last such line identifies the variant that failed.
        fprintf(stderr, "variant: %s\n", variant.name);
        run(variant.kind, variant.bytes / sizeof(uint32_t));
    }
}

// Ways to give a kernel an array so that no aligned 64-bit argument points into it.
enum class PointerForm { one_based, globally_indexed, device_offset, packed, tagged, split };
constexpr int POINTER_FORM_COUNT = 6;

// Launches a kernel that adds `addend` to `count` words. `device` is any device buffer, and is not accessed.
inline void launch_computed_add(PointerForm form, cudaStream_t stream, uint32_t *words, uint32_t count, uint32_t addend,
                                uint32_t *device) {
    const uint64_t address = (uint64_t)words;
    auto launch_indexed = [&](int64_t first_index) {
        auto base = (uint32_t *)(address - first_index * sizeof *words);
        LAUNCH(add_indexed, MULTI_BLOCK, stream, base, first_index, count, addend);
    };
    switch (form) {
    case PointerForm::one_based: launch_indexed(1); break;
    case PointerForm::globally_indexed: launch_indexed(int64_t(3) << 30); break;
    case PointerForm::device_offset: launch_indexed(int64_t(address - (uint64_t)device) / 4); break;
    case PointerForm::packed: LAUNCH(add_packed, MULTI_BLOCK, stream, PackedPointer{7, words}, count, addend); break;
    case PointerForm::tagged: LAUNCH(add_tagged, MULTI_BLOCK, stream, address | ~ADDRESS_MASK, count, addend); break;
    case PointerForm::split: LAUNCH(add_split, MULTI_BLOCK, stream, address >> 32, count, address, addend); break;
    }
}

// Polls a flag that the GPU sets, without making a CUDA call.
inline void wait_for_flag(const volatile uint32_t *flag, uint32_t expected) {
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) != expected) usleep(20);
}

inline void set_flag(volatile uint32_t *flag, uint32_t value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }

} // namespace
