//! Carries the requests of [`object_sharing`](crate::driver::object_sharing) between workers.
//!
//! An owner exports a socket through the daemon's broker, which gives it only to the workers that may share its memory.

use std::{
    io::Read,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::Arc,
    time::Duration,
};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use outboard_calls::types::BrokerKey;
use outboard_link::{receive_descriptors, send_descriptors};
use zerocopy::IntoBytes;

use crate::{
    daemon::FdBrokerClient,
    driver::object_sharing::{Grant, OBJECT_SHARING, Peers},
    process::spawn_thread,
};

const GRANT_TIMEOUT: Duration = Duration::from_secs(30);

struct BrokeredPeers {
    broker: Arc<FdBrokerClient>,
    /// Each packet is a [`Grant`], with a socket that the owner closes when it has applied that.
    request_socket: OwnedFd,
}

/// Clients' keys are random, so none equals this one.
fn build_key(client: u32) -> BrokerKey {
    let mut key = BrokerKey::default();
    key[..size_of::<u32>()].copy_from_slice(client.as_bytes());
    key
}

impl BrokeredPeers {
    fn send_grant(&self, grant: Grant) -> Option<()> {
        let owner_socket = self.broker.import_fd(build_key(grant.owner_client)).ok()?;
        let (mut own_end, owner_end) = UnixStream::pair().ok()?;
        send_descriptors(owner_socket.as_fd(), grant.as_bytes(), &[owner_end.as_raw_fd()]).ok()?;
        drop(owner_end);
        own_end.set_read_timeout(Some(GRANT_TIMEOUT)).and_then(|()| own_end.read_to_end(&mut Vec::new())).ok().map(drop)
    }
}

impl Peers for BrokeredPeers {
    fn publish_client(&self, client: u32) {
        if !self.request_socket.try_clone().is_ok_and(|fd| self.broker.export_fd(build_key(client), fd).is_ok()) {
            log::warn!("the daemon did not accept driver client {client:#x}, so its IPC handles cannot be opened");
        }
    }

    fn request_grant(&self, grant: Grant) {
        if self.send_grant(grant).is_none() {
            log::debug!("no worker of this tenant granted {grant:x?}");
        }
    }
}

/// Starts a thread that lets the tenant's other workers open this worker's IPC handles.
pub fn serve_grants(broker: Arc<FdBrokerClient>) -> nix::Result<()> {
    let (own_socket, request_socket) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::empty())?;
    let peers = Arc::new(BrokeredPeers { broker, request_socket });
    OBJECT_SHARING.set_peers(peers.clone());
    let clients = OBJECT_SHARING.list_clients();
    spawn_thread("grants", move || {
        clients.into_iter().for_each(|client| peers.publish_client(client));
        let mut grant = Grant::default();
        while let Ok((_, _reply_sockets)) = receive_descriptors(own_socket.as_fd(), grant.as_mut_bytes()) {
            OBJECT_SHARING.apply_grant(grant);
        }
    });
    Ok(())
}
