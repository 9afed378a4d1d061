//! Connects two endpoints over the control channel, and builds each side's transport.

use std::{ops::Range, sync::Arc};

use outboard_protocol::{MessageHeader, decode, encode, rdma::Route};
use serde::{Serialize, de::DeserializeOwned};
use zerocopy::{FromZeros, IntoBytes};

use super::{
    channel::RdmaBulkChannel,
    endpoint::{Endpoint, EndpointInfo},
    error::RdmaUnavailable,
    registration::{RegistrationCache, WorkerRegistrations},
};
use crate::{
    error::LinkError,
    record::EncryptedStream,
    side::Side,
    transport::{Transport, TransportSetup},
};

fn send_message(control: &mut EncryptedStream, message: &impl Serialize) -> Result<(), LinkError> {
    let bytes = encode(message);
    let (header, body) = bytes.split_at(size_of::<MessageHeader>());
    control.writer.send(header).and_then(|()| control.writer.send(body))
}

fn receive_message<T: DeserializeOwned>(control: &mut EncryptedStream) -> Result<T, LinkError> {
    let to_link_error = |_| LinkError::Malformed("an invalid description of its queue pairs");
    let mut header = MessageHeader::new_zeroed();
    control.reader.receive(header.as_mut_bytes())?;
    let mut body = vec![0; header.validate().map_err(to_link_error)?];
    control.reader.receive(&mut body)?;
    decode(&body).map_err(to_link_error)
}

/// Connects `endpoint` to the worker's, and verifies with an RDMA read that the worker is reachable.
pub(crate) fn build_client_transport(setup: TransportSetup, endpoint: Endpoint) -> Result<Transport, RdmaUnavailable> {
    let TransportSetup { mut control, resources, rings, send_position, .. } = setup;
    let control_socket = &resources.control_socket;
    send_message(&mut control, &endpoint.to_info())?;
    let peer = receive_message::<Result<EndpointInfo, String>>(&mut control)?.map_err(RdmaUnavailable::Server)?;
    endpoint.connect(&peer)?;
    let (mut sender, receiver) =
        endpoint.replicator.split(peer.incoming_ring, peer.read_position, send_position, control_socket);
    // Two ports can be compatible and still unable to reach each other. The adapter reports that after its retries.
    sender.fetch_peer_position().map_err(|error| match error {
        LinkError::Verbs(outboard_verbs::Error::Transfer { .. }) => RdmaUnavailable::ProbeFailed,
        other => other.into(),
    })?;
    let cache = Arc::new(RegistrationCache::new(endpoint.device, control, rings.counters.clone()));
    let create_channel = |queue_pair| Box::new(RdmaBulkChannel::new(queue_pair, &cache, control_socket)) as _;
    let bulk_channels = endpoint.bulk_queue_pairs.into_iter().map(create_channel).collect();
    Ok(Transport { sender: Box::new(sender), receiver: Box::new(receiver), bulk_channels, registry: Some(cache) })
}

/// # Safety
/// All of `arena` stays mapped, and the client may read and write it.
pub(crate) unsafe fn build_worker_transport(
    setup: TransportSetup,
    route: &Route,
    arena: &Range<usize>,
) -> Result<Transport, LinkError> {
    let TransportSetup { mut control, resources, rings, send_position, .. } = setup;
    let peer: EndpointInfo = receive_message(&mut control)?;
    let endpoint = Endpoint::new(route, Side::Worker, rings, peer.queue_pair_numbers.len().saturating_sub(1))
        .and_then(|endpoint| endpoint.connect(&peer).map(|()| endpoint));
    send_message(&mut control, &endpoint.as_ref().map(Endpoint::to_info).map_err(LinkError::to_string))?;
    let Endpoint { device, replicator, bulk_queue_pairs, .. } = endpoint?;
    let (sender, receiver) =
        replicator.split(peer.incoming_ring, peer.read_position, send_position, &resources.control_socket);
    let mut registrations = WorkerRegistrations::new(device, bulk_queue_pairs);
    // SAFETY: guaranteed by the caller. The channel server checks each request's range against `arena`.
    unsafe { resources.serve_channel(control, arena, move |stream, request| registrations.handle(stream, request)) }?;
    Ok(Transport { sender: Box::new(sender), receiver: Box::new(receiver), bulk_channels: Vec::new(), registry: None })
}
