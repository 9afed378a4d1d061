//! A role's operating system: its kernel, its initrd and its root image. None of them is secret or specific to a node.

mod assemble;
mod builder;
mod drivers;
mod kernel;
mod kernel_args;
mod libraries;
mod root;
mod services;

pub use self::{
    assemble::{System, build_system},
    builder::Builder,
    root::OS_RELEASE,
};
