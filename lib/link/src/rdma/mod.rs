//! The InfiniBand and RoCE transport. One reliable connection replicates the rings, and each bulk channel has another.
//!
//! The transport's first TCP socket stays open as its control channel. It exchanges queue pair numbers and remote keys,
//! and closing it wakes every thread that waits for the adapter.

mod channel;
mod completion;
pub(crate) mod endpoint;
mod error;
mod port;
mod registration;
mod rings;
pub(crate) mod route;
pub(crate) mod setup;

pub use endpoint::preload_providers;
pub use error::RdmaUnavailable;
pub use outboard_verbs::MIN_RELAXED_REGION_BYTES;
pub use port::list_usable_ports;
pub use route::choose_route;
