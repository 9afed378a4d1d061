//! The parameters of a connection.

use std::{sync::Arc, time::Duration};

use outboard_protocol::{LinkKind, handshake::OpenRequest};
use rustls::{ClientConfig, pki_types::ServerName};

use super::tls_session::TlsSession;
use crate::connect_error::ConnectError;

/// A client with a lease has no other server to try, so it waits longer for one that is busy with a burst of clients.
const LEASED_RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct ConnectOptions<'a> {
    /// `HOST:PORT`.
    pub server: &'a str,
    pub tls: Arc<ClientConfig>,
    /// The name that the server's certificate must have.
    pub server_name: ServerName<'static>,
    pub request: OpenRequest,
    /// `None` selects the fastest link that works.
    pub link: Option<LinkKind>,
}

impl ConnectOptions<'_> {
    pub(super) fn open_session(&self) -> Result<TlsSession, ConnectError> {
        let session = TlsSession::open(self.server, &self.tls, &self.server_name)?;
        if self.request.assignment_id.is_some() {
            session.socket().set_read_timeout(Some(LEASED_RESPONSE_TIMEOUT))?;
        }
        Ok(session)
    }
}
