//! What the client records about the driver's objects, in order to answer calls locally and to decide which calls can
//! be posted.
//!
//! Each registry has its own lock, which it releases before returning. Nothing in this layer performs I/O on a link.

pub mod allocations;
pub mod arena;
pub mod captures;
pub mod contexts;
pub mod devices;
pub mod events;
pub mod freed_blocks;
pub mod graphs;
pub mod kernels;
pub mod library_copies;
pub mod modules;
pub mod process;
pub mod request_counts;
pub mod streams;
pub mod subscriber;
pub mod thread;
pub mod timeline;
