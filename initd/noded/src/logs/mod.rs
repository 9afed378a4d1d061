//! The node's log: the newest entries of this boot and of the previous one, within a fixed size.

mod buffer;
mod kmsg;
mod store;
pub mod syslog;

pub use store::LogStore;
