//! Keeps host memory coherent between a client and a worker that do not share its pages.
//!
//! The worker's memory is the home copy, and the GPU uses it directly. The client's memory is a cache of it, in blocks
//! of [`BLOCK_BYTES`]. [`PageCache`] is the client's half and [`HomeMemory`] the worker's. Neither makes a CUDA call.
//! `docs/design/host-memory.md` describes the protocol.

mod cache;
mod geometry;
mod home;
mod parallel;
mod patch;
mod shadow;
pub mod wire;

pub use cache::{
    Checkpoint, Contents, Error, ForkGuard, MAX_TRANSFER_BYTES, MemoryKind, PageCache, Region, STAGING_BYTES, Scope,
    Staging, Transport, Userfault,
};
pub use geometry::{BLOCK_BYTES, PAGE_BYTES, cover_pages};
pub use home::{Gpu, HomeMemory, ScanReason};
