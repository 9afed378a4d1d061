//! Constructors for the errors that clients receive.

use outboard_calls::Status;
use outboard_protocol::Refusal;

pub fn refuse(status: Status, reason: impl Into<String>) -> Refusal {
    Refusal::new(status.0, reason)
}

pub fn refuse_not_permitted(reason: impl Into<String>) -> Refusal {
    refuse(Status::NOT_PERMITTED, reason)
}

/// A client without a lease tries its next server after this refusal.
pub fn refuse_unavailable(reason: impl Into<String>) -> Refusal {
    refuse(Status::DEVICE_UNAVAILABLE, reason)
}
