//! Decides which swappable leases hold GPU memory. Their workers move it.

mod capacity;
mod controller;
mod group;
mod planner;

pub use capacity::{DeviceDemand, ShareSize};
pub use controller::{SwapController, SwappableLease};
