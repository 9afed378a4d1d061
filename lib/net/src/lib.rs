//! A node's links, addresses and routes, its DHCP client, and discovery of other nodes.
//!
//! `kernel` reads the [`State`], [`compute_plan`] compares it with the [`NetworkConfig`] as a pure function, and
//! `kernel` applies the resulting [`Step`]s. [`NetworkManager`] repeats that until the plan is empty, and runs the DHCP
//! clients.

mod config;
mod desired;
pub mod dhcp;
pub mod discovery;
mod error;
mod kernel;
mod manager;
mod plan;
mod state;

pub use config::{FabricAttachment, NetworkConfig};
pub use error::Error;
pub use manager::{NetworkManager, Report};
pub use plan::{Plan, Step, compute_plan};
pub use state::{Interface, InterfaceKind, Route, State};
