//! One module for each subcommand.

pub mod approve;
pub mod disk;
pub mod netboot;
pub mod options;
mod revocation;
pub mod secure_boot_keys;
pub mod serve;
pub mod unpack;
pub mod upgrade;
