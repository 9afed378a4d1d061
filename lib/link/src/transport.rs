//! The interface between a resumable connection and its current TCP or RDMA transport.
//!
//! A transport is one set of sockets, with queue pairs in the case of RDMA. It replicates each side's outgoing ring to
//! the peer's incoming ring, and provides the bulk channels.

use std::{
    cell::RefCell,
    ops::Range,
    os::fd::AsFd,
    sync::{Arc, atomic::AtomicUsize},
    thread::JoinHandle,
};

use crate::{
    bulk::{
        channel::{BulkChannel, MemoryRegistry},
        stream::{BulkRequest, spawn_channel_server},
    },
    error::LinkError,
    os::socket::Socket,
    rdma_counters::RdmaCounters,
    record::EncryptedStream,
    ring::{Ring, RingWriter},
    traffic::TrafficCounters,
    waiter::LinkWaiter,
};

/// Replicates the outgoing ring to the peer.
pub(crate) trait TransportSender: Send {
    fn max_segment_len(&self) -> usize;

    /// Sends the ring's next bytes.
    fn send_segment(&mut self, segment: &[u8]) -> Result<(), LinkError>;

    /// Advances the acknowledged position, or waits briefly. Called when the ring is full and all of it has been sent.
    fn wait_for_ack(&mut self) -> Result<(), LinkError>;
}

/// Fills the incoming ring. None of its methods block.
pub(crate) trait TransportReceiver: Send {
    /// Appends some of the received bytes to `ring`. Returns whether there were any.
    fn poll_receive(&mut self, ring: &mut RingWriter) -> Result<bool, LinkError>;

    /// Tells the transport that `ring` has been read up to `position`.
    fn acknowledge(&mut self, position: usize, ring: &mut RingWriter) -> Result<(), LinkError>;

    /// Returns a descriptor that becomes readable when more bytes arrive.
    fn arm_notification(&mut self) -> Result<Box<dyn AsFd>, LinkError>;
}

/// The state of a connection that all of its transports share.
#[derive(Clone)]
pub(crate) struct ConnectionRings {
    pub outgoing: Ring,
    pub incoming: Ring,
    /// The peer has read `outgoing` up to this position. Later bytes are kept for retransmission.
    pub acked_position: Arc<AtomicUsize>,
    pub counters: Arc<RdmaCounters>,
}

/// The input for building a transport: new sockets, on which both sides have exchanged their ring positions.
pub(crate) struct TransportSetup<'a> {
    pub rings: &'a ConnectionRings,
    pub resources: &'a TransportResources,
    /// The peer has received the outgoing ring up to this position.
    pub send_position: usize,
    pub control: EncryptedStream,
    pub streams: Vec<EncryptedStream>,
}

pub(crate) struct Transport {
    pub sender: Box<dyn TransportSender>,
    pub receiver: Box<dyn TransportReceiver>,
    /// Empty in the worker.
    pub bulk_channels: Vec<Box<dyn BulkChannel>>,
    pub registry: Option<Arc<dyn MemoryRegistry>>,
}

/// If a new transport could recover from `error`, shuts down `control_socket`, which tells both sides to replace the
/// transport, and returns `true`.
#[cold]
pub(crate) fn handle_transport_failure(error: &LinkError, control_socket: &Socket) -> bool {
    if error.is_transport_failure() {
        log::debug!("the link failed: {error}");
        control_socket.shutdown();
    }
    error.is_transport_failure()
}

/// A transport's sockets, and the threads that serve its bulk channels. Dropping it shuts the sockets down and joins
/// the threads, after which nothing in the transport accesses the arena.
pub(crate) struct TransportResources {
    pub control_socket: Socket,
    stream_sockets: Vec<Socket>,
    threads: RefCell<Vec<JoinHandle<()>>>,
    waiter: Arc<LinkWaiter>,
    traffic: Arc<TrafficCounters>,
}

impl TransportResources {
    pub fn new(
        control: &EncryptedStream,
        streams: &[EncryptedStream],
        waiter: Arc<LinkWaiter>,
        traffic: Arc<TrafficCounters>,
    ) -> Self {
        let stream_sockets = streams.iter().map(|stream| stream.socket().clone()).collect();
        Self { control_socket: control.socket().clone(), stream_sockets, threads: RefCell::default(), waiter, traffic }
    }

    /// Serves the bulk requests on `stream` with [`spawn_channel_server`].
    ///
    /// # Safety
    /// All of `arena` stays mapped, and the client may read and write it.
    pub unsafe fn serve_channel(
        &self,
        stream: EncryptedStream,
        arena: &Range<usize>,
        handle_other: impl FnMut(&mut EncryptedStream, &BulkRequest) -> Result<(), LinkError> + Send + 'static,
    ) -> Result<(), LinkError> {
        stream.socket().set_read_timeout(None)?;
        let (control_socket, waiter) = (self.control_socket.clone(), self.waiter.clone());
        let on_error = move |error: LinkError| {
            if !handle_transport_failure(&error, &control_socket) {
                waiter.shutdown_with_error(&error);
            }
        };
        // SAFETY: guaranteed by the caller.
        let thread =
            unsafe { spawn_channel_server(stream, arena.clone(), self.traffic.clone(), on_error, handle_other) }?;
        self.threads.borrow_mut().push(thread);
        Ok(())
    }
}

impl Drop for TransportResources {
    fn drop(&mut self) {
        self.stream_sockets.iter().chain([&self.control_socket]).for_each(Socket::shutdown);
        self.threads.take().into_iter().for_each(|thread| _ = thread.join());
    }
}
