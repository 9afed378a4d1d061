//! Replication of the cluster file without a leader or a quorum. This crate has the rules and the node's storage, and
//! does no network I/O.
//!
//! An admin signs each revision of the file. Revisions are totally ordered, and every node adopts the highest that it
//! finds on a peer, so all converge on one text. Revocations are replicated separately, as a set that only grows, so
//! that they survive when the revision that made them is rolled back or loses to a concurrent one.
//!
//! [`ConfigStore`] is the node's side. [`apply`] has the checks that `outboard config apply` makes first.

pub mod apply;
mod history;
mod json_file;
mod revision;
mod revocation_log;
mod store;
mod sync;

pub use store::ConfigStore;
pub use sync::{PeerState, merge_peer_states};
