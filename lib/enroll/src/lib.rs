//! How a netbooted node, or one with a generic image, gets its certificate and its files.
//!
//! The node generates a key and posts an [`EnrollmentRequest`] to the netboot server. The server certifies the key only
//! if the operator has approved the request's [`Code`], which the node shows on its console. Neither side sends a
//! secret, so the transport is plain HTTP.

mod client;
mod error;
mod request;
pub mod sparse_image;
mod tpm;

pub use client::{EnrollmentClient, IssuedIdentity, open_download};
pub use error::Error;
pub use request::{Code, EnrollmentRequest, STATUS_ISSUED, STATUS_PENDING};
