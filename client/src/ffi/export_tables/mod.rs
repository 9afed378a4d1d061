//! The undocumented function tables that NVIDIA's libraries obtain through `cuGetExportTable`.
//!
//! Most functions concern this process, so the client implements them itself. An unknown slot logs its index and fails.

mod compiler_cache;
mod functions;
mod handshake;
mod local_storage;
pub mod tables;
