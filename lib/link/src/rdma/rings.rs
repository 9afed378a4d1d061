//! Ring replication over RDMA. Each side writes its ring's new bytes to the same offset in the peer's ring, with one
//! work request whose immediate value is their length. The receive completion with that value notifies the peer.

use std::{
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{
            AtomicU8,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    time::Duration,
};

use outboard_verbs::{Access, CompletionQueue, Device, MemoryRegion, Operation, Path, QueuePair, WorkRequest};
use serde::{Deserialize, Serialize};

use super::completion::wait_for_completion;
use crate::{
    error::LinkError,
    os::{fork::CloseOnFork, mapping::Mapping, socket::Socket},
    ring::{CAPACITY, RingWriter},
    transport::{ConnectionRings, TransportReceiver, TransportSender},
};

const SEND_QUEUE_DEPTH: u16 = 256;
/// One write in this many requests a completion.
const SIGNAL_INTERVAL: u64 = 64;
const RECEIVE_QUEUE_DEPTH: u16 = 4096;
const RECEIVE_BATCH_SIZE: usize = 32;
/// A reader publishes its position in these units as a single byte, so that the adapter cannot read a torn value.
const POSITION_UNIT_BYTES: usize = 64 << 10;
/// The offset in the position page of the position that this side publishes.
const LOCAL_POSITION_OFFSET: usize = 0;
/// The offset in the position page where a read of the peer's position is stored.
const PEER_POSITION_OFFSET: usize = 128;

/// An address in one side's registered memory, and the key with which the other side accesses it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct RemoteMemory {
    address: usize,
    key: u32,
}

/// The field order is the drop order: the queue pair, then the regions, then the memory.
pub(super) struct RingReplicator {
    _device_guard: CloseOnFork,
    queue_pair: QueuePair,
    outgoing_region: MemoryRegion,
    incoming_region: MemoryRegion,
    position_region: MemoryRegion,
    rings: ConnectionRings,
    position_page: Mapping,
}

impl RingReplicator {
    pub fn new(device: &Arc<Device>, path: &Path, rings: &ConnectionRings) -> Result<Self, LinkError> {
        let (rings, position_page) = (rings.clone(), Mapping::new(4096, None)?);
        let send_completions = CompletionQueue::new(device, SEND_QUEUE_DEPTH)?;
        let receive_completions = CompletionQueue::new(device, RECEIVE_QUEUE_DEPTH - 1)?;
        let queue_pair =
            QueuePair::new(send_completions, SEND_QUEUE_DEPTH, receive_completions, RECEIVE_QUEUE_DEPTH - 1)?;
        queue_pair.bind_to_port(path, true)?;
        // Queue sizes are powers of two, and some adapters keep one entry free, so one more batch would double them.
        for _ in 1..usize::from(RECEIVE_QUEUE_DEPTH) / RECEIVE_BATCH_SIZE {
            queue_pair.post_receives::<RECEIVE_BATCH_SIZE>()?;
        }
        // SAFETY: the memory outlives its regions. The ring reader validates its input, and no region has a ring header.
        let replicator = unsafe {
            Self {
                outgoing_region: device.register(rings.outgoing.data_addresses(), Access::LocalRead)?,
                incoming_region: device.register(rings.incoming.data_addresses(), Access::RemoteWrite)?,
                position_region: device.register(position_page.addresses(), Access::RemoteRead)?,
                _device_guard: CloseOnFork::new(device.descriptor()),
                queue_pair,
                rings,
                position_page,
            }
        };
        replicator.publish_read_position(replicator.rings.incoming.read_position());
        Ok(replicator)
    }

    pub fn queue_pair(&self) -> &QueuePair {
        &self.queue_pair
    }

    pub fn incoming_ring_memory(&self) -> RemoteMemory {
        RemoteMemory { address: self.incoming_region.start(), key: self.incoming_region.remote_key() }
    }

    /// The byte in which this side publishes its position in the incoming ring.
    pub fn read_position_memory(&self) -> RemoteMemory {
        let region = &self.position_region;
        RemoteMemory { address: region.start() + LOCAL_POSITION_OFFSET, key: region.remote_key() }
    }

    fn get_position_byte(&self, offset: usize) -> &AtomicU8 {
        // SAFETY: both offsets are inside the page, and any byte value is valid.
        unsafe { self.position_page.start().add(offset).cast().as_ref() }
    }

    fn publish_read_position(&self, position: usize) {
        self.get_position_byte(LOCAL_POSITION_OFFSET).store(to_position_byte(position), Release);
    }

    /// Splits into the transport's two halves. The peer has received the outgoing ring up to `send_position`.
    pub fn split(
        self,
        peer_ring: RemoteMemory,
        peer_position: RemoteMemory,
        send_position: usize,
        control_socket: &Socket,
    ) -> (RdmaSender, RdmaReceiver) {
        let replicator = Arc::new(self);
        let receiver = RdmaReceiver { replicator: replicator.clone(), consumed_receives: 0, message_count: 0 };
        let sender = RdmaSender {
            replicator,
            peer_ring,
            peer_position,
            last_posted_id: 0,
            last_completed_id: 0,
            send_position,
            control_socket: control_socket.clone(),
        };
        (sender, receiver)
    }
}

/// Converts `position` to units of [`POSITION_UNIT_BYTES`], modulo 256.
fn to_position_byte(position: usize) -> u8 {
    (position / POSITION_UNIT_BYTES).to_le_bytes()[0]
}

