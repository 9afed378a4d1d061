//! Confines the worker process: its address space, user, files and system calls.

pub mod address_space;
mod filesystem;
mod private_dev;
mod privileges;
mod seccomp;
pub mod tenant_storage;

pub use privileges::{enter_sandbox, seal_sandbox};
