//! The server's response to a request.

use serde::{Deserialize, Serialize};

/// The server sends one of these for every client message.
pub type Response<T> = Result<T, Refusal>;

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    /// The cause and the remedy, for the user.
    pub reason: String,
    /// The `CUresult` that the client's `cuInit` returns.
    pub status: i32,
}

impl Refusal {
    pub fn new(status: i32, reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), status }
    }
}
