//! Compiles the test programs' kernels for the CPU.

fn main() {
    for source in ["cpu", "../programs/kernels.cu", "../programs/kernels.h"] {
        println!("cargo::rerun-if-changed={source}");
    }
    // No C++ runtime library, so that the simulator loads wherever the worker does.
    cc::Build::new()
        .cpp(true)
        .cpp_link_stdlib(None)
        .std("c++17")
        .opt_level(2)
        .flags(["-fno-exceptions", "-fno-rtti", "-fvisibility=hidden"])
        .include("../programs")
        .file("cpu/registry.cpp")
        .compile("cpu_kernels");
}
