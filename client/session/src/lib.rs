//! The code that the CUDA and NVML clients share: finding a server, and using one connection from many threads.

mod assignment;
mod connector;
mod failure;
mod identity_mask;
mod logging;
mod process_identity;
mod server_timeouts;
mod session;
mod settings;
mod statistics;

pub use assignment::{LeasedDevice, WorkerAssignment, list_leased_devices};
pub use connector::Connector;
pub use identity_mask::DeviceIdentityMask;
pub use logging::start_logging;
pub use outboard_lease::MAX_PARTIAL_DEVICES;
pub use process_identity::{find_local_pid, identify_current_process};
pub use session::{Caller, ReaderGuard, Reply, Session, SessionListener};
pub use statistics::CallStats;
