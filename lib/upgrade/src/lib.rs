//! Upgrades: the file that carries a system image to the nodes, and its installation in a node's inactive slot.

mod disk;
mod error;
mod package;
#[cfg(test)]
mod tests;

pub use disk::{Disk, State, Upload};
pub use error::Error;
pub use package::{EXTENSION, Header, MAX_KERNEL_SIZE, MAX_ROOT_SIZE, Manifest, Package, Part};
