//! Owns a connection's current transport, detects its failure and attaches the next one.

use std::{
    io,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::{Arc, atomic::Ordering::Acquire},
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags, ppoll};
use outboard_protocol::LinkKind;

use super::{
    liveness::{DisconnectReason, KeepaliveTimeout, LivenessSocket},
    receiver::{NetworkReceiver, ReceiveQueue},
    sender::{ActiveSender, BufferedSender},
    slot::{SlotState, TransportSlot},
};
use crate::{
    bulk::{channel::BulkChannel, transfers::BulkTransfers},
    error::LinkError,
    limits::RECONNECT_TIMEOUT,
    link::Link,
    os::socket::{Socket, is_ready},
    reconnect_queue::ReconnectQueue,
    record::{EncryptedStream, KeyedSocket},
    ring::Ring,
    side::Side,
    traffic::TrafficCounters,
    transport::{ConnectionRings, Transport, TransportResources, TransportSetup},
    waiter::{LinkWaiter, MessageSource},
};

/// How long each side waits for the peer's ring position when reconnecting. The worker's timeout is shorter, so that it
/// has abandoned an interrupted attempt before the client's next one arrives.
const CLIENT_RESUME_TIMEOUT: Duration = Duration::from_secs(5);
const WORKER_RESUME_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) enum ConnectionEvent {
    /// Either side has ended the connection.
    Closed,
    /// The transport has failed and has been released.
    TransportFailed,
    ReconnectRequested,
    /// The timeout expired, or a signal interrupted the wait.
    Timeout,
}

/// Dropping it ends the connection.
pub(crate) struct ResumableConnection {
    pub rings: ConnectionRings,
    side: Side,
    pub(super) waiter: Arc<LinkWaiter>,
    /// Keeps the waiter's socket connected.
    _waiter_peer: Socket,
    sender: Arc<BufferedSender>,
    receive_queue: Arc<ReceiveQueue>,
    bulk_channels: Vec<Arc<TransportSlot<Box<dyn BulkChannel>>>>,
    pub(super) bulk: Arc<BulkTransfers>,
    traffic: Arc<TrafficCounters>,
    /// `None` while there is no transport.
    resources: Option<TransportResources>,
    /// Can outlive its transport, so that the peer's exit is also detected while reconnecting.
    liveness: Option<LivenessSocket>,
    /// That of the last transport.
    keepalive_timeout: Option<KeepaliveTimeout>,
    /// Set after the first transport has been attached.
    was_connected: bool,
    /// An estimate of when the last transport failed.
    pub(super) failure_time: Instant,
}

impl ResumableConnection {
    /// `bulk_channel_count` is 0 for a worker.
    pub fn new(side: Side, bulk_channel_count: usize) -> io::Result<Self> {
        let (outgoing, incoming) = (Ring::new(None)?, Ring::new(None)?);
        let rings = ConnectionRings { outgoing, incoming, acked_position: Arc::default(), counters: Arc::default() };
        let receive_queue = Arc::new(ReceiveQueue::new(&rings.incoming));
        let [socket, waiter_peer] =
            <[_; 2]>::from(UnixStream::pair()?).map(|end| Socket::new(OwnedFd::from(end), side));
        let waiter = Arc::new(LinkWaiter::new(socket, MessageSource::Network(receive_queue.clone()), side)?);
        let bulk_channels: Vec<_> = (0..bulk_channel_count).map(|_| Arc::new(TransportSlot::new())).collect();
        let boxed_channels = bulk_channels.iter().map(|slot| Box::new(slot.clone()) as _).collect();
        Ok(Self {
            sender: BufferedSender::new(&rings, side, &waiter)?,
            bulk: BulkTransfers::new(boxed_channels, waiter.clone()),
            traffic: TrafficCounters::new(&rings.incoming, &rings.outgoing),
            _waiter_peer: waiter_peer,
            resources: None,
            liveness: None,
            keepalive_timeout: None,
            was_connected: false,
            failure_time: Instant::now(),
            rings,
            side,
            waiter,
            receive_queue,
            bulk_channels,
        })
    }

