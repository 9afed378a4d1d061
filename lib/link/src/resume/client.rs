//! The client's monitor thread, which replaces a failed transport.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use outboard_protocol::LinkKind;

use super::connection::{ConnectionEvent, ResumableConnection};
use crate::{
    bulk::transfers::BulkTransfers, connect_error::ConnectError, limits::RECONNECT_TIMEOUT, link::Link,
    os::thread::spawn_thread, reconnect_queue::ReconnectQueue,
};

/// The delay before each attempt. The first gives the liveness socket of a worker that has exited time to close.
const RECONNECT_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(10))
    .with_max_delay(Duration::from_millis(250))
    .without_max_times();
/// If RDMA fails again within this time of resuming, while TCP works, the fabric passes probes but not data. The link
/// then falls back to TCP.
const RDMA_FLAP_WINDOW: Duration = Duration::from_secs(60);

pub(crate) trait Reconnect: Send + 'static {
    /// The server's address, for log messages.
    fn describe_server(&self) -> String;

    /// Attaches a new transport to `connection` and returns its kind, which is TCP unless `preferred_kind` is RDMA and
    /// RDMA works. Returns `None` if the server reports that the worker has exited.
    fn reconnect(
        &mut self,
        connection: &mut ResumableConnection,
        preferred_kind: LinkKind,
    ) -> Result<Option<LinkKind>, ConnectError>;
}

/// Starts the monitor thread for `connection`, which must already have a transport of `initial_kind`.
pub(crate) fn start_client_end(
    mut connection: ResumableConnection,
    initial_kind: LinkKind,
    mut reconnector: impl Reconnect,
) -> io::Result<(Link, Arc<BulkTransfers>)> {
    let (link, bulk) = (connection.create_link(initial_kind, ReconnectQueue::default()), connection.bulk.clone());
    let mut rdma_resume_time: Option<Instant> = None;
    spawn_thread("outboard-link", move || {
        loop {
            match connection.wait_for_event(None, None) {
                ConnectionEvent::Closed => return,
                ConnectionEvent::TransportFailed => {}
                ConnectionEvent::ReconnectRequested | ConnectionEvent::Timeout => continue,
            }
            let is_flapping = rdma_resume_time.is_some_and(|time| time.elapsed() < RDMA_FLAP_WINDOW);
            let Some(kind) = reconnect_with_backoff(&mut connection, &mut reconnector, initial_kind, is_flapping)
            else {
                return;
            };
            rdma_resume_time = (kind == LinkKind::Rdma).then(Instant::now);
            let (server, seconds) = (reconnector.describe_server(), connection.failure_time.elapsed().as_secs_f64());
            log::warn!("the link to {server} failed, and resumed over {kind} after {seconds:.1} s");
        }
    })?;
    Ok((link, bulk))
}

/// Retries until a new transport is attached, and returns its kind. Returns `None` if the connection has ended.
fn reconnect_with_backoff(
    connection: &mut ResumableConnection,
    reconnector: &mut impl Reconnect,
    initial_kind: LinkKind,
    is_flapping: bool,
) -> Option<LinkKind> {
    for delay in RECONNECT_BACKOFF.build() {
        if let ConnectionEvent::Closed = connection.wait_for_event(None, Some(delay)) {
            break;
        }
        let is_last_attempt = connection.failure_time.elapsed() > RECONNECT_TIMEOUT;
        let preferred_kind = if is_flapping && connection.is_peer_reachable() { LinkKind::Tcp } else { initial_kind };
        let close_reason = match reconnector.reconnect(connection, preferred_kind) {
            Ok(Some(kind)) => return Some(kind),
            Ok(None) => "the link failed, and the server no longer has this program's worker".into(),
            Err(error) if is_last_attempt => {
                format!("the link failed and did not reconnect within {RECONNECT_TIMEOUT:?} ({error})")
            }
            Err(error) => {
                log::debug!("cannot reconnect yet: {error}");
                continue;
            }
        };
        connection.waiter.set_close_reason(close_reason);
        break;
    }
    None
}
