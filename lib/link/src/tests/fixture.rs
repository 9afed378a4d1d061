//! Builds both ends of each kind of link.

use std::{
    ffi::CString,
    net::{SocketAddr, TcpListener, TcpStream},
    ops::Range,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{ffi::OsStringExt, net::UnixStream},
    },
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use outboard_protocol::{LinkKind, Secret, rdma::Route};
use outboard_test_support::get_artifact_path;
use parking_lot::Mutex;

use crate::{
    BulkTransfers, ConnectError, Direction, Handoff, Link, LinkError, MessageBuffer, ReconnectQueue, TransferRange,
    bulk::channel::SharedMemoryChannel,
    ivshmem, new_message_buffer,
    os::{mapping::create_memory_file, socket::Socket},
    rdma::{self, endpoint::Endpoint},
    record::KeyedSocket,
    resume::{self, client::Reconnect, connection::ResumableConnection},
    ring,
    shm::RingPair,
    side::Side,
    tcp,
};

const ARENA_BYTES: usize = 24 << 20;

pub struct LinkPair {
    pub client: Link,
    pub worker: Link,
    pub bulk: Arc<BulkTransfers>,
    pub server: Arc<MockServer>,
    /// The worker's arena.
    pub arena: Range<usize>,
}

impl LinkPair {
    pub fn create_each_kind() -> [Self; 4] {
        [LinkKind::Shm, LinkKind::Ivshmem, LinkKind::Rdma, LinkKind::Tcp].map(Self::new)
    }

    pub fn new(kind: LinkKind) -> Self {
        let (arena, server) = (leak_pages(ARENA_BYTES), Arc::new(MockServer::default()));
        let (client, bulk, worker) = match kind {
            LinkKind::Shm => connect_shm(),
            LinkKind::Ivshmem => connect_ivshmem(arena.clone()),
            LinkKind::Rdma | LinkKind::Tcp => connect_network(kind, &server, arena.clone()),
        };
        Self { client, worker, bulk, server, arena }
    }

    pub fn transfer(&self, direction: Direction, local: &mut [u8], remote: usize) -> Result<(), LinkError> {
        let range = TransferRange { direction, local: local.as_mut_ptr() as usize, remote, len: local.len() };
        // SAFETY: `local` is borrowed for the whole transfer, and the worker rejects a range outside the arena.
        unsafe { self.bulk.transfer_blocking(range, None) }
    }

    /// Pins `block`, which comes from [`leak_pages`], and returns its bytes.
    pub fn pin(&self, block: Range<usize>) -> &'static mut [u8] {
        // SAFETY: the pages are never freed.
        unsafe { self.bulk.pin(block.clone()) };
        get_bytes(block.start, block.len())
    }
}

/// Allocates `len` page-aligned bytes that are never freed.
pub fn leak_pages(len: usize) -> Range<usize> {
    let start = (vec![0u8; len + 4096].leak().as_mut_ptr() as usize).next_multiple_of(4096);
    start..start + len
}

/// `address` and `len` describe memory from [`leak_pages`].
pub fn get_bytes(address: usize, len: usize) -> &'static mut [u8] {
    // SAFETY: each test has its own pages, and accesses them only between transfers.
    unsafe { std::slice::from_raw_parts_mut(address as _, len) }
}

pub fn generate_bytes(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

pub fn receive_blocking(link: &mut Link) -> Result<MessageBuffer, LinkError> {
    let mut message = new_message_buffer();
    while !link.receiver.receive(&mut message)? {
        link.waiter.wait_for_message(None);
    }
    Ok(message)
}

fn create_tcp_socket_pair() -> (OwnedFd, OwnedFd) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (client.into(), listener.accept().unwrap().0.into())
}

/// The client's link, its transfer queue and the worker's link.
type Ends = (Link, Arc<BulkTransfers>, Link);

fn connect_shm() -> Ends {
    let [requests, replies] = [(); 2].map(|()| create_memory_file("ring", ring::MAPPING_BYTES).unwrap());
    let (client_socket, worker_socket) = UnixStream::pair().unwrap();
    let create_link = |socket: UnixStream, side| {
        let rings = RingPair::new(Socket::new(socket.into(), side), (requests.as_fd(), 0), (replies.as_fd(), 0), side);
        rings.unwrap().into_link(LinkKind::Shm)
    };
    let client = create_link(client_socket, Side::Client);
    let channels = vec![Box::new(SharedMemoryChannel) as _, Box::new(SharedMemoryChannel) as _];
    let bulk = BulkTransfers::new(channels, client.waiter.clone());
    (client, bulk, create_link(worker_socket, Side::Worker))
}

/// A file replaces the device, as it does on the host.
fn connect_ivshmem(arena: Range<usize>) -> Ends {
    let slice = create_memory_file("slice", ivshmem::SLICE_SIZE).unwrap();
    let (client_sockets, worker_sockets) =
        (0..=ivshmem::layout::BULK_CHANNEL_COUNT).map(|_| create_tcp_socket_pair()).unzip();
    let (client, bulk) = ivshmem::link::start_client_end(&slice, client_sockets).unwrap();
    // SAFETY: the arena is never freed.
    (client, bulk, unsafe { ivshmem::link::start_worker_end(&slice, worker_sockets, arena) }.unwrap())
}

