//! Passes an authenticated connection from the daemon to the worker that serves it.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
};

use outboard_protocol::{Secret, rdma::Route};
use serde::{Deserialize, Serialize};

use crate::{
    error::LinkError,
    os::descriptor_passing::{receive_descriptors, send_descriptors},
};

pub enum Handoff {
    /// The client's Unix socket.
    Shm(OwnedFd),
    /// The slice, then the wake-up sockets of the message rings and of each bulk channel.
    Ivshmem(OwnedFd, Vec<OwnedFd>),
    /// The control socket and the liveness socket, each with its secret.
    Rdma(Vec<(OwnedFd, Secret)>, Box<Route>),
    /// The control, liveness and message sockets, then those of the bulk channels, each with its secret.
    Tcp(Vec<(OwnedFd, Secret)>),
}

/// A [`Handoff`] without its descriptors. Workers outlive an upgrade of the daemon, so this format cannot change.
#[derive(Serialize, Deserialize)]
enum Packet {
    Shm,
    Ivshmem,
    Rdma(Vec<Secret>, Box<Route>),
    Tcp(Vec<Secret>),
}

impl Handoff {
    /// Sends the handoff as one packet on the Unix socket `socket`.
    pub fn send(self, socket: BorrowedFd) -> Result<(), LinkError> {
        let (packet, descriptors) = match self {
            Self::Shm(socket) => (Packet::Shm, vec![socket]),
            Self::Ivshmem(slice, sockets) => (Packet::Ivshmem, [slice].into_iter().chain(sockets).collect()),
            Self::Rdma(sockets, route) => {
                let (sockets, secrets) = sockets.into_iter().unzip();
                (Packet::Rdma(secrets, route), sockets)
            }
            Self::Tcp(sockets) => {
                let (sockets, secrets) = sockets.into_iter().unzip();
                (Packet::Tcp(secrets), sockets)
            }
        };
        let packet = serde_json::to_vec(&packet).map_err(io::Error::from)?;
        send_descriptors(socket, &packet, &descriptors.iter().map(AsRawFd::as_raw_fd).collect::<Vec<_>>())
    }

    pub fn receive(socket: BorrowedFd) -> Result<Self, LinkError> {
        let mut packet = [0; 4096];
        let (len, mut descriptors) = receive_descriptors(socket, &mut packet)?;
        if descriptors.is_empty() {
            return Err(LinkError::Malformed("a handoff without a descriptor"));
        }
        Ok(match serde_json::from_slice(&packet[..len]).map_err(io::Error::from)? {
            Packet::Shm => Self::Shm(descriptors.remove(0)),
            Packet::Ivshmem => Self::Ivshmem(descriptors.remove(0), descriptors),
            Packet::Rdma(secrets, route) => Self::Rdma(descriptors.into_iter().zip(secrets).collect(), route),
            Packet::Tcp(secrets) => Self::Tcp(descriptors.into_iter().zip(secrets).collect()),
        })
    }
}
