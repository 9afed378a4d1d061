//! Infrastructure that all Outboard programs share: logging, atomic file writes, sparse file reads and the TCP accept loop.

#[cfg(feature = "tokio")]
pub mod accept;
pub mod fs;
pub mod logging;
pub mod rate_limit;
pub mod sparse;
