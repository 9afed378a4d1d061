//! Safe wrappers for the RDMA verbs that Outboard uses. libibverbs is loaded at run time.
//!
//! Device names, GID tables, access flags and work completions are the `ibverbs` crate's. Its queue pairs lack RDMA
//! reads and writes, immediate and inline data and completion channels, so the rest is built on `ibverbs-sys`.

mod completion_queue;
mod descriptor;
mod device;
mod error;
mod handle;
mod library;
mod queue_pair;

pub use completion_queue::{Completion, CompletionQueue};
pub use device::{Access, Device, DeviceList, MIN_RELAXED_REGION_BYTES, MemoryRegion};
pub use error::Error;
pub use ibverbs::GidEntry;
pub use ibverbs_sys as sys;
pub use queue_pair::{Operation, Path, QueuePair, WorkRequest};
