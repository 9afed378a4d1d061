//! The task that owns all peer connections.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use outboard_config::Name;
use outboard_dbus::fabric::{Peer, Peers};
use outboard_dbus::gateway::{PEER_PROTOCOL, PeerStream};
use outboard_identity::{Identity, Revocations, describe_io_error};
use rustls::ClientConfig;
use tokio::sync::{mpsc, watch};
use tokio::task::{self, AbortHandle, JoinSet};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use super::dial_scheduler::{DialScheduler, PeerAddress};
use super::session::{HANDSHAKE_TIMEOUT, PeerUpdate, Session, SessionId, encode_hello};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// A peer is removed this long after its last frame. Until then it can restart or change address and stay listed.
const PEER_TIMEOUT: Duration = Duration::from_secs(8);
/// The number of a disconnected peer's own addresses that are dialed.
const MAX_REDIAL_ADDRESSES: usize = 4;
/// Both nodes receive each other's announcements, so the one with the higher name delays its dial by this much.
const SECONDARY_DIAL_DELAY_MS: u64 = 300;
const MAX_DIAL_JITTER_MS: u64 = 150;

pub struct MeshInputs {
    /// The description of this node that is sent to peers.
    pub local_peer: watch::Receiver<Peer>,
    pub seeds: watch::Receiver<Vec<PeerAddress>>,
    pub hints: mpsc::Receiver<PeerAddress>,
    pub inbound_streams: mpsc::Receiver<PeerStream>,
}

struct PeerConnection {
    session_id: SessionId,
    connected_at: Instant,
    /// `None` for an inbound connection.
    dialed_address: Option<PeerAddress>,
    task: AbortHandle,
}

pub struct Mesh {
    local_name: Name,
    tls: Arc<ClientConfig>,
    revocations: Revocations,
    hello: watch::Sender<Arc<[u8]>>,
    peers: watch::Sender<Peers>,
    scheduler: DialScheduler,
    connections: HashMap<Name, PeerConnection>,
    /// When each disconnected peer is removed.
    removal_deadlines: HashMap<Name, Instant>,
    handshakes: JoinSet<(Option<PeerAddress>, io::Result<Session>)>,
    sessions: JoinSet<Instant>,
}

impl Mesh {
    /// [`run`](Self::run) keeps `peers` up to date.
    pub fn new(identity: &Identity, peers: watch::Sender<Peers>) -> Result<Self, outboard_identity::Error> {
        let mut tls = Arc::unwrap_or_clone(identity.client_config()?);
        tls.alpn_protocols = vec![PEER_PROTOCOL.to_vec()];
        Ok(Self {
            local_name: identity.peer().name.clone(),
            tls: Arc::new(tls),
            revocations: identity.revocations().clone(),
            hello: watch::Sender::default(),
            peers,
            scheduler: DialScheduler::default(),
            connections: HashMap::new(),
            removal_deadlines: HashMap::new(),
            handshakes: JoinSet::new(),
            sessions: JoinSet::new(),
        })
    }

    pub async fn run(mut self, MeshInputs { mut local_peer, mut seeds, mut hints, mut inbound_streams }: MeshInputs) {
        let (update_sender, mut updates) = mpsc::channel::<PeerUpdate>(16);
        let mut heartbeat = interval(HEARTBEAT_INTERVAL);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.hello.send_replace(encode_hello(&local_peer.borrow_and_update()));
        seeds.mark_changed();
        loop {
            let next_timer = self.process_timers();
            tokio::select! {
                _ = heartbeat.tick() => self.hello.send_modify(|_| ()),
                Ok(()) = local_peer.changed() => drop(self.hello.send_replace(encode_hello(&local_peer.borrow()))),
                Ok(()) = seeds.changed() => self.scheduler.set_seeds(&seeds.borrow(), Instant::now()),
                Some(address) = hints.recv() => self.add_hint(address),
                Some(stream) = inbound_streams.recv() => {
                    let handshake = Session::exchange_hellos(stream.into(), self.hello.borrow().clone());
                    self.handshakes.spawn(async { (None, handshake.await) });
                }
                Some(Ok((address, result))) = self.handshakes.join_next() => {
                    self.on_handshake_complete(address, result, &update_sender);
                }
                Some(PeerUpdate { name, session_id, peer }) = updates.recv() => {
                    // The update may have been queued by a connection that has since been replaced.
                    if self.connections.get(&name).is_some_and(|connection| connection.session_id == session_id) {
                        self.publish_peer(name, peer);
                    }
                }
                // A replaced session is aborted. Its error must match this pattern, or the branch would be disabled.
                Some(result) = self.sessions.join_next_with_id() => if let Ok((task, last_frame_at)) = result {
                    self.on_disconnect(task, last_frame_at);
                },
                () = sleep_until(next_timer) => {}
            }
        }
    }

