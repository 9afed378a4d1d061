//! Test fixtures: clusters of `gpu-serverd` processes with simulated GPUs, client programs, and a load generator.

mod cluster;
pub mod load;
mod program;

pub use cluster::{Cluster, find_free_address};
pub use program::InteractiveProgram;
