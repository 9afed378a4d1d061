//! Connects to a server over the fastest link that works.

use std::sync::Arc;

use log::Level;
use outboard_protocol::{
    LinkKind,
    handshake::{ClientHello, Library},
    rdma::Route,
};

use super::{negotiation::Negotiation, options::ConnectOptions};
use crate::{
    bulk::{channel::SharedMemoryChannel, transfers::BulkTransfers},
    connect_error::ConnectError,
    ivshmem,
    link::Link,
    os::{mapping::map_arena, spin::CORE_COUNT},
    resume::{self, connection::ResumableConnection},
    shm,
    side::Side,
};

/// The adapter does the copying, so more channels would only take cores from the program.
const MAX_RDMA_CHANNELS: usize = 6;

type Connection = (Link, Arc<BulkTransfers>);

/// Returns the newest CUDA version that the server's driver supports. This does not use a worker.
pub fn query_cuda_version(options: &ConnectOptions) -> Result<i32, ConnectError> {
    options.open_session()?.request(&ClientHello::Version)
}

/// Gets a worker from the server. Unless `options.link` is set, tries shm, ivshmem, RDMA and TCP, in that order.
///
/// # Safety
/// The arena of `options.request.window` is reserved and unused. An NVML connection has no arena.
pub unsafe fn connect(options: &ConnectOptions) -> Result<Connection, ConnectError> {
    let mut negotiation = Negotiation::open(options)?;
    // NVML's few small calls need no arena or bulk channels, and the process's CUDA connection may be using the arena.
    if options.request.library == Library::Nvml {
        return connect_tcp(negotiation, 0);
    }
    let (window, channel_count) = (options.request.window, (*CORE_COUNT * 3 / 4).clamp(2, 12));
    let is_allowed = |kind| options.link.is_none_or(|required| required == kind);
    // Logs `error` if the next kind of link can be tried, and returns it otherwise.
    let fall_back = |error, level| {
        match error {
            _ if options.link.is_some() => return Err(error),
            ConnectError::NotLocal(_) | ConnectError::IvshmemUnavailable(_) => log::log!(level, "{error}"),
            ConnectError::RdmaUnavailable(_) => log::log!(level, "using TCP, since {error}"),
            _ => return Err(error),
        }
        Ok(())
    };

    if is_allowed(LinkKind::Shm) {
        match negotiation.connect_local_socket() {
            Ok(socket) => {
                negotiation.start_shm()?;
                // SAFETY: guaranteed by the caller.
                let link = unsafe { shm::start_client_end(socket.into(), window) }?;
                let channels = (0..channel_count).map(|_| Box::new(SharedMemoryChannel) as _).collect();
                let bulk = BulkTransfers::new(channels, link.waiter.clone());
                return Ok((link, bulk));
            }
            Err(error) => fall_back(ConnectError::NotLocal(error), Level::Debug)?,
        }
    }
    // SAFETY: guaranteed by the caller.
    unsafe { map_arena(window, None) }.map_err(ConnectError::ArenaMapping)?;
    if is_allowed(LinkKind::Ivshmem) {
        match negotiation.request_ivshmem() {
            Ok(slice) => return Ok(ivshmem::link::start_client_end(&slice, negotiation.start_ivshmem()?)?),
            Err(error) => fall_back(error, Level::Info)?,
        }
    }
    if is_allowed(LinkKind::Rdma) {
        match negotiation.request_rdma() {
            Ok(route) => match connect_rdma(negotiation, &route, channel_count.min(MAX_RDMA_CHANNELS)) {
                Ok(connection) => return Ok(connection),
                // The socket may already have been passed to a worker, so TCP needs a new session.
                Err(error) => negotiation = fall_back(error, Level::Warn).and_then(|()| Negotiation::open(options))?,
            },
            Err(error) => fall_back(error, Level::Warn)?,
        }
    }
    connect_tcp(negotiation, channel_count)
}

fn connect_rdma(negotiation: Negotiation, route: &Route, channel_count: usize) -> Result<Connection, ConnectError> {
    let mut connection = ResumableConnection::new(Side::Client, channel_count)?;
    match negotiation.start_rdma(&mut connection, route) {
        Ok(reconnect_info) => Ok(resume::client::start_client_end(connection, LinkKind::Rdma, reconnect_info)?),
        Err(ConnectError::Link(cause)) => Err(ConnectError::from_rdma_error(cause)),
        Err(error) => Err(error),
    }
}

fn connect_tcp(negotiation: Negotiation, channel_count: usize) -> Result<Connection, ConnectError> {
    let mut connection = ResumableConnection::new(Side::Client, channel_count)?;
    let reconnect_info = negotiation.start_tcp(&mut connection)?;
    Ok(resume::client::start_client_end(connection, LinkKind::Tcp, reconnect_info)?)
}
