//! `libcuda.so.1`: runs an application's CUDA driver calls on a GPU server.
//!
//! The crate is a stack of layers. Each imports only from the layers listed before it:
//!
//! | Layer | Contents |
//! |---|---|
//! | [`error`] | `CudaResult` |
//! | [`state`] | Registries of driver objects, and per-thread and per-process state. No I/O. |
//! | [`rpc`] | Requests, the reply cache, and operations on the raw connection |
//! | [`callbacks`] | Functions that the worker triggers in this process |
//! | [`memory`] | Host memory that the GPU can access, and its coherence |
//! | [`worker`] | `WorkerConnection`, which owns one of each of the above and submits requests |
//! | [`call`] | `CallContext`, through which a handler builds, posts and waits for requests |
//! | [`transfer`] | Copies between the GPU and host memory |
//! | [`loader`] | Code images and JIT options |
//! | [`multi_worker`] | Routing of calls among workers, and operations that span two of them |
//! | [`api`] | The handlers that the call table names |
//! | [`profiling`] | What CUPTI reports to the application, and the timeline of `outboard run --trace` |
//! | [`ffi`] | Exported symbols, export tables, NVML and CUPTI. All statics and thread-locals are here. |
//!
//! # Safety
//!
//! Unless it states another contract, every `unsafe fn` in this crate requires that the pointers and host addresses
//! among its arguments are valid as CUDA's documentation specifies for the call being served.

#![allow(unsafe_op_in_unsafe_fn, reason = "see the crate-wide safety contract")]

mod api;
mod call;
mod callbacks;
mod error;
mod ffi;
mod loader;
mod memory;
mod multi_worker;
mod profiling;
mod rpc;
mod state;
mod transfer;
mod worker;