    pub fn bulk_channel_count(&self) -> usize {
        self.bulk_channels.len()
    }

    /// Whether the liveness socket is connected, which can be the case without a transport.
    pub(super) fn is_peer_reachable(&self) -> bool {
        self.liveness.is_some()
    }

    pub(super) fn create_link(&self, kind: LinkKind, reconnect_queue: ReconnectQueue) -> Link {
        Link {
            kind,
            sender: self.sender.clone(),
            receiver: Box::new(NetworkReceiver { queue: self.receive_queue.clone(), waiter: self.waiter.clone() }),
            waiter: self.waiter.clone(),
            traffic: self.traffic.clone(),
            reconnect_queue,
        }
    }

    /// Attaches the transport that `build_transport` returns. `sockets` holds the control socket, the liveness socket
    /// and then any further streams.
    pub fn attach_transport<E: From<LinkError>>(
        &mut self,
        sockets: Vec<KeyedSocket>,
        build_transport: impl FnOnce(TransportSetup) -> Result<Transport, E>,
    ) -> Result<(), E> {
        let (mut liveness, mut control, streams) = self.configure_sockets(sockets)?;
        let resources = TransportResources::new(&control, &streams, self.waiter.clone(), self.traffic.clone());
        let send_position = self.exchange_positions(&mut control)?;
        let transport = build_transport(TransportSetup {
            rings: &self.rings,
            resources: &resources,
            send_position,
            control,
            streams,
        })?;
        let control_socket = &resources.control_socket;
        control_socket.set_read_timeout(None).map_err(LinkError::from)?;
        liveness.reset_on_drop = true;
        self.keepalive_timeout = Some(liveness.timeout);
        self.liveness = Some(liveness);
        self.bulk.set_registry(transport.registry);
        for (slot, channel) in self.bulk_channels.iter().zip(transport.bulk_channels) {
            slot.set(SlotState::Connected(channel, control_socket.clone()));
        }
        self.receive_queue.attach(transport.receiver, control_socket.clone());
        let sender =
            ActiveSender { reader: self.rings.outgoing.create_reader_at(send_position), sender: transport.sender };
        self.sender.transport.set(SlotState::Connected(sender, control_socket.clone()));
        self.resources = Some(resources);
        if std::mem::replace(&mut self.was_connected, true) {
            self.waiter.interrupt();
            self.sender.start_retransmission(&self.waiter);
        }
        Ok(())
    }

    /// Returns the liveness socket, the control stream and the remaining streams.
    fn configure_sockets(
        &self,
        sockets: Vec<KeyedSocket>,
    ) -> Result<(LivenessSocket, EncryptedStream, Vec<EncryptedStream>), LinkError> {
        let create_stream =
            |(socket, secret)| Ok(EncryptedStream::new(Socket::from_tcp(socket, self.side)?, &secret, self.side));
        let mut sockets = sockets.into_iter();
        let (Some(control), Some((liveness, _))) = (sockets.next(), sockets.next()) else {
            return Err(LinkError::Malformed("too few sockets"));
        };
        let control = create_stream(control)?;
        let timeout = KeepaliveTimeout::choose_next(self.keepalive_timeout, Instant::now());
        let liveness = LivenessSocket::new(Socket::from_tcp(liveness, self.side)?, timeout, self.was_connected)?;
        Ok((liveness, control, sockets.map(create_stream).collect::<Result<_, LinkError>>()?))
    }

