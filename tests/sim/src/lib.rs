//! A simulated GPU: a mock of `libcuda.so.1` and `libnvidia-ml.so.1` that the worker loads as it loads NVIDIA's.
//!
//! GPU memory is this process's memory, and each stream is a thread. The kernels are CPU builds of
//! `tests/programs/kernels.cu`, looked up by name regardless of the loaded image. Asynchrony, ordering and errors follow
//! CUDA's documentation. A kernel that uses an invalid pointer crashes the process, where a GPU would report an illegal
//! address. [`machine`] describes how to configure several GPUs, share them between processes, and inject faults.
//!
//! Every export trusts its caller to meet the contract in `cuda.h` or `nvml.h`, and the safety comments rely on that.
//! Nothing here is derived from the product's call table, so each checks the other.

#![allow(non_snake_case)]

mod abi;
mod attributes;
mod cuda;
mod error;
mod image;
mod kernels;
mod machine;
mod nvml;
mod queue;
mod shared_memory;
mod state;
mod sync;
#[cfg(test)]
mod tests;
