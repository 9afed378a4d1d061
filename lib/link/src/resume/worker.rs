//! The worker's monitor thread, which attaches new transports, and ends the connection if the client does not reconnect.

use std::{ops::Range, time::Duration};

use outboard_protocol::LinkKind;

use super::connection::{ConnectionEvent, ResumableConnection};
use crate::{
    error::LinkError, handoff::Handoff, limits::RECONNECT_TIMEOUT, link::Link, os::thread::spawn_thread, rdma,
    reconnect_queue::ReconnectQueue, side::Side, tcp,
};

/// Added to the worker's timeout, so that the client's last attempt can arrive.
const RECONNECT_MARGIN: Duration = Duration::from_secs(2);

/// Starts the worker's end of a TCP or RDMA link.
///
/// # Safety
/// All of `arena` stays mapped, and the client may read and write it.
pub(crate) unsafe fn start_worker_end(handoff: Handoff, arena: Range<usize>) -> Result<Link, LinkError> {
    // SAFETY: guaranteed by the caller.
    let attach = move |connection: &mut ResumableConnection, handoff| unsafe {
        match handoff {
            Handoff::Tcp(sockets) => connection
                .attach_transport(sockets, |setup| tcp::build_worker_transport(setup, &arena))
                .map(|()| LinkKind::Tcp),
            Handoff::Rdma(sockets, route) => connection
                .attach_transport(sockets, |setup| rdma::setup::build_worker_transport(setup, &route, &arena))
                .map(|()| LinkKind::Rdma),
            _ => Err(LinkError::Malformed("a link that cannot resume")),
        }
    };
    let mut connection = ResumableConnection::new(Side::Worker, 0)?;
    let kind = attach(&mut connection, handoff)?;
    let queue = ReconnectQueue::create()?;
    let link = connection.create_link(kind, queue.clone());
    spawn_thread("link", move || monitor_connection(connection, &queue, attach))?;
    Ok(link)
}

fn monitor_connection(
    mut connection: ResumableConnection,
    queue: &ReconnectQueue,
    attach: impl Fn(&mut ResumableConnection, Handoff) -> Result<LinkKind, LinkError>,
) {
    loop {
        // While the client is reachable it may only be stopped, for example in a debugger, so there is no timeout.
        let timeout = (!connection.is_peer_reachable())
            .then(|| (RECONNECT_TIMEOUT + RECONNECT_MARGIN).saturating_sub(connection.failure_time.elapsed()));
        match connection.wait_for_event(queue.event(), timeout) {
            ConnectionEvent::Closed => return,
            ConnectionEvent::ReconnectRequested => {
                if let Some(Err(error)) = queue.take().map(|handoff| attach(&mut connection, handoff)) {
                    log::info!("the client could not resume: {error}");
                }
            }
            ConnectionEvent::Timeout if timeout == Some(Duration::ZERO) => {
                return log::warn!("ending the connection: the client did not reconnect within {RECONNECT_TIMEOUT:?}");
            }
            ConnectionEvent::TransportFailed | ConnectionEvent::Timeout => {}
        }
    }
}
