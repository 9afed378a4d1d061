//! NVML queries, which the GPU server answers. `libnvidia-ml.so.1` is an empty library that depends on this one.
//!
//! NVML has its own connections and workers, because applications query it before they fork precisely to leave CUDA
//! uninitialized.

mod errors;
mod export_table;
mod exports;
mod forwarding;
mod identity;
mod processes;
mod sessions;
