//! A failure to connect, as the program and its user see it.

use std::error::Error;

use outboard_calls::Status;
use outboard_link::ConnectError;

use crate::logging::start_logging;

pub(crate) struct ConnectFailure {
    status: Status,
    /// The cause and the remedy.
    message: String,
}

impl ConnectFailure {
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    /// The message is `error` followed by its sources.
    pub fn from_error_chain(status: Status, error: &dyn Error) -> Self {
        let chain = std::iter::successors(Some(error), |&error| error.source());
        Self::new(status, chain.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }

    pub fn from_connect_error(server: &str, error: &ConnectError) -> Self {
        let (status, cause) = match error {
            ConnectError::Refused(refusal) => (Status(refusal.status), error.to_string()),
            ConnectError::Tls(error) => (Status::NOT_PERMITTED, outboard_identity::describe_tls_error(error)),
            ConnectError::Protocol(_) => (Status::SYSTEM_DRIVER_MISMATCH, error.to_string()),
            _ => (Status::DEVICE_UNAVAILABLE, error.to_string()),
        };
        Self::new(status, format!("cannot use the GPU server {server}: {cause}"))
    }

    /// Logs the message as one line, and returns the status for the program.
    pub fn report(self) -> Status {
        start_logging();
        log::error!("{}", self.message.replace(char::is_control, " "));
        self.status
    }
}
