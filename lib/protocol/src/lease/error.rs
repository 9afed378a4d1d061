//! The validation error of lease requests.

/// A holder name or a lease request is outside the protocol's limits. The message names the value.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidRequest(pub(super) String);
