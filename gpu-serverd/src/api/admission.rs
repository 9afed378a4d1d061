//! Accepts and authenticates clients, and dispatches their first message.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use anyhow::{Context, bail};
use gpu_worker::driver;
use outboard_common::accept::accept_with_limit;
use outboard_common::warn_rate_limited;
use outboard_identity::{Role, describe_io_error};
use outboard_protocol::Secret;
use outboard_protocol::handshake::{ClientHello, OpenRequest, OpenResponse, WireVersion};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

use super::lease_rpc::serve_lease_requests;
use super::negotiation::LinkNegotiator;
use super::session::{CLIENT_TIMEOUT, Session};
use super::session_limit::{MAX_SESSIONS, SessionLimiter};
use super::topology::{create_route_selector, predict_first_device, send_topology};
use crate::pool::ClientInfo;
use crate::refusal::{refuse_not_permitted, refuse_unavailable};
use crate::services::Services;

/// The limit on unauthenticated connections. They may also use at most a quarter of the daemon's descriptors.
const MAX_PENDING_HANDSHAKES: usize = 2048;
const MAX_DISCARDED_BYTES: u64 = 64 << 10;

pub struct Admission {
    tls: TlsAcceptor,
    services: Arc<Services>,
    session_limiter: SessionLimiter,
    negotiator: LinkNegotiator,
}

impl Admission {
    pub fn new(tls: Arc<ServerConfig>, services: Arc<Services>) -> Self {
        Self { tls: tls.into(), services, session_limiter: Default::default(), negotiator: Default::default() }
    }

    pub async fn accept_clients(self: Arc<Self>, listener: TcpListener, max_descriptors: u64) -> ! {
        let max_pending = usize::try_from(max_descriptors / 4).unwrap_or(usize::MAX).min(MAX_PENDING_HANDSHAKES);
        accept_with_limit(listener, max_pending, |socket, address| self.clone().handle_connection(socket, address))
            .await
    }

    /// An error ends only this connection.
    async fn handle_connection(self: Arc<Self>, socket: TcpStream, address: SocketAddr) {
        match timeout(CLIENT_TIMEOUT, self.authenticate(socket, address)).await {
            Err(_) => log::debug!("rejected {address}: no TLS handshake within {CLIENT_TIMEOUT:?}"),
            Ok(Err(error)) => warn_rate_limited!("rejected {address}: {error:#}"),
            Ok(Ok(session)) => drop(tokio::spawn(async move {
                if let Err(error) = self.handle_hello(session).await {
                    log::info!("closed the connection from {address}: {error:#}");
                }
            })),
        }
    }

    async fn authenticate(&self, socket: TcpStream, address: SocketAddr) -> anyhow::Result<Session> {
        match self.tls.accept(socket).into_fallible().await {
            Ok(stream) => Session::new(stream, address),
            Err((error, mut socket)) => {
                // Closing a socket with unread data resets the connection, and the client would lose the TLS alert.
                let _ = socket.shutdown().await;
                let (mut unread, mut sink) = (socket.take(MAX_DISCARDED_BYTES), tokio::io::sink());
                let _ = timeout(CLIENT_TIMEOUT / 2, tokio::io::copy(&mut unread, &mut sink)).await;
                bail!(describe_io_error(&error));
            }
        }
    }

    async fn handle_hello(&self, mut session: Session) -> anyhow::Result<()> {
        let name = session.peer.name.to_string();
        let Some(_session_guard) = self.session_limiter.try_acquire(name.clone()) else {
            let reason = format!("{name} has {MAX_SESSIONS} handshakes open, which is the limit; try again");
            return session.reject(refuse_unavailable(reason)).await;
        };
        let hello = session.receive_message().await?;
        if let Err(refusal) = self.services.validator.validate(&session.credentials) {
            return session.reject(refusal).await;
        }
        if session.peer.role == Role::Reader && !matches!(hello, ClientHello::Leases) {
            return session.reject(refuse_not_permitted("a reader may not use GPUs; use a tenant's identity")).await;
        }
        match hello {
            ClientHello::Open(request) => self.open_connection(session, request).await,
            ClientHello::Resume { token } => self.resume_connection(session, &token).await,
            ClientHello::Join { token } => self.negotiator.join_socket(&mut session, &token).await,
            ClientHello::Version => session.send_or_reject(spawn_blocking(driver::get_version).await?).await,
            ClientHello::Topology => send_topology(&mut session, &self.services).await,
            ClientHello::Leases => serve_lease_requests(session, &self.services).await,
        }
    }

    async fn open_connection(&self, mut session: Session, request: OpenRequest) -> anyhow::Result<()> {
        if let Err(refusal) = WireVersion::check_match(request.wire_version, WireVersion::default()) {
            return session.reject(refusal).await;
        }
        let token = Secret::random();
        let selector = create_route_selector(&self.services, predict_first_device(&self.services, &request));
        let (link, handoff) = self.negotiator.negotiate_link(&mut session, token, selector).await?;
        let reserve_worker = async {
            let accounts = self
                .services
                .assigner
                .open_accounts(&session.peer, session.credentials.get_lease_key(), request.assignment_id.as_deref())
                .await?;
            self.services.pool.reserve_worker(request, accounts).await
        };
        let worker = match reserve_worker.await {
            Ok(worker) => worker,
            Err(refusal) => return session.reject(refusal).await,
        };
        // The worker writes to the socket only after the client has, so this response arrives first.
        session.send_or_reject(Ok(())).await?;
        let pid = worker.pid();
        let client = ClientInfo {
            credentials: session.credentials.clone(),
            address: session.peer_address.ip().to_string(),
            connected_at: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        };
        let result = self.services.workers.attach_client(worker, token, client, handoff);
        result.with_context(|| format!("cannot pass the link to worker {pid}"))?;
        log::info!("worker {pid} serves {} at {} over {link}", session.peer.name, session.peer_address);
        Ok(())
    }

    async fn resume_connection(&self, mut session: Session, token: &Secret) -> anyhow::Result<()> {
        let tenant = session.peer.name.clone();
        let Some(worker) = self.services.workers.find_worker(tenant.as_str(), token) else {
            session.send_or_reject(Ok(None::<OpenResponse>)).await?;
            bail!("{tenant} tried to resume a connection whose worker has exited");
        };
        let first_device = worker.record.slots.first().map(|(account, _)| account.device.clone());
        let selector = create_route_selector(&self.services, first_device);
        let (link, handoff) = self.negotiator.negotiate_link(&mut session, Secret::random(), selector).await?;
        session.send_or_reject(Ok(())).await?;
        let pid = worker.pid();
        worker.send_link(handoff).with_context(|| format!("cannot pass the link to worker {pid}"))?;
        log::info!("{tenant} reconnected to worker {pid} from {} over {link}", session.peer_address);
        Ok(())
    }
}