fn connect_network(kind: LinkKind, server: &Arc<MockServer>, arena: Range<usize>) -> Ends {
    let (mut connection, mut worker_thread) = (ResumableConnection::new(Side::Client, 2).unwrap(), None);
    let start_worker = |handoff| {
        // SAFETY: the arena is never freed.
        worker_thread = Some(thread::spawn(|| unsafe { resume::worker::start_worker_end(handoff, arena) }));
    };
    server.connect(&mut connection, kind, start_worker).unwrap();
    let worker = worker_thread.unwrap().join().unwrap().unwrap();
    server.reconnect_queue.get_or_init(|| worker.reconnect_queue.clone());
    let (client, bulk) = resume::client::start_client_end(connection, kind, server.clone()).unwrap();
    (client, bulk, worker)
}

/// A route from a port to itself: the real port at `RDMA_TEST_ADDRESS` if that is set, or else the modelled fabric's.
pub static LOOPBACK_ROUTE: LazyLock<Route> = LazyLock::new(|| {
    let address = std::env::var("RDMA_TEST_ADDRESS").unwrap_or_else(|_| {
        let path = CString::new(get_artifact_path("build/fabric/libibverbs.so.1").into_os_string().into_vec()).unwrap();
        // SAFETY: `path` is a C string. A later load by soname finds this library.
        assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null(), "cannot load {path:?}");
        "127.0.0.1".into()
    });
    let ports = rdma::list_usable_ports(SocketAddr::new(address.parse().unwrap(), 0)).unwrap();
    println!("RDMA runs on {}", ports[0]);
    rdma::choose_route(&ports, &ports).unwrap()
});

/// Replaces the daemon and the network between a client and its worker.
#[derive(Default)]
pub struct MockServer {
    reconnect_queue: OnceLock<ReconnectQueue>,
    /// Duplicates of the client's sockets in the newest transport.
    client_sockets: Mutex<Vec<OwnedFd>>,
    transport_count: AtomicUsize,
    pub is_rdma_down: AtomicBool,
    pub has_worker_exited: AtomicBool,
}

impl MockServer {
    /// The number of transports that have been attached.
    pub fn transport_count(&self) -> usize {
        self.transport_count.load(SeqCst)
    }

    /// Resets socket `index`, modulo their number, of the newest transport, as a firewall might.
    pub fn reset_socket(&self, index: usize) {
        let sockets = self.client_sockets.lock();
        let unspecified = libc::sockaddr { sa_family: 0, sa_data: [0; 14] };
        // SAFETY: the address is a local variable of 16 bytes. Connecting to `AF_UNSPEC` aborts the connection.
        unsafe { libc::connect(sockets[index % sockets.len()].as_raw_fd(), &unspecified, 16) };
    }

    fn connect(
        &self,
        connection: &mut ResumableConnection,
        kind: LinkKind,
        send_to_worker: impl FnOnce(Handoff),
    ) -> Result<(), ConnectError> {
        let create_keyed_pair = |_| {
            let ((client, worker), secret) = (create_tcp_socket_pair(), Secret::random());
            ((client, secret), (worker, secret))
        };
        let socket_count = if kind == LinkKind::Tcp { 3 + connection.bulk_channel_count() } else { 2 };
        let (client_sockets, worker_sockets): (Vec<KeyedSocket>, _) = (0..socket_count).map(create_keyed_pair).unzip();
        *self.client_sockets.lock() = client_sockets.iter().map(|(socket, _)| socket.try_clone().unwrap()).collect();
        if kind == LinkKind::Tcp {
            send_to_worker(Handoff::Tcp(worker_sockets));
            connection.attach_transport(client_sockets, tcp::build_client_transport)?;
        } else {
            let endpoint =
                Endpoint::new(&LOOPBACK_ROUTE, Side::Client, &connection.rings, connection.bulk_channel_count())?;
            send_to_worker(Handoff::Rdma(worker_sockets, Box::new(LOOPBACK_ROUTE.clone())));
            connection
                .attach_transport(client_sockets, |setup| rdma::setup::build_client_transport(setup, endpoint))
                .map_err(ConnectError::from_rdma_error)?;
        }
        self.transport_count.fetch_add(1, SeqCst);
        Ok(())
    }
}

impl Reconnect for Arc<MockServer> {
    fn describe_server(&self) -> String {
        "the mock server".into()
    }

    fn reconnect(
        &mut self,
        connection: &mut ResumableConnection,
        preferred_kind: LinkKind,
    ) -> Result<Option<LinkKind>, ConnectError> {
        if self.has_worker_exited.load(SeqCst) {
            return Ok(None);
        }
        let kind = if self.is_rdma_down.load(SeqCst) { LinkKind::Tcp } else { preferred_kind };
        self.connect(connection, kind, |handoff| self.reconnect_queue.wait().submit(handoff)).map(|()| Some(kind))
    }
}
