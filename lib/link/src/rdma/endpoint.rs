//! One side's device and queue pairs.

use std::sync::{Arc, OnceLock};

use outboard_protocol::{Secret, handshake::MAX_EXTRA_SOCKETS, rdma::Route};
use outboard_verbs::{CompletionQueue, Device, DeviceList, Path, QueuePair};
use serde::{Deserialize, Serialize};

use super::{
    channel::SEND_QUEUE_DEPTH,
    rings::{RemoteMemory, RingReplicator},
    route::get_device_and_path,
};
use crate::{error::LinkError, side::Side, transport::ConnectionRings};

static PRELOADED_DEVICES: OnceLock<DeviceList> = OnceLock::new();

/// Loads libibverbs and the adapters' providers. A worker calls this before its sandbox prevents loading them.
pub fn preload_providers() {
    if let Ok(devices) = DeviceList::load() {
        PRELOADED_DEVICES.get_or_init(|| devices);
    }
}

/// What the peer needs to connect to an [`Endpoint`].
#[derive(Serialize, Deserialize)]
pub(super) struct EndpointInfo {
    /// The number of the rings' queue pair, then those of the bulk channels.
    #[serde(rename = "pairs")]
    pub queue_pair_numbers: Vec<u32>,
    #[serde(rename = "sequence")]
    initial_sequence_number: u32,
    #[serde(rename = "ring")]
    pub incoming_ring: RemoteMemory,
    #[serde(rename = "progress")]
    pub read_position: RemoteMemory,
}

pub(crate) struct Endpoint {
    pub(super) device: Arc<Device>,
    path: Path,
    /// Random, so that another host on the fabric cannot guess it and inject packets.
    initial_sequence_number: u32,
    pub(super) replicator: RingReplicator,
    pub(super) bulk_queue_pairs: Vec<QueuePair>,
}

impl Endpoint {
    pub fn new(route: &Route, side: Side, rings: &ConnectionRings, channel_count: usize) -> Result<Self, LinkError> {
        let (device_name, path) = get_device_and_path(route, side);
        let device = match PRELOADED_DEVICES.get().filter(|devices| devices.names().any(|name| name == device_name)) {
            Some(devices) => devices.open(device_name)?,
            None => DeviceList::load()?.open(device_name)?,
        };
        let create_queue_pair = |_| {
            let completions = CompletionQueue::new(&device, SEND_QUEUE_DEPTH + 1)?;
            let queue_pair = QueuePair::new(completions.clone(), SEND_QUEUE_DEPTH, completions, 1)?;
            queue_pair.bind_to_port(&path, side == Side::Worker).map(|()| queue_pair)
        };
        let bulk_queue_pairs =
            (0..channel_count.min(MAX_EXTRA_SOCKETS)).map(create_queue_pair).collect::<Result<_, _>>()?;
        // Packet sequence numbers have 24 bits.
        let initial_sequence_number = u32::from_le_bytes(Secret::random().as_bytes().as_chunks().0[0]) >> 8;
        let replicator = RingReplicator::new(&device, &path, rings)?;
        Ok(Self { device, path, initial_sequence_number, replicator, bulk_queue_pairs })
    }

    fn queue_pairs(&self) -> impl Iterator<Item = &QueuePair> {
        [self.replicator.queue_pair()].into_iter().chain(&self.bulk_queue_pairs)
    }

    pub(super) fn to_info(&self) -> EndpointInfo {
        EndpointInfo {
            queue_pair_numbers: self.queue_pairs().map(QueuePair::number).collect(),
            initial_sequence_number: self.initial_sequence_number,
            incoming_ring: self.replicator.incoming_ring_memory(),
            read_position: self.replicator.read_position_memory(),
        }
    }

    pub(super) fn connect(&self, peer: &EndpointInfo) -> Result<(), LinkError> {
        if peer.queue_pair_numbers.len() != 1 + self.bulk_queue_pairs.len() {
            return Err(LinkError::Malformed("the wrong number of queue pairs"));
        }
        for (queue_pair, &peer_number) in self.queue_pairs().zip(&peer.queue_pair_numbers) {
            queue_pair.connect(&self.path, peer_number, self.initial_sequence_number, peer.initial_sequence_number)?;
        }
        Ok(())
    }
}
