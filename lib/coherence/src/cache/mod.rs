//! The client's half. `state` holds the data, `write_back`, `updates`, `faults` and `region_changes` implement its
//! transitions, and `page_cache` is the interface to them.

mod activity;
mod atomics;
mod blocks;
mod channel;
mod faults;
mod page_cache;
mod pages;
mod policy;
mod region;
mod region_changes;
mod state;
mod updates;
mod userfault;
mod write_back;

pub use activity::{Checkpoint, Scope};
pub use channel::{Error, MAX_TRANSFER_BYTES, STAGING_BYTES, Staging, Transport};
pub use page_cache::{ForkGuard, PageCache};
pub use region::{Contents, MemoryKind, Region};
pub use userfault::Userfault;
