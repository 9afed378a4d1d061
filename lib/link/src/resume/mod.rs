//! A network link that survives the failure of its transport.
//!
//! The two rings belong to the connection, not to the transport. When a transport fails, its users block while the
//! client connects a new one. Each side then reports how many bytes it has received, and the peer resumes from exactly
//! that position, so that no message is lost or duplicated.

pub mod client;
pub mod connection;
mod liveness;
mod receiver;
mod sender;
mod slot;
pub mod worker;
