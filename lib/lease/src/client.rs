//! A connection to the lease API of one server.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_identity::any_node_server_name;
use outboard_link::{ConnectError, TlsSession};
use outboard_protocol::handshake::ClientHello;
use outboard_protocol::lease::{
    HISTORY_PAGE_SIZE, HistoryPage, HistoryQuery, LeaseStatus, PAGE_SIZE, PROGRAM_PAGE_SIZE, Program,
    QUOTA_EXCEEDED_STATUS, Request, ServerStatus, UsageEntry,
};
use rustls::ClientConfig;
use serde::de::DeserializeOwned;

use crate::error::Error;
use crate::query_result::GrantedLease;

/// The response timeout of requests that are repeated or only read status.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
/// The response timeout of requests that a program depends on. A server answers slowly during a burst of requests.
pub(crate) const BUSY_SERVER_TIMEOUT: Duration = Duration::from_secs(20);
/// The server closes a connection after ten seconds without a request, so one that has been idle this long is replaced.
const MAX_IDLE_TIME: Duration = Duration::from_secs(5);

pub struct LeaseClient {
    /// The server's `HOST:PORT`.
    pub server: String,
    /// The last status that the server sent.
    pub status: ServerStatus,
    session: TlsSession,
    tls: Arc<ClientConfig>,
    response_timeout: Duration,
    last_response_at: Instant,
}

impl LeaseClient {
    pub fn open(server: &str, tls: &Arc<ClientConfig>) -> Result<Self, Error> {
        Self::open_with_timeout(server, tls, BUSY_SERVER_TIMEOUT)
    }

    pub(crate) fn open_with_timeout(
        server: &str,
        tls: &Arc<ClientConfig>,
        response_timeout: Duration,
    ) -> Result<Self, Error> {
        let connect = || {
            let mut session = TlsSession::open(server, tls, &any_node_server_name())?;
            session.socket().set_read_timeout(Some(response_timeout))?;
            let status = session.request(&ClientHello::Leases)?;
            let (server, tls) = (server.into(), tls.clone());
            Ok(Self { server, status, session, tls, response_timeout, last_response_at: Instant::now() })
        };
        connect().map_err(|cause| Error::Server { server: server.into(), cause })
    }

    pub fn send_request<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Error> {
        if self.is_expired() {
            *self = Self::open_with_timeout(&self.server, &self.tls, self.response_timeout)?;
        }
        let response = self.session.request(request);
        self.last_response_at = Instant::now();
        response.map_err(|cause| match cause {
            // An older server cannot decode a request that was added later, and returns serde's message.
            ConnectError::Refused(refusal) if refusal.reason.contains("unknown variant") => {
                Error::UnsupportedRequest { server: self.server.clone() }
            }
            ConnectError::Refused(refusal) if refusal.status == QUOTA_EXCEEDED_STATUS => {
                Error::QuotaExceeded(refusal.reason.replace(char::is_control, " "))
            }
            cause => Error::Server { server: self.server.clone(), cause },
        })
    }

    /// Whether the next request would need a new connection.
    pub fn is_expired(&self) -> bool {
        self.last_response_at.elapsed() > MAX_IDLE_TIME
    }

    /// Returns the server's current time in microseconds, or `None` if its release does not report it.
    pub(crate) fn estimate_unix_micros(&self) -> Option<u64> {
        let elapsed_micros = self.last_response_at.elapsed().as_micros().try_into().ok()?;
        self.status.unix_micros.checked_add(elapsed_micros).filter(|_| self.status.unix_micros > 0)
    }

    /// Returns a handle through which another thread can close the connection.
    pub(crate) fn clone_socket(&self) -> Option<TcpStream> {
        self.session.socket().try_clone().ok()
    }

    /// Returns all rows of the result as one page.
    pub fn read_history(&mut self, query: HistoryQuery) -> Result<HistoryPage, Error> {
        // The server reads its files before it responds.
        let _ = self.session.socket().set_read_timeout(Some(BUSY_SERVER_TIMEOUT));
        let mut rows = Vec::new();
        loop {
            let mut page: HistoryPage = self.send_request(&Request::ReadHistory { query, offset: rows.len() })?;
            let is_last_page = page.rows.len() < HISTORY_PAGE_SIZE;
            rows.append(&mut page.rows);
            if is_last_page {
                return Ok(HistoryPage { rows, ..page });
            }
        }
    }

    pub fn list_usage(&mut self) -> Result<Vec<UsageEntry>, Error> {
        self.fetch_all_pages(PAGE_SIZE, |last: Option<&UsageEntry>| Request::List {
            after: last.map(|entry| entry.key.clone()).unwrap_or_default(),
        })
    }

    pub fn list_programs(&mut self) -> Result<Vec<Program>, Error> {
        self.fetch_all_pages(PROGRAM_PAGE_SIZE, |last: Option<&Program>| Request::ListPrograms {
            after: last.map_or(0, |program| program.id),
        })
    }

    /// `build_request` receives the last item so far, and returns the request for the next page.
    fn fetch_all_pages<T: DeserializeOwned>(
        &mut self,
        page_size: usize,
        build_request: impl Fn(Option<&T>) -> Request,
    ) -> Result<Vec<T>, Error> {
        let mut items = Vec::new();
        loop {
            let page: Vec<T> = self.send_request(&build_request(items.last()))?;
            let is_last_page = page.len() < page_size;
            items.extend(page);
            if is_last_page {
                return Ok(items);
            }
        }
    }

    /// Sends a `Find`, `Renew`, `Release` or `AddKey` request.
    pub fn query_leases(&mut self, request: &Request) -> Result<Vec<GrantedLease>, Error> {
        let statuses: Vec<LeaseStatus> = self.send_request(request)?;
        Ok(statuses.into_iter().map(|status| self.to_granted_lease(status)).collect())
    }

    pub(crate) fn to_granted_lease(&self, status: LeaseStatus) -> GrantedLease {
        let LeaseStatus { lease, needs_migration, process_count } = status;
        let (server, node) = (self.server.clone(), self.status.node.clone());
        GrantedLease { server, node, lease, needs_migration, process_count }
    }
}
