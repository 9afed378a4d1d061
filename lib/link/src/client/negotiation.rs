//! Negotiates a transport with the server, for a new connection or for one that resumes.

use std::{
    io::{self, Write},
    net::SocketAddr,
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{self, UnixStream},
    },
    sync::Arc,
    thread,
    time::Duration,
};

use outboard_protocol::{
    LinkKind, Secret,
    handshake::{ClientHello, OpenResponse, TransportRequest, WireVersion},
    rdma::Route,
};
use rustls::{ClientConfig, pki_types::ServerName};
use serde::de::DeserializeOwned;

use super::{options::ConnectOptions, tls_session::TlsSession};
use crate::{
    connect_error::ConnectError,
    error::LinkError,
    ivshmem,
    rdma::{self, RdmaUnavailable, endpoint::Endpoint},
    record::KeyedSocket,
    resume::{client::Reconnect, connection::ResumableConnection},
    side::Side,
    tcp,
};

/// How long the server may take to start a worker, which can include initializing every GPU of a large machine.
const WORKER_START_TIMEOUT: Duration = Duration::from_secs(70);
/// Short, because a new attempt detects a restored network sooner than the kernel's SYN retransmissions do.
const RECONNECT_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);

/// What a client needs to reach its worker again.
#[derive(Clone)]
pub(super) struct ReconnectInfo {
    address: SocketAddr,
    tls: Arc<ClientConfig>,
    server_name: ServerName<'static>,
    token: Secret,
}

impl Reconnect for ReconnectInfo {
    fn describe_server(&self) -> String {
        self.address.to_string()
    }

    fn reconnect(
        &mut self,
        connection: &mut ResumableConnection,
        preferred_kind: LinkKind,
    ) -> Result<Option<LinkKind>, ConnectError> {
        let Some(mut negotiation) = Negotiation::resume(self)? else { return Ok(None) };
        if preferred_kind == LinkKind::Tcp {
            return negotiation.start_tcp(connection).map(|_| Some(LinkKind::Tcp));
        }
        match negotiation.request_rdma().and_then(|route| negotiation.start_rdma(connection, &route)) {
            Err(ConnectError::RdmaUnavailable(cause)) => {
                log::warn!("falling back to TCP, since RDMA cannot be used: {cause}");
                self.reconnect(connection, LinkKind::Tcp)
            }
            result => result.map(|_| Some(preferred_kind)),
        }
    }
}

/// A session in which the server has accepted the client, and no link has started yet.
pub(super) struct Negotiation {
    session: TlsSession,
    response: OpenResponse,
    reconnect_info: ReconnectInfo,
}

impl Negotiation {
    pub fn open(options: &ConnectOptions) -> Result<Self, ConnectError> {
        let mut session = options.open_session()?;
        let address = session.socket().peer_addr()?;
        let response: OpenResponse = session.request(&ClientHello::Open(options.request.clone()))?;
        WireVersion::check_match(options.request.wire_version, response.wire_version)?;
        session.socket().set_read_timeout(Some(WORKER_START_TIMEOUT))?;
        let (tls, server_name) = (options.tls.clone(), options.server_name.clone());
        let reconnect_info = ReconnectInfo { address, tls, server_name, token: response.token };
        Ok(Self { session, response, reconnect_info })
    }

    /// Returns `None` if the worker has exited. The daemon's wire version is irrelevant: the worker keeps its own.
    fn resume(info: &ReconnectInfo) -> Result<Option<Self>, ConnectError> {
        let mut session =
            TlsSession::connect_with_timeout(&info.address, RECONNECT_ATTEMPT_TIMEOUT, &info.tls, &info.server_name)?;
        let response: Option<OpenResponse> = session.request(&ClientHello::Resume { token: info.token })?;
        Ok(response.map(|response| Self { session, response, reconnect_info: info.clone() }))
    }

    /// Sends `request`, and converts the reason of a refusal with `to_error`.
    fn request_transport<T: DeserializeOwned>(
        &mut self,
        request: &TransportRequest,
        to_error: fn(String) -> ConnectError,
    ) -> Result<T, ConnectError> {
        self.session.request(request).map_err(|error| match error {
            ConnectError::Refused(refusal) => to_error(refusal.reason),
            other => other,
        })
    }

