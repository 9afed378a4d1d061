//! Transfers messages and bulk data between a client and its worker, over shared memory, RDMA or encrypted TCP.
//!
//! The client gets its end of a link from [`connect`], and the worker from [`Handoff::attach`]. Callers do not depend
//! on the kind of link, except that [`LinkKind::shares_memory`] tells whether both ends map the same arena.

mod attach;
mod bulk;
mod client;
mod connect_error;
mod error;
mod handoff;
pub mod ivshmem;
mod limits;
mod link;
mod message;
mod os;
pub mod rdma;
mod rdma_counters;
mod reconnect_queue;
mod record;
mod resume;
mod ring;
pub mod settings;
mod shm;
mod side;
mod tcp;
#[cfg(test)]
mod tests;
mod traffic;
mod transport;
mod waiter;

pub use bulk::{
    range::{Direction, TransferRange},
    transfers::{BulkTransfers, TransferHandle, TransferObserver},
};
pub use client::{
    connect::{connect, query_cuda_version},
    options::ConnectOptions,
    tls_session::{TlsSession, resolve_address},
};
pub use connect_error::ConnectError;
pub use error::LinkError;
pub use handoff::Handoff;
pub use limits::{MAX_MESSAGE_BYTES, RECONNECT_TIMEOUT};
pub use link::Link;
pub use message::{FlushMode, MessageBuffer, MessageReceiver, MessageSender, new_message_buffer};
pub use os::{
    descriptor_passing::{receive_descriptors, send_descriptors},
    fork,
    guarded_fd::GuardedFd,
    mapping::reserve_address_range,
    spin::{PollBackoff, SpinWait},
    thread::spawn_thread,
};
pub use outboard_protocol::{AddressWindow, LinkKind};
pub use rdma_counters::{Counter, RdmaCounters};
pub use reconnect_queue::ReconnectQueue;
pub use traffic::TrafficCounters;
pub use waiter::LinkWaiter;
