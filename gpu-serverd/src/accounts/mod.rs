//! Limits and usage for each tenant on each device.
//!
//! Workers obey the limits in their account's shared page. While a device has workers, one thread of the daemon
//! enforces the memory limits from outside the workers, and another divides the device's time by weight.

mod account;
mod fair_share;
mod memory_limits;
mod priorities;
mod process;
mod registry;
mod scheduler;
mod swap_page;

pub use account::{Account, AccountSpec};
pub use process::Process;
pub use registry::{AccountRegistry, WorkerSlot, refuse_too_many_workers};
pub use swap_page::{SwapDirective, SwapReport};
