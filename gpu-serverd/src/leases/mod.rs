//! Leases and drains on this machine's GPUs.
//!
//! `access` is the authorization policy, `table` the in-memory state and `store` its file. [`LeaseManager`] keeps those
//! consistent with the accounts that enforce the leases. The other types each implement one group of requests.

mod access;
mod assignment;
mod drains;
mod manager;
mod programs;
mod queue;
mod reservations;
mod service;
mod status;
mod store;
mod swapping;
mod table;
mod unknown_keys;
mod waiting;

pub use assignment::DeviceAssigner;
pub use drains::DrainController;
pub use manager::{LeaseEvent, LeaseManager};
pub use programs::ProgramController;
pub use queue::{WaitQueue, Waiter};
pub use service::LeaseService;
pub use status::StatusReporter;
pub use store::{LEASE_FILE_NAME, LeaseStore, read_referenced_devices};
pub use table::Snapshot;
pub use unknown_keys::UnknownKeyPolicy;
pub use waiting::QueueEntry;
