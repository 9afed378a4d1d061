// Lists the test kernels for src/kernels.rs, which mirrors these structures, and runs them.
#include "shim.h"

#include "kernels.cu"

#include <string.h>
#include <utility>

struct Parameter {
    size_t offset, size;
};

struct Kernel {
    const char *name;
    const Parameter *parameters;
    size_t parameter_count;
    void (*run_thread)(const char *arguments);
};

struct Global {
    const char *name;
    size_t bytes;
};

template <auto kernel> struct Signature;

template <typename... Types, void (*kernel)(Types...)> struct Signature<kernel> {
    struct Layout {
        Parameter parameters[sizeof...(Types) + 1];
    };

    // As on the GPU: in order, each at its natural alignment.
    static constexpr Layout compute_layout() {
        const size_t sizes[] = {sizeof(Types)..., 0}, alignments[] = {alignof(Types)..., 1};
        Layout result = {};
        for (size_t i = 0, end = 0; i != sizeof...(Types); i++) {
            size_t offset = (end + alignments[i] - 1) / alignments[i] * alignments[i];
            result.parameters[i] = {offset, sizes[i]};
            end = offset + sizes[i];
        }
        return result;
    }

    static constexpr Layout layout = compute_layout();

    template <typename T> static T load_argument(const char *bytes) {
        T value;
        memcpy(&value, bytes, sizeof value);
        return value;
    }

    template <size_t... I> static void call_kernel([[maybe_unused]] const char *arguments, std::index_sequence<I...>) {
        kernel(load_argument<Types>(arguments + layout.parameters[I].offset)...);
    }

    static void run_thread(const char *arguments) { call_kernel(arguments, std::index_sequence_for<Types...>()); }

    static constexpr Kernel describe_kernel(const char *name) {
        return {name, layout.parameters, sizeof...(Types), run_thread};
    }
};

#define DESCRIBE_KERNEL(name) Signature<name>::describe_kernel(#name),
#define DESCRIBE_GLOBAL(name) {#name, name##_bytes},
#define BIND_GLOBAL(name) name = static_cast<decltype(name)>(*global_addresses++);

static constexpr Kernel kernels[] = {EACH_KERNEL(DESCRIBE_KERNEL)};
static constexpr Global globals[] = {EACH_GLOBAL(DESCRIBE_GLOBAL)};

template <typename Body> static void for_each_index(Dim &index, Dim size, Body body) {
    for (index.z = 0; index.z < size.z; index.z++)
        for (index.y = 0; index.y < size.y; index.y++)
            for (index.x = 0; index.x < size.x; index.x++) body();
}

[[gnu::noinline]] static void run_grid(const Kernel *kernel, const char *arguments, void *const *global_addresses) {
    EACH_GLOBAL(BIND_GLOBAL)
    auto run_block = [&] { for_each_index(threadIdx, blockDim, [&] { kernel->run_thread(arguments); }); };
    for_each_index(blockIdx, gridDim, run_block);
}

extern "C" {

const Kernel *sim_get_kernel(size_t index) {
    return index < sizeof kernels / sizeof *kernels ? &kernels[index] : nullptr;
}

const Global *sim_get_global(size_t index) {
    return index < sizeof globals / sizeof *globals ? &globals[index] : nullptr;
}

// Returns false if the kernel trapped.
bool sim_run_kernel(const Kernel *kernel, const Dim *grid, const Dim *block, const char *arguments,
                    void *const *global_addresses) {
    gridDim = *grid;
    blockDim = *block;
    if (setjmp(trap_handler)) return false;
    run_grid(kernel, arguments, global_addresses);
    return true;
}
}
