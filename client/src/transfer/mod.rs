//! Copies between the GPU and host memory that the worker cannot access: pageable memory and copy-only pinned memory.

pub mod buffers;
pub mod host_copy;
pub mod linear;
pub mod location;
pub mod pipeline;
pub mod recent_sync;
pub mod rows;
pub mod semaphore;
