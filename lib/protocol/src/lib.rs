//! The control messages that Outboard's programs exchange, and their encoding.
//!
//! Programs of different releases exchange these messages, so serialized names never change, a new field has a
//! default, and receivers ignore unknown fields.

pub mod accounting;
pub mod daemon;
mod encoding;
pub mod handshake;
pub mod lease;
mod link_kind;
pub mod rdma;
mod response;
mod secret;
pub mod shared_page;
pub mod swap;
mod window;

pub use encoding::{DecodeError, ENCODING_VERSION, MessageHeader, decode, encode};
pub use link_kind::LinkKind;
pub use response::{Refusal, Response};
pub use secret::Secret;
pub use window::AddressWindow;
