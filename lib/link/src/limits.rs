//! Limits that apply to every kind of link.

use std::time::Duration;

/// The maximum size of a message. Larger data needs a bulk transfer.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// How long both sides wait for a failed network link to reconnect.
pub const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);
