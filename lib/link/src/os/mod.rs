//! Wrappers around operating system facilities.

pub mod descriptor_passing;
mod file_identity;
pub mod fork;
pub mod guarded_fd;
pub mod mapping;
pub mod socket;
pub mod spin;
pub mod thread;
