//! The error of an established link.

use std::io;

use crate::limits::MAX_MESSAGE_BYTES;

/// Why an operation on a link failed.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the peer closed the connection")]
    Closed,
    #[error("a message of {0} bytes is over the limit of {MAX_MESSAGE_BYTES}")]
    Oversized(usize),
    #[error("the peer sent {0}")]
    Malformed(&'static str),
    #[error(transparent)]
    Verbs(#[from] outboard_verbs::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl LinkError {
    /// Whether a new transport could succeed, which is not the case after a protocol violation, or if the program has
    /// closed the link's descriptors.
    pub(crate) fn is_transport_failure(&self) -> bool {
        match self {
            Self::Io(error) => !matches!(error.raw_os_error(), Some(libc::EBADF | libc::ENOTSOCK)),
            Self::Closed | Self::Verbs(_) => true,
            Self::Oversized(_) | Self::Malformed(_) => false,
        }
    }
}

impl From<nix::Error> for LinkError {
    fn from(errno: nix::Error) -> Self {
        match errno {
            nix::Error::EPIPE | nix::Error::ECONNRESET => Self::Closed,
            other => Self::Io(other.into()),
        }
    }
}