    /// Each side sends the number of bytes it has received, after releasing its old transport. Returns the peer's.
    fn exchange_positions(&mut self, control: &mut EncryptedStream) -> Result<usize, LinkError> {
        let timeout = match self.side {
            _ if !self.was_connected => RECONNECT_TIMEOUT,
            Side::Client => CLIENT_RESUME_TIMEOUT,
            Side::Worker => WORKER_RESUME_TIMEOUT,
        };
        control.socket().set_read_timeout(Some(timeout))?;
        let mut peer_position = [0; _];
        if self.side == Side::Worker {
            control.reader.receive(&mut peer_position)?;
            self.release_transport(false);
            self.failure_time = Instant::now();
        }
        control.writer.send(&self.rings.incoming.write_position().to_le_bytes())?;
        if self.side == Side::Client {
            control.reader.receive(&mut peer_position)?;
        }
        let peer_position = usize::from_le_bytes(peer_position);
        let retained = self.rings.acked_position.load(Acquire)..=self.rings.outgoing.write_position();
        retained
            .contains(&peer_position)
            .then_some(peer_position)
            .ok_or(LinkError::Malformed("an invalid ring position"))
    }

    /// Shuts the transport down, and waits until no thread uses it. Its users then block, or fail if `is_closed`.
    fn release_transport(&mut self, is_closed: bool) {
        self.resources = None;
        self.receive_queue.detach(is_closed);
        self.sender.transport.set(SlotState::without_transport(is_closed));
        self.bulk_channels.iter().for_each(|slot| slot.set(SlotState::without_transport(is_closed)));
        self.bulk.set_registry(None);
        self.waiter.interrupt();
    }

    /// Blocks until the connection's state changes, `reconnect_event` is readable or `timeout` expires.
    pub(super) fn wait_for_event(
        &mut self,
        reconnect_event: Option<BorrowedFd>,
        timeout: Option<Duration>,
    ) -> ConnectionEvent {
        let poll_fds = [
            Some(self.waiter.socket().to_close_poll_fd()),
            self.liveness.as_ref().map(|liveness| liveness.socket.to_close_poll_fd()),
            self.resources.as_ref().map(|resources| resources.control_socket.to_close_poll_fd()),
            reconnect_event.map(|event| PollFd::new(event, PollFlags::POLLIN)),
        ];
        let [is_shut_down, is_liveness_closed, has_transport_failed, is_reconnect_requested] =
            poll_optional(poll_fds, timeout);
        let reason = self.liveness.take_if(|_| is_liveness_closed).map(LivenessSocket::into_disconnect_reason);
        let outage = match reason {
            _ if is_shut_down => return ConnectionEvent::Closed,
            Some(DisconnectReason::PeerExited) => return ConnectionEvent::Closed,
            // A client without a transport has already started its timeout. A worker starts it only at this point.
            Some(DisconnectReason::NetworkFailure { outage })
                if self.resources.is_some() || self.side == Side::Worker =>
            {
                outage
            }
            None if has_transport_failed => Duration::ZERO,
            _ if is_reconnect_requested => return ConnectionEvent::ReconnectRequested,
            _ => return ConnectionEvent::Timeout,
        };
        self.failure_time = Instant::now().checked_sub(outage).unwrap_or_else(Instant::now);
        self.release_transport(false);
        ConnectionEvent::TransportFailed
    }
}

/// Polls the entries that are `Some`, and returns whether each is ready. None is ready after a timeout or a signal.
fn poll_optional<const N: usize>(poll_fds: [Option<PollFd>; N], timeout: Option<Duration>) -> [bool; N] {
    let presence = poll_fds.each_ref().map(Option::is_some);
    let mut poll_fds: Vec<_> = poll_fds.into_iter().flatten().collect();
    if ppoll(&mut poll_fds, timeout.map(Into::into), None).is_err() {
        return [false; N];
    }
    let mut readiness = poll_fds.iter().map(is_ready);
    presence.map(|is_present| is_present && readiness.next() == Some(true))
}

impl Drop for ResumableConnection {
    fn drop(&mut self) {
        self.receive_queue.detach(true);
        // Close the liveness socket before the transport, so that the peer sees an orderly close and not a failure.
        if let Some(mut liveness) = self.liveness.take() {
            liveness.reset_on_drop = false;
        }
        self.waiter.shutdown();
        self.release_transport(true);
    }
}