    /// Opens `extra_socket_count` more sockets and starts the link. The session's own socket is first in the result.
    fn start_link(
        mut self,
        kind: LinkKind,
        extra_socket_count: usize,
    ) -> Result<(Vec<KeyedSocket>, ReconnectInfo), ConnectError> {
        let ReconnectInfo { address, tls, server_name, .. } = &self.reconnect_info;
        let response_timeout = self.session.socket().read_timeout()?;
        let connect = || {
            let session = TlsSession::connect_to(address, tls, server_name)?;
            session.socket().set_read_timeout(response_timeout)?;
            session.complete_tls_handshake()
        };
        let join = |mut session: TlsSession| {
            session.request::<()>(&ClientHello::Join { token: self.response.token })?;
            session.into_keyed_socket()
        };
        // The TLS handshakes run in parallel. The joins run in sequence, because their order gives each socket its role.
        let mut sockets: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> =
                (0..extra_socket_count).map(|_| thread::Builder::new().spawn_scoped(scope, connect)).collect();
            let sessions = threads.into_iter().map(|thread| thread?.join().unwrap_or(Err(ConnectError::Timeout)));
            sessions.map(|session| join(session?)).collect::<Result<_, _>>()
        })?;
        self.session.request::<()>(&TransportRequest::Start(kind))?;
        sockets.insert(0, self.session.into_keyed_socket()?);
        Ok((sockets, self.reconnect_info))
    }

    /// Connects to the server's abstract Unix socket, which works only from its machine and network namespace.
    pub fn connect_local_socket(&self) -> io::Result<UnixStream> {
        let mut socket = UnixStream::connect_addr(&net::SocketAddr::from_abstract_name(&self.response.socket)?)?;
        socket.set_read_timeout(Some(WORKER_START_TIMEOUT))?;
        socket.write_all(self.response.token.as_bytes())?;
        Ok(socket)
    }

    pub fn start_shm(&mut self) -> Result<(), ConnectError> {
        self.session.request(&TransportRequest::Start(LinkKind::Shm))
    }

    /// Acquires a slice, and returns it if the server finds it on its host.
    pub fn request_ivshmem(&mut self) -> Result<OwnedFd, ConnectError> {
        let slice = ivshmem::slice::acquire_slice(ivshmem::HELPER_SOCKET.as_ref(), &self.response.token)
            .map_err(|error| ConnectError::IvshmemUnavailable(error.to_string()))?;
        self.request_transport(&TransportRequest::Ivshmem, ConnectError::IvshmemUnavailable).map(|()| slice)
    }

    /// Returns the wake-up sockets.
    pub fn start_ivshmem(self) -> Result<Vec<OwnedFd>, ConnectError> {
        let (sockets, _) = self.start_link(LinkKind::Ivshmem, ivshmem::layout::BULK_CHANNEL_COUNT)?;
        Ok(sockets.into_iter().map(|(socket, _)| socket).collect())
    }

    pub fn request_rdma(&mut self) -> Result<Route, ConnectError> {
        let ports =
            rdma::list_usable_ports(self.session.socket().local_addr()?).map_err(ConnectError::from_rdma_error)?;
        self.request_transport(&TransportRequest::Rdma(ports), ConnectError::RdmaUnavailable)
    }

    pub fn start_rdma(
        self,
        connection: &mut ResumableConnection,
        route: &Route,
    ) -> Result<ReconnectInfo, ConnectError> {
        let endpoint = Endpoint::new(route, Side::Client, &connection.rings, connection.bulk_channel_count())
            .map_err(ConnectError::from_rdma_error)?;
        // The extra socket is the liveness socket.
        let (sockets, reconnect_info) = self.start_link(LinkKind::Rdma, 1)?;
        match connection.attach_transport(sockets, |setup| rdma::setup::build_client_transport(setup, endpoint)) {
            Ok(()) => Ok(reconnect_info),
            // A socket failed, which does not show that RDMA is unusable.
            Err(RdmaUnavailable::Link(error @ (LinkError::Closed | LinkError::Io(_)))) => Err(error.into()),
            Err(error) => Err(ConnectError::from_rdma_error(error)),
        }
    }

    pub fn start_tcp(self, connection: &mut ResumableConnection) -> Result<ReconnectInfo, ConnectError> {
        // The liveness socket, the message socket and the bulk channels.
        let (sockets, reconnect_info) = self.start_link(LinkKind::Tcp, 2 + connection.bulk_channel_count())?;
        connection.attach_transport(sockets, tcp::build_client_transport)?;
        Ok(reconnect_info)
    }
}
