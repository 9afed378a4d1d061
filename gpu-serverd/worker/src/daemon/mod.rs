//! The worker's side of the protocol with `gpu-serverd`.

mod fd_broker;
pub mod image_cache;
mod sockets;
pub mod swap_account;
mod tenant;

pub use fd_broker::FdBrokerClient;
pub use sockets::DaemonSockets;
pub use tenant::{DeviceAccount, Reservation, Tenant};
