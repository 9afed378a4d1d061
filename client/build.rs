//! Links the client the way NVIDIA links the library that it stands in for.

fn main() {
    // Background threads run the library's code until the process ends, so it must never be unloaded. And the addresses
    // that it hands out must be its own functions', whatever else has the same names.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-z,nodelete,-Bsymbolic");
    println!("cargo::rerun-if-changed=build.rs");
}