    fn add_hint(&mut self, address: PeerAddress) {
        let is_secondary = address.node.as_ref().is_some_and(|node| *node < self.local_name);
        let delay_ms = if is_secondary { SECONDARY_DIAL_DELAY_MS } else { 0 } + fastrand::u64(..MAX_DIAL_JITTER_MS);
        self.scheduler.add_hint(address, Instant::now() + Duration::from_millis(delay_ms));
    }

    /// Removes expired peers and starts the dials that are due. Returns when the next timer expires.
    fn process_timers(&mut self) -> Instant {
        let now = Instant::now();
        for (name, _) in self.removal_deadlines.extract_if(|_, deadline| *deadline <= now) {
            log::info!("peer {name} timed out");
            self.peers.send_modify(|peers| drop(peers.remove(&name)));
        }
        let is_connected = |node: &Name| *node == self.local_name || self.connections.contains_key(node);
        let (addresses, next_dial) = self.scheduler.take_due(now, is_connected);
        for address in addresses {
            let (tls, hello) = (self.tls.clone(), self.hello.borrow().clone());
            self.handshakes.spawn(async move {
                let result = Session::dial(&address, tls, hello).await;
                (Some(address), result)
            });
        }
        self.removal_deadlines.values().copied().chain(next_dial).min().unwrap_or(now + HEARTBEAT_INTERVAL)
    }

    fn on_handshake_complete(
        &mut self,
        dialed_address: Option<PeerAddress>,
        result: io::Result<Session>,
        updates: &mpsc::Sender<PeerUpdate>,
    ) {
        if let Some(address) = &dialed_address {
            self.scheduler.record_result(address, result.as_ref().ok().map(|session| &session.name), Instant::now());
        }
        let session = match result {
            Ok(session) if session.name == self.local_name => return,
            Ok(session) => session,
            // Nodes that are off and forged announcements are both expected.
            Err(error) => return log::debug!("no peer at {dialed_address:?}: {}", describe_io_error(&error)),
        };
        let (name, session_id) = (session.name.clone(), session.id);
        // Of two nearly simultaneous connections, both ends must keep the same one. A later connection means that the
        // other end has abandoned the first.
        let wins_tie =
            |old: &PeerConnection| old.connected_at.elapsed() < HANDSHAKE_TIMEOUT && old.session_id < session_id;
        if self.connections.get(&name).is_some_and(wins_tie) {
            return;
        }
        self.removal_deadlines.remove(&name);
        self.publish_peer(name.clone(), session.peer.clone());
        let task = self.sessions.spawn(session.run(self.hello.subscribe(), updates.clone(), self.revocations.clone()));
        let connection = PeerConnection { session_id, connected_at: Instant::now(), dialed_address, task };
        if let Some(replaced) = self.connections.insert(name, connection) {
            replaced.task.abort();
        }
    }

    fn publish_peer(&self, name: Name, peer: Peer) {
        self.peers.send_if_modified(|peers| {
            let previous = peers.insert(name.clone(), Arc::new(peer));
            if previous.is_none() {
                log::info!("peer {name} connected");
            }
            previous.as_ref() != peers.get(&name)
        });
    }

    fn on_disconnect(&mut self, task: task::Id, last_frame_at: Instant) {
        let Some((name, connection)) = self.connections.extract_if(|_, entry| entry.task.id() == task).next() else {
            return;
        };
        self.removal_deadlines.insert(name.clone(), last_frame_at + PEER_TIMEOUT);
        let Some(peer) = self.peers.borrow().get(&name).cloned() else { return };
        let ips = peer.addresses.iter().flat_map(|ip| ip.parse()).take(MAX_REDIAL_ADDRESSES);
        let addresses = ips.map(|ip| SocketAddr::new(ip, peer.control_port).to_string());
        for address in addresses.chain(connection.dialed_address.map(|dialed| dialed.address)) {
            self.add_hint(PeerAddress { address, node: Some(name.clone()) });
        }
    }
}
