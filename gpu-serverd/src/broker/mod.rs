//! Holds file descriptors for workers, which cannot reach each other: shared allocations and cached module images.

mod fd_broker;
mod module_cache;

pub use fd_broker::FdBroker;
