//! The errors of lease operations.

use outboard_link::ConnectError;
use outboard_protocol::lease::InvalidRequest;
use outboard_types::limits::MAX_PARTIAL_DEVICES;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
    #[error("request to GPU server {server} failed: {}", describe_connect_error(cause))]
    Server { server: String, cause: ConnectError },
    #[error("GPU server {server} runs an older release that lacks this command; upgrade it")]
    UnsupportedRequest { server: String },
    #[error("insufficient capacity for {requested}; request less, or wait. Free now:\n{free}")]
    InsufficientCapacity { requested: String, free: String },
    #[error("{requested} exceeds the total capacity of the servers; request less. Free now:\n{free}")]
    ExceedsTotalCapacity { requested: String, free: String },
    #[error("{0} holds no lease: it expired, was released, or belongs to another tenant; see `outboard gpu leases`")]
    NoLease(String),
    #[error("{0} holds leases already; release them with `outboard gpu release {0}`, or choose another name")]
    HolderExists(String),
    #[error("cannot verify that {holder} holds no leases on another server: {cause}")]
    HolderUnverified { holder: String, cause: Box<Error> },
    #[error("{0}")]
    QuotaExceeded(String),
    #[error(transparent)]
    Identity(#[from] outboard_identity::Error),
    #[error("{holder} has no lease for its device {ordinal}; see `outboard gpu leases`, and lease its devices again")]
    MissingDevice { holder: String, ordinal: u32 },
    #[error("one program can use {MAX_PARTIAL_DEVICES} shares, MIG instances and servers in total, but this needs {0}")]
    TooManyWorkers(usize),
}

fn describe_connect_error(cause: &ConnectError) -> String {
    match cause {
        ConnectError::Tls(error) => outboard_identity::describe_tls_error(error),
        other => other.to_string().replace(char::is_control, " "),
    }
}
