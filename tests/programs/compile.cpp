// Compiles a kernel with NVRTC. The arguments are its options. Prints the PTX and the cubin, and the log on stderr.
#include <nvrtc.h>
#include <stdio.h>
#include <string>

int main(int argc, char **argv) {
    const char *source = "__global__ void mix(float *x) { x[0] = x[1] * x[2] + x[3] / sqrtf(x[4]) + EXTRA; }";
    nvrtcProgram program;
    if (nvrtcCreateProgram(&program, source, "mix.cu", 0, nullptr, nullptr)) return 1;
    nvrtcResult status = nvrtcCompileProgram(program, argc - 1, argv + 1);
    auto read_output = [&](auto get_size, auto copy) {
        size_t size = 0;
        get_size(program, &size);
        std::string bytes(size, 0);
        copy(program, bytes.data());
        return bytes;
    };
    fputs(read_output(nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str(), stderr);
    puts(read_output(nvrtcGetPTXSize, nvrtcGetPTX).c_str());
    for (unsigned char byte : read_output(nvrtcGetCUBINSize, nvrtcGetCUBIN)) printf("%02x", byte);
    return status;
}
