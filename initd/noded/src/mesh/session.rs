//! One connection between two nodes.
//!
//! A frame is a 32-bit big-endian length followed by that many bytes. A non-empty frame is a hello: the sender's
//! description of itself as a JSON [`Peer`], which it sends first and after each change. An empty frame is a heartbeat.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use outboard_config::Name;
use outboard_dbus::fabric::Peer;
use outboard_dbus::gateway::PEER_PROTOCOL;
use outboard_identity::{Revocations, any_node_server_name, get_peer_fingerprints, node_server_name};
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};
use tokio_rustls::{TlsConnector, TlsStream};

use super::dial_scheduler::PeerAddress;

pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(4);
/// A connection with no frame for this long is closed, and the peer is dialed at its other addresses.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_FRAME_BYTES: u32 = 256 << 10;
const HEARTBEAT_FRAME: [u8; 4] = [0; 4];

/// Identifies a connection. It is exported TLS keying material, so both ends have the same value.
pub(super) type SessionId = [u8; 16];

/// A hello that a peer sent after its first.
pub(super) struct PeerUpdate {
    pub name: Name,
    pub session_id: SessionId,
    pub peer: Peer,
}

/// A connection on which both ends have presented a node certificate and sent a hello.
pub(super) struct Session {
    stream: TlsStream<TcpStream>,
    sent_hello: Arc<[u8]>,
    pub name: Name,
    pub id: SessionId,
    pub peer: Peer,
}

pub(super) fn encode_hello(peer: &Peer) -> Arc<[u8]> {
    let json = serde_json::to_vec(peer).unwrap_or_default();
    [&u32::try_from(json.len()).unwrap_or(u32::MAX).to_be_bytes()[..], &json].concat().into()
}

async fn write_frame(stream: &mut (impl AsyncWrite + Unpin), frame: &[u8]) -> io::Result<()> {
    stream.write_all(frame).await?;
    stream.flush().await
}

/// Returns `None` for a heartbeat. A node may describe only itself, so the name in a hello is replaced with `name`,
/// which is from its certificate.
async fn read_frame(stream: &mut (impl AsyncRead + Unpin), name: &Name) -> io::Result<Option<Peer>> {
    let length = stream.read_u32().await?;
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::other(format!("a frame of {length} bytes exceeds the limit of {MAX_FRAME_BYTES}")));
    }
    let mut json = vec![0; length as usize];
    stream.read_exact(&mut json).await?;
    let peer = (length > 0).then(|| serde_json::from_slice::<Peer>(&json)).transpose()?;
    Ok(peer.map(|peer| Peer { name: name.to_string(), ..peer }))
}

impl Session {
    pub async fn dial(address: &PeerAddress, tls: Arc<ClientConfig>, hello: Arc<[u8]>) -> io::Result<Self> {
        // A DNS lookup cannot be cancelled, so a timeout here would only accumulate blocked threads.
        let socket_addresses: Vec<SocketAddr> = lookup_host(&address.address).await?.collect();
        let connect = async {
            let stream = TcpStream::connect(&socket_addresses[..]).await?;
            stream.set_nodelay(true)?;
            let server_name = address.node.as_ref().map_or_else(any_node_server_name, node_server_name);
            TlsConnector::from(tls).connect(server_name, stream).await
        };
        Self::exchange_hellos(timeout(HANDSHAKE_TIMEOUT, connect).await??.into(), hello).await
    }

    pub async fn exchange_hellos(mut stream: TlsStream<TcpStream>, hello: Arc<[u8]>) -> io::Result<Self> {
        // The peer is a node: the gateway forwards no other role, and no other certificate is valid for a server.
        let name = outboard_identity::Peer::from_connection(stream.get_ref().1).map_err(io::Error::other)?.name;
        let id = match &stream {
            TlsStream::Client(tls) => tls.get_ref().1.export_keying_material(SessionId::default(), PEER_PROTOCOL, None),
            TlsStream::Server(tls) => tls.get_ref().1.export_keying_material(SessionId::default(), PEER_PROTOCOL, None),
        };
        let exchange = async {
            write_frame(&mut stream, &hello).await?;
            read_frame(&mut stream, &name).await?.ok_or_else(|| io::Error::other("the first frame is not a hello"))
        };
        let peer = timeout(HANDSHAKE_TIMEOUT, exchange).await??;
        Ok(Self { stream, sent_hello: hello, name, id: id.map_err(io::Error::other)?, peer })
    }

    /// Runs until the connection fails or times out, or the peer's key is revoked. Returns the time of the last frame.
    ///
    /// Each notification on `hello` sends a frame: the hello if it is new, or else a heartbeat.
    pub async fn run(
        self,
        mut hello: watch::Receiver<Arc<[u8]>>,
        updates: mpsc::Sender<PeerUpdate>,
        revocations: Revocations,
    ) -> Instant {
        let Self { stream, mut sent_hello, name, id: session_id, .. } = self;
        let fingerprints = get_peer_fingerprints(stream.get_ref().1);
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut last_frame_at = Instant::now();
        let receive = async {
            loop {
                let frame = timeout(READ_TIMEOUT, read_frame(&mut reader, &name)).await??;
                if revocations.is_any_revoked(&fingerprints) {
                    return Err(io::Error::other("the peer's key is revoked"));
                }
                last_frame_at = Instant::now();
                if let Some(peer) = frame {
                    updates
                        .send(PeerUpdate { name: name.clone(), session_id, peer })
                        .await
                        .map_err(io::Error::other)?;
                }
            }
        };
        let send = async {
            loop {
                let latest = hello.borrow_and_update().clone();
                let is_unchanged = Arc::ptr_eq(&latest, &sent_hello);
                write_frame(&mut writer, if is_unchanged { &HEARTBEAT_FRAME } else { &latest }).await?;
                sent_hello = latest;
                hello.changed().await.map_err(io::Error::other)?;
            }
        };
        let result: io::Result<Infallible> = tokio::select! {
            result = receive => result,
            result = send => result,
        };
        log::debug!("the connection to {name} ended: {result:?}");
        last_frame_at
    }
}
