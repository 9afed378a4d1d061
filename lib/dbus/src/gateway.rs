//! The gateway to a node's system bus. It accepts mutual TLS, and relays each client over its own bus connection.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use outboard_common::accept::accept_with_limit;
use outboard_common::warn_rate_limited;
use outboard_identity::{Peer, Revocations, Role, describe_io_error, get_peer_fingerprints};
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use zbus::connection::Builder;
use zbus::{Guid, Message, MessageStream};

use crate::policy;
pub use crate::policy::TenantVms;
use crate::relay::{build_over_tls, relay_messages};

/// The start of each log message that records an admin's call.
pub const AUDIT_PREFIX: &str = "audit: ";
/// The ALPN protocol of a connection between two nodes, which shares the gateway's port.
pub const PEER_PROTOCOL: &[u8] = b"outboard-peer/1";

/// The limit on clients other than admins. It is half of dbus-daemon's default limit for one user, which leaves the rest
/// for admins and for the node's daemons.
const MAX_CLIENTS: usize = 128;
const MAX_PENDING_HANDSHAKES: usize = 64;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How often the key of an idle client is checked for revocation.
const REVOCATION_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// One command makes thousands of these calls, so only the first of each on a connection is logged.
const BULK_METHODS: [&str; 6] =
    ["ReadConsole", "ReadDiskFile", "WriteConsole", "WriteImage", "WriteImport", "WriteUpgrade"];

/// An authenticated connection from a node that negotiated [`PEER_PROTOCOL`].
pub type PeerStream = TlsStream<TcpStream>;

#[derive(Clone)]
struct Gateway {
    acceptor: TlsAcceptor,
    client_permits: Arc<Semaphore>,
    revocations: Revocations,
    tenant_vms: watch::Receiver<TenantVms>,
    peer_streams: mpsc::Sender<PeerStream>,
}

/// An authenticated D-Bus client.
struct Client {
    peer: Peer,
    address: IpAddr,
    /// The fingerprints of its certificate chain, end entity first.
    fingerprints: Vec<String>,
    revocations: Revocations,
    tenant_vms: watch::Receiver<TenantVms>,
    /// For each of [`BULK_METHODS`], whether it has been logged.
    logged_bulk_methods: [AtomicBool; BULK_METHODS.len()],
    _permit: Option<OwnedSemaphorePermit>,
}

/// Accepts clients until the future is dropped, which leaves existing connections open. Connections from peers go to
/// `peer_streams`.
pub async fn serve(
    listener: TcpListener,
    tls: Arc<ServerConfig>,
    revocations: Revocations,
    tenant_vms: watch::Receiver<TenantVms>,
    peer_streams: mpsc::Sender<PeerStream>,
) {
    let mut tls = Arc::unwrap_or_clone(tls);
    tls.alpn_protocols = vec![PEER_PROTOCOL.to_vec()];
    let client_permits = Arc::new(Semaphore::new(MAX_CLIENTS));
    let gateway = Gateway { acceptor: Arc::new(tls).into(), client_permits, revocations, tenant_vms, peer_streams };
    accept_with_limit(listener, MAX_PENDING_HANDSHAKES, |stream, address| {
        let (gateway, address) = (gateway.clone(), address.ip());
        async move {
            let result = timeout(HANDSHAKE_TIMEOUT, gateway.handle_connection(stream, address)).await;
            if let Err(error) = result.unwrap_or_else(|_| Err(io::Error::other("the handshake timed out"))) {
                warn_rate_limited!("refused a client at {address}: {}", describe_io_error(&error));
            }
        }
    })
    .await
}

impl Gateway {
    /// Authenticates a connection, and hands it to another task.
    async fn handle_connection(self, stream: TcpStream, address: IpAddr) -> io::Result<()> {
        stream.set_nodelay(true)?;
        // A dead client releases its permit within two minutes.
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        setsockopt(&stream, sockopt::TcpKeepIdle, &30)?;
        setsockopt(&stream, sockopt::TcpKeepInterval, &10)?;
        let tls = self.acceptor.accept(stream).await?;
        let peer = Peer::from_connection(tls.get_ref().1).map_err(io::Error::other)?;
        if tls.get_ref().1.alpn_protocol().is_some() {
            if peer.role != Role::Node {
                return Err(io::Error::other(format!("{peer} is not a node, so it cannot be a peer")));
            }
            // If the receiver is not running or its queue is full, the node connects again.
            let _ = self.peer_streams.try_send(tls);
            return Ok(());
        }
        let permit = (peer.role != Role::Admin).then(|| self.client_permits.try_acquire_owned()).transpose();
        let client = Client {
            peer,
            address,
            fingerprints: get_peer_fingerprints(tls.get_ref().1),
            revocations: self.revocations,
            tenant_vms: self.tenant_vms,
            logged_bulk_methods: Default::default(),
            _permit: permit.map_err(|_| io::Error::other(format!("{MAX_CLIENTS} clients are connected already")))?,
        };
        let builder = build_over_tls(tls)?.0.server(Guid::generate()).p2p();
        let client_stream = builder.build_message_stream().await.map_err(io::Error::other)?;
        // A peer-to-peer connection sends no Hello, so the client's own Hello registers it on the bus.
        let bus_stream = Builder::system().p2p().build_message_stream().await.map_err(io::Error::other)?;
        tokio::spawn(client.relay(client_stream, bus_stream));
        Ok(())
    }
}

impl Client {
    async fn relay(self, client_stream: MessageStream, bus_stream: MessageStream) {
        let Self { peer, address, .. } = &self;
        let wait_for_revocation = async {
            while !self.revocations.is_any_revoked(&self.fingerprints) {
                sleep(REVOCATION_POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            result = relay_messages(client_stream, bus_stream, |message| self.authorize(message)) => {
                log::debug!("{peer} at {address} disconnected: {result:?}");
            }
            () = wait_for_revocation => log::warn!("disconnected {peer} at {address}, whose key is revoked"),
        }
    }

    /// Returns the reason if the client may not send this message. Logs it if it can change the node.
    fn authorize(&self, message: &Message) -> Result<(), String> {
        let (Self { peer, address, .. }, header) = (self, &message.header());
        if self.revocations.is_any_revoked(&self.fingerprints) {
            return Err("this identity's key is revoked".to_owned());
        }
        let member = header.member().map_or("this", |member| member.as_str());
        if !policy::is_allowed(peer, message, &self.tenant_vms.borrow()) {
            warn_rate_limited!("denied {member} to {peer} at {address}");
            let scope = if peer.role == Role::Tenant { " outside the `vms` of its [[tenant]] entry" } else { "" };
            return Err(format!("the role {} may not call {member}{scope}; use an admin's identity", peer.role));
        }
        let bulk_index = BULK_METHODS.iter().position(|method| *method == member);
        let is_logged = bulk_index.is_some_and(|index| self.logged_bulk_methods[index].swap(true, Ordering::Relaxed));
        if !policy::is_read_only(header) && header.member().is_some() && !is_logged {
            let fingerprint = self.fingerprints.first().map_or("", String::as_str);
            log::info!("{AUDIT_PREFIX}{peer} at {address} calls {member} with the key {fingerprint}");
        }
        Ok(())
    }
}
