//! Builds each end of a link from a slice and its wake-up sockets.

use std::{
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use outboard_protocol::LinkKind;

use super::layout::{BULK_CHANNEL_COUNT, get_ring_offset};
use crate::{
    bulk::{
        stream::{reject_request, spawn_channel_server},
        transfers::BulkTransfers,
    },
    error::LinkError,
    link::Link,
    os::socket::Socket,
    shm::RingPair,
    side::Side,
};

/// Returns the link, and the rings of its bulk channels.
fn map_rings(slice: &OwnedFd, sockets: Vec<OwnedFd>, side: Side) -> Result<(Link, Vec<RingPair>), LinkError> {
    if sockets.len() != 1 + BULK_CHANNEL_COUNT {
        return Err(LinkError::Malformed("the wrong number of sockets"));
    }
    let map_pair = |(pair_index, socket): (usize, OwnedFd)| {
        let socket = Socket::from_tcp(socket, side)?;
        let [requests, replies] = [0, 1].map(|index| (slice.as_fd(), get_ring_offset(2 * pair_index + index)));
        RingPair::new(socket, requests, replies, side)
    };
    let mut pairs = sockets.into_iter().enumerate().map(map_pair).collect::<Result<Vec<_>, _>>()?;
    Ok((pairs.remove(0).into_link(LinkKind::Ivshmem), pairs))
}

pub(crate) fn start_client_end(
    slice: &OwnedFd,
    sockets: Vec<OwnedFd>,
) -> Result<(Link, Arc<BulkTransfers>), LinkError> {
    let (link, channels) = map_rings(slice, sockets, Side::Client)?;
    let channels = channels.into_iter().map(|channel| Box::new(channel) as _).collect();
    let bulk = BulkTransfers::new(channels, link.waiter.clone());
    Ok((link, bulk))
}

/// # Safety
/// All of `arena` stays mapped, and the client may read and write it.
pub(crate) unsafe fn start_worker_end(
    slice: &OwnedFd,
    sockets: Vec<OwnedFd>,
    arena: Range<usize>,
) -> Result<Link, LinkError> {
    let (link, channels) = map_rings(slice, sockets, Side::Worker)?;
    for channel in channels {
        let waiter = link.waiter.clone();
        let on_error = move |error| waiter.shutdown_with_error(&error);
        // SAFETY: guaranteed by the caller.
        unsafe { spawn_channel_server(channel, arena.clone(), link.traffic.clone(), on_error, reject_request) }?;
    }
    Ok(link)
}
