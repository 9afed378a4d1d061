//! Limits the number of the HTTP server's connections, and so its descriptors and memory.
//!
//! Closing the oldest connection, as the daemons do, would abort downloads. At the limit, this listener closes a
//! connection of a client that has several, or one that has stalled. If there is neither, as when a whole rack boots,
//! the new connection waits.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use nix::sys::socket::{Shutdown, shutdown};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

/// A download takes two descriptors, and a process usually gets 1,024.
pub const MAX_CONNECTIONS: usize = 256;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const EVICTION_INTERVAL: Duration = Duration::from_secs(1);

struct Socket {
    stream: TcpStream,
    /// The time of the last completed read or write.
    last_activity: Instant,
    _permit: OwnedSemaphorePermit,
}

fn lock_socket(socket: &Mutex<Socket>) -> MutexGuard<'_, Socket> {
    socket.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Listener {
    inner: TcpListener,
    permits: Arc<Semaphore>,
    connections: Vec<(IpAddr, Weak<Mutex<Socket>>)>,
}

impl Listener {
    pub fn new(inner: TcpListener, max_connections: usize) -> Self {
        Self { inner, permits: Arc::new(Semaphore::new(max_connections)), connections: Vec::new() }
    }

    async fn acquire_permit(&mut self) -> OwnedSemaphorePermit {
        loop {
            self.connections.retain(|(_, socket)| socket.strong_count() > 0);
            if self.permits.available_permits() == 0 {
                self.evict_connection();
            }
            if let Ok(Ok(permit)) = timeout(EVICTION_INTERVAL, self.permits.clone().acquire_owned()).await {
                return permit;
            }
        }
    }

    fn evict_connection(&self) {
        let sockets: Vec<_> = self
            .connections
            .iter()
            .filter_map(|(peer_address, socket)| Some((*peer_address, socket.upgrade()?)))
            .collect();
        let now = Instant::now();
        let idle: Vec<_> = sockets
            .iter()
            .map(|(peer_address, socket)| (*peer_address, now - lock_socket(socket).last_activity))
            .collect();
        if let Some(index) = select_connection_to_evict(&idle) {
            // The connection's task then fails to read or write, and releases its permit.
            let _ = shutdown(lock_socket(&sockets[index].1).stream.as_raw_fd(), Shutdown::Both);
        }
    }
}

/// Returns the index of the connection to close, if any. Each element is a peer's address and the connection's idle
/// time.
fn select_connection_to_evict(connections: &[(IpAddr, Duration)]) -> Option<usize> {
    let mut counts = HashMap::<IpAddr, usize>::new();
    connections.iter().for_each(|&(peer_address, _)| *counts.entry(peer_address).or_default() += 1);
    let ranked =
        connections.iter().enumerate().map(|(index, (peer_address, idle))| (counts[peer_address], *idle, index));
    ranked.max().filter(|&(count, idle, _)| count > 1 || idle >= STALL_TIMEOUT).map(|(_, _, index)| index)
}

impl axum::serve::Listener for Listener {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        let (stream, peer_address) = axum::serve::Listener::accept(&mut self.inner).await;
        let permit = self.acquire_permit().await;
        let socket = Arc::new(Mutex::new(Socket { stream, last_activity: Instant::now(), _permit: permit }));
        self.connections.push((peer_address.ip(), Arc::downgrade(&socket)));
        (Connection(socket), peer_address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.inner.local_addr()
    }
}

pub struct Connection(Arc<Mutex<Socket>>);

impl Connection {
    fn transfer<T>(&self, poll: impl FnOnce(Pin<&mut TcpStream>) -> Poll<T>) -> Poll<T> {
        let mut socket = lock_socket(&self.0);
        let result = poll(Pin::new(&mut socket.stream));
        if result.is_ready() {
            socket.last_activity = Instant::now();
        }
        result
    }
}

impl AsyncRead for Connection {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.transfer(|stream| stream.poll_read(context, buffer))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.transfer(|stream| stream.poll_write(context, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.transfer(|stream| stream.poll_shutdown(context))
    }
}

#[cfg(test)]
mod tests {
    use axum::{Router, body::Body, routing::get};
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpSocket,
    };
    use tokio_util::io::ReaderStream;

    use super::*;

    #[test]
    fn single_connection_is_evicted_only_when_stalled() {
        let select = |connections: &[(u8, u64)]| {
            let connection = |&(host, idle): &(u8, u64)| (IpAddr::from([192, 0, 2, host]), Duration::from_secs(idle));
            select_connection_to_evict(&connections.iter().map(connection).collect::<Vec<_>>())
        };
        assert_eq!(select(&[(1, 29), (2, 0)]), None);
        assert_eq!(select(&[(1, 0), (2, 30)]), Some(1));
        assert_eq!(select(&[(1, 29), (2, 2), (2, 1)]), Some(1));
    }

    #[tokio::test]
    async fn idle_clients_do_not_block_nodes() {
        let inner = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = inner.local_addr().unwrap();
        let serve_endless_body = || async { Body::from_stream(ReaderStream::new(tokio::io::repeat(0))) };
        let routes = Router::new().route("/script", get(|| async { "boot" })).route("/initrd", get(serve_endless_body));
        tokio::spawn(axum::serve(Listener::new(inner, 4), routes).into_future());
        let send_request = async |host: u8, request: &str| {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, host], 0).into()).unwrap();
            let mut stream = socket.connect(server).await.unwrap();
            stream.write_all(request.as_bytes()).await.unwrap();
            stream
        };
        let download = "GET /initrd HTTP/1.0\r\n\r\n";
        let run = async {
            let mut node = send_request(2, download).await;
            let mut other_connections = Vec::new();
            for request in ["", "GET /scr", download].repeat(5) {
                other_connections.push(send_request(3, request).await);
            }
            let mut script = String::new();
            send_request(4, "GET /script HTTP/1.0\r\n\r\n").await.read_to_string(&mut script).await.unwrap();
            assert!(script.ends_with("boot"), "{script}");
            assert_eq!(other_connections[0].read(&mut [0]).await.unwrap(), 0);
            // More than the sockets' buffers can have held.
            node.read_exact(&mut vec![0; 32 << 20]).await.unwrap();
        };
        timeout(Duration::from_secs(120), run).await.unwrap();
    }
}
