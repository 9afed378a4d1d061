//! Tracks which other nodes are alive, and their addresses and GPUs.
//!
//! Each pair of nodes maintains one mutual-TLS connection, to the gateway of either. All information about a peer comes
//! from that connection, so a forged announcement can neither add a peer, change one, nor keep a dead one listed.

mod dial_scheduler;
mod manager;
mod session;

pub use dial_scheduler::PeerAddress;
pub use manager::{Mesh, MeshInputs};
