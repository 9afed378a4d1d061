//! Host memory that the GPU can access, and the state that keeps it coherent with the worker's copy.

pub mod cache_transport;
pub mod coherence;
pub mod deferred;
pub mod driver_pages;
pub mod exported_fds;
pub mod hints;
pub mod host_memory;
pub mod regions;
pub mod shared_mapping;
pub mod staging;
pub mod transfers;
pub mod upload_chain;
