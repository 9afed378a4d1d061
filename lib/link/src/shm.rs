//! The link between two processes on one machine: a shared ring in each direction, a shared arena, and a Unix socket
//! for wake-ups.

use std::{
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use outboard_protocol::{AddressWindow, LinkKind};
use parking_lot::Mutex;

use crate::{
    bulk::stream::RecordStream,
    error::LinkError,
    link::Link,
    message::{FlushMode, MessageSender},
    os::{
        descriptor_passing::{receive_descriptors, send_descriptors},
        mapping::{FileOffset, create_memory_file, map_arena},
        socket::Socket,
        spin::SpinWait,
    },
    reconnect_queue::ReconnectQueue,
    ring::{self, Ring, RingReader, RingWriter},
    side::Side,
    traffic::TrafficCounters,
    waiter::{LinkWaiter, MessageSource},
};

/// Creates the arena and the rings, and sends them to the client over `socket`.
///
/// # Safety
/// The arena of `window` is reserved and unused.
pub(crate) unsafe fn start_worker_end(socket: OwnedFd, window: AddressWindow) -> Result<Link, LinkError> {
    let arena = create_memory_file("outboard-arena", window.arena().len())?;
    // SAFETY: guaranteed by the caller.
    unsafe { map_arena(window, Some(arena.as_fd())) }?;
    let requests = create_memory_file("outboard-requests", ring::MAPPING_BYTES)?;
    let replies = create_memory_file("outboard-replies", ring::MAPPING_BYTES)?;
    send_descriptors(socket.as_fd(), &[0], &[arena.as_raw_fd(), requests.as_raw_fd(), replies.as_raw_fd()])?;
    Ok(RingPair::new(Socket::new(socket, Side::Worker), (requests.as_fd(), 0), (replies.as_fd(), 0), Side::Worker)?
        .into_link(LinkKind::Shm))
}

/// Receives the arena and the rings from the worker over `socket`, and maps them.
///
/// # Safety
/// The arena of `window` is reserved and unused.
pub(crate) unsafe fn start_client_end(socket: OwnedFd, window: AddressWindow) -> Result<Link, LinkError> {
    let (_, files) = receive_descriptors(socket.as_fd(), &mut [0])?;
    let [arena, requests, replies] = &files[..] else {
        return Err(LinkError::Malformed("the wrong number of shared memory files"));
    };
    // SAFETY: guaranteed by the caller.
    unsafe { map_arena(window, Some(arena.as_fd())) }?;
    Ok(RingPair::new(Socket::new(socket, Side::Client), (requests.as_fd(), 0), (replies.as_fd(), 0), Side::Client)?
        .into_link(LinkKind::Shm))
}

/// One side's view of two shared rings, one for each direction.
pub(crate) struct RingPair {
    sender: SharedRingSender,
    reader: RingReader,
    traffic: Arc<TrafficCounters>,
}

impl RingPair {
    pub fn new(
        wakeup_socket: Socket,
        requests: FileOffset,
        replies: FileOffset,
        side: Side,
    ) -> Result<Self, LinkError> {
        let (outgoing, incoming) = if side == Side::Client { (requests, replies) } else { (replies, requests) };
        let (outgoing, incoming) = (Ring::new(Some(outgoing))?, Ring::new(Some(incoming))?);
        let waiter = Arc::new(LinkWaiter::new(wakeup_socket, MessageSource::SharedRing(incoming.clone()), side)?);
        let traffic = TrafficCounters::new(&incoming, &outgoing);
        let sender = SharedRingSender { writer: Mutex::new(outgoing.create_writer()), ring: outgoing, waiter };
        Ok(Self { sender, reader: incoming.create_reader(), traffic })
    }

    pub fn into_link(self, kind: LinkKind) -> Link {
        Link {
            kind,
            waiter: self.sender.waiter.clone(),
            sender: Arc::new(self.sender),
            receiver: Box::new(self.reader),
            traffic: self.traffic,
            reconnect_queue: ReconnectQueue::default(),
        }
    }
}

impl RecordStream for RingPair {
    fn send(&mut self, record: &[u8]) -> Result<(), LinkError> {
        self.sender.send(record, &[], FlushMode::Immediate)
    }

    fn receive(&mut self, record: &mut [u8]) -> Result<(), LinkError> {
        let mut spin = SpinWait::new(Duration::from_micros(500));
        while !self.reader.read_exact(record)? {
            if !spin.spin_once() {
                self.sender.waiter.check_connected(Some(Duration::ZERO))?;
                self.sender.waiter.wait_for_message(None);
            }
        }
        Ok(())
    }
}

struct SharedRingSender {
    writer: Mutex<RingWriter>,
    ring: Ring,
    waiter: Arc<LinkWaiter>,
}

impl MessageSender for SharedRingSender {
    fn send(&self, head: &[u8], body: &[u8], _: FlushMode) -> Result<(), LinkError> {
        let mut writer = self.writer.lock();
        let mut spin = SpinWait::new(Duration::from_millis(2));
        while !writer.write(head, body)? {
            // Retry rarely, because each attempt on a full ring takes a cache line from the reader.
            if !(0..64).all(|_| spin.spin_once()) {
                self.waiter.check_connected(Some(Duration::from_micros(200)))?;
            }
        }
        drop(writer);
        if self.ring.claim_wakeup() { self.waiter.wake_peer() } else { Ok(()) }
    }
}
