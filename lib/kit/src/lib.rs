//! The two small read-only volumes that let a stock cloud image run CUDA programs.
//!
//! The [`Seed`] is cloud-init's data source. Its vendor data mounts the [`Kit`] at every boot and runs `install.sh`
//! from it, so the user data remains entirely the user's.

mod error;
mod kit;
mod seed;
#[cfg(test)]
mod ssh_keys_tests;
#[cfg(test)]
mod vf_tests;
mod volume;

pub use error::Error;
pub use kit::{GuestVf, Kit, KitSources, PROBLEM_FILE, list_server_endpoints};
pub use seed::{GuestNetwork, MAX_USER_DATA, Seed, VENDOR_DATA, read_user_data};
pub use volume::Volume;
