// A kernel whose only reference to a buffer is an address literal in generated PTX.
#include "cases/host_memory.h"

#include <string>

static std::string generate_ptx(const uint32_t *words, uint32_t count) {
    return ".version 7.0\n.target sm_70\n.address_size 64\n"
           ".visible .entry add_eleven() {\n"
           "  .reg .pred done; .reg .b32 index, stride, value; .reg .b64 address;\n"
           "  mov.u32 index, %tid.x; mov.u32 stride, %ntid.x;\n"
           "NEXT: setp.ge.u32 done, index, " + std::to_string(count) + "; @done bra END;\n"
           "  mul.wide.u32 address, index, 4; add.u64 address, address, " + std::to_string((uint64_t)words) + ";\n"
           "  ld.global.u32 value, [address]; add.u32 value, value, 11; st.global.u32 [address], value;\n"
           "  add.u32 index, index, stride; bra NEXT;\n"
           "END: ret;\n}\n";
}

HOST_MEMORY_CASE(pointer_in_generated_ptx) {
    Buffer<> words(kind, count);
    CUmodule module;
    CUfunction function;
    OK(DRIVER(cuModuleLoadData)(&module, generate_ptx(words, count).c_str()));
    OK(DRIVER(cuModuleGetFunction)(&function, module, "add_eleven"));
    for (uint32_t round = 1; round <= 2; round++) {
        for (uint32_t i = 0; i < count; i++) words[i] = round * i;
        OK(DRIVER(cuLaunchKernel)(function, 1, 1, 1, 1024, 1, 1, 0, nullptr, nullptr, nullptr));
        OK(cudaDeviceSynchronize());
        EXPECT_EACH(words, count, round * i + 11);
    }
    OK(DRIVER(cuModuleUnload)(module));
}
