//! The client's side of the handshake, from a server's address to an established link.

pub mod connect;
mod negotiation;
pub mod options;
pub mod tls_session;