pub(super) struct RdmaSender {
    replicator: Arc<RingReplicator>,
    peer_ring: RemoteMemory,
    peer_position: RemoteMemory,
    last_posted_id: u64,
    last_completed_id: u64,
    send_position: usize,
    control_socket: Socket,
}

impl RdmaSender {
    fn wait_for_send(&mut self) -> Result<(), LinkError> {
        self.last_completed_id =
            wait_for_completion(&self.replicator.queue_pair.send_completions, &self.control_socket)?;
        Ok(())
    }

    /// Completions are polled only when the send queue is full, by which time most of them are available.
    fn allocate_request_id(&mut self) -> Result<u64, LinkError> {
        if self.last_posted_id - self.last_completed_id == u64::from(SEND_QUEUE_DEPTH) {
            self.wait_for_send()?;
        }
        self.last_posted_id += 1;
        Ok(self.last_posted_id)
    }

    /// Reads the peer's position byte. The peer's adapter responds, so this works even if its process is stopped.
    pub fn fetch_peer_position(&mut self) -> Result<u8, LinkError> {
        let (id, replicator) = (self.allocate_request_id()?, &self.replicator);
        let destination = replicator.position_region.start() + PEER_POSITION_OFFSET;
        let request = WorkRequest {
            operation: Operation::Read,
            region: Some(&replicator.position_region),
            local_range: destination..destination + 1,
            remote_address: self.peer_position.address,
            remote_key: self.peer_position.key,
            completion_id: Some(id),
        };
        // SAFETY: the byte is in the region, and has no other use.
        unsafe { replicator.queue_pair.post_send(request) }?;
        replicator.rings.counters.ring_reads.add(1);
        while self.last_completed_id < id {
            self.wait_for_send()?;
        }
        Ok(self.replicator.get_position_byte(PEER_POSITION_OFFSET).load(Acquire))
    }
}

impl TransportSender for RdmaSender {
    fn max_segment_len(&self) -> usize {
        CAPACITY
    }

    fn send_segment(&mut self, segment: &[u8]) -> Result<(), LinkError> {
        let (id, start) = (self.allocate_request_id()?, segment.as_ptr() as usize);
        let len = u32::try_from(segment.len()).map_err(|_| LinkError::Oversized(segment.len()))?;
        let request = WorkRequest {
            operation: Operation::WriteWithImmediate(len),
            region: Some(&self.replicator.outgoing_region),
            local_range: start..start + segment.len(),
            remote_address: self.peer_ring.address.wrapping_add(self.send_position % CAPACITY),
            remote_key: self.peer_ring.key,
            completion_id: id.is_multiple_of(SIGNAL_INTERVAL).then_some(id),
        };
        // SAFETY: the segment is in the outgoing ring, whose writer does not reuse it until the peer acknowledges it.
        unsafe { self.replicator.queue_pair.post_send(request) }?;
        self.send_position += segment.len();
        self.replicator.rings.counters.ring_writes.add(1);
        Ok(())
    }

    fn wait_for_ack(&mut self) -> Result<(), LinkError> {
        let previous = self.replicator.rings.acked_position.load(Relaxed) / POSITION_UNIT_BYTES * POSITION_UNIT_BYTES;
        let advance = self.fetch_peer_position()?.wrapping_sub(to_position_byte(previous));
        let position = previous + usize::from(advance) * POSITION_UNIT_BYTES;
        if position > self.send_position {
            return Err(LinkError::Malformed("an invalid ring position"));
        }
        self.replicator.rings.acked_position.fetch_max(position, Release);
        if advance == 0 { self.control_socket.check_connected(Some(Duration::from_micros(200))) } else { Ok(()) }
    }
}

/// Advances the incoming ring's write position for each receive completion. The adapter has already written the bytes.
pub(super) struct RdmaReceiver {
    replicator: Arc<RingReplicator>,
    /// Receive requests that have completed and have not been posted again.
    consumed_receives: usize,
    message_count: usize,
}

impl TransportReceiver for RdmaReceiver {
    fn poll_receive(&mut self, ring: &mut RingWriter) -> Result<bool, LinkError> {
        let mut append_result = Ok(());
        let poll_result = self.replicator.queue_pair.receive_completions.poll(|completion| {
            if append_result.is_ok() {
                append_result = ring.append_segment(completion.immediate as usize, |_| Ok(()));
            }
        });
        let count = append_result.and(poll_result.map_err(LinkError::from))?;
        if count > 0 {
            self.replicator.rings.counters.ring_arrivals.add(count);
            self.consumed_receives += count;
            if self.consumed_receives >= RECEIVE_BATCH_SIZE {
                self.consumed_receives -= RECEIVE_BATCH_SIZE;
                self.replicator.queue_pair.post_receives::<RECEIVE_BATCH_SIZE>()?;
            }
        }
        Ok(count > 0)
    }

    fn acknowledge(&mut self, position: usize, ring: &mut RingWriter) -> Result<(), LinkError> {
        self.replicator.publish_read_position(position);
        // A reader with a long backlog must still replenish the receive queue, or the peer's adapter would stall.
        self.message_count += 1;
        if self.message_count.is_multiple_of(8) {
            while self.poll_receive(ring)? {}
        }
        Ok(())
    }

    fn arm_notification(&mut self) -> Result<Box<dyn AsFd>, LinkError> {
        let queue = &self.replicator.queue_pair.receive_completions;
        queue.arm()?;
        Ok(Box::new(queue.clone()))
    }
}
