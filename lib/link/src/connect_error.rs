//! The error of connecting or reconnecting to a server.

use std::{fmt::Display, io};

use outboard_protocol::{DecodeError, Refusal};

use crate::error::LinkError;

/// The messages omit the server's address, which the caller adds.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("{}{}", .0, get_remedy(.0))]
    Unreachable(io::Error),
    #[error("the server did not answer in time; check that the address is gpu-serverd's, and read its log")]
    Timeout,
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Protocol(#[from] DecodeError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("shared memory needs a server on this machine ({0}); choose the tcp link")]
    NotLocal(io::Error),
    #[error("ivshmem cannot be used: {0}")]
    IvshmemUnavailable(String),
    #[error("RDMA cannot be used: {0}")]
    RdmaUnavailable(String),
    #[error(transparent)]
    ArenaMapping(io::Error),
    #[error("{0}; read gpu-serverd's log")]
    Link(#[from] LinkError),
}

impl ConnectError {
    pub(crate) fn from_rdma_error(cause: impl Display) -> Self {
        Self::RdmaUnavailable(cause.to_string())
    }
}

fn get_remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        // The message for a malformed address already has a remedy.
        io::ErrorKind::InvalidInput => "",
        _ => "; check that gpu-serverd runs there and listens on that address",
    }
}

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Self::Timeout,
            io::ErrorKind::UnexpectedEof => Self::Link(LinkError::Closed),
            _ => error.downcast().map_or_else(|error| Self::Link(error.into()), Self::Tls),
        }
    }
}
