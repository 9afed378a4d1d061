//! Peer discovery. Addresses from the cluster file and from multicast DNS go to the mesh, which authenticates them.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use outboard_config::fabric::{Medium, derive_node_address};
use outboard_config::{Cidr, Config, Endpoint, Name, Node};
use outboard_dbus::Remote;
use outboard_dbus::fabric::{Link, Peer, Peers};
use outboard_dbus::gateway::PeerStream;
use outboard_dbus::gpu::{Device, GpuProxy};
use outboard_dbus::zbus::Connection;
use outboard_identity::Identity;
use outboard_net::discovery::{self, Links, Service};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;

use crate::event::{Event, EventSender, send_if_changed};
use crate::mesh::{Mesh, MeshInputs, PeerAddress};
use crate::status::Subsystem;

/// Enough for every node on a link to respond at once.
const QUEUE_CAPACITY: usize = 512;

pub struct Discovery {
    /// Where the gateway sends connections from other nodes.
    pub inbound_streams: mpsc::Sender<PeerStream>,
    pub links: watch::Sender<Links>,
    local_peer: watch::Sender<Peer>,
    seeds: watch::Sender<Vec<PeerAddress>>,
    hints: mpsc::Sender<PeerAddress>,
    /// The mesh's channels, until the node has the key and config to start it.
    pending_mesh: Option<(MeshInputs, watch::Sender<Peers>)>,
    responder: Option<(Service, JoinHandle<()>)>,
    events: EventSender,
}

impl Discovery {
    pub fn new(peers: watch::Sender<Peers>, events: EventSender) -> Self {
        let (local_peer, seeds) = (watch::Sender::default(), watch::Sender::default());
        let (hints, hint_receiver) = mpsc::channel(QUEUE_CAPACITY);
        let (inbound_streams, stream_receiver) = mpsc::channel(QUEUE_CAPACITY);
        let inputs = MeshInputs {
            local_peer: local_peer.subscribe(),
            seeds: seeds.subscribe(),
            hints: hint_receiver,
            inbound_streams: stream_receiver,
        };
        let (links, pending_mesh) = (watch::Sender::default(), Some((inputs, peers)));
        Self { inbound_streams, links, local_peer, seeds, hints, pending_mesh, responder: None, events }
    }

    pub fn apply_config(&mut self, identity: &Identity, config: &Config, entry: &Node, local_peer: Peer) -> Result<()> {
        send_if_changed(&self.local_peer, local_peer);
        send_if_changed(&self.seeds, list_seeds(config, entry));
        // Peers connect to the source address of an announcement, so the gateway must listen on every address.
        let uses_multicast = config.fabric.multicast && entry.control_listen_address().ip().is_unspecified();
        let service =
            Service { cluster: config.cluster.name.clone(), node: entry.name.clone(), port: entry.control_port };
        self.set_announced_service(uses_multicast.then_some(service));
        if let Some((inputs, peers)) = self.pending_mesh.take() {
            tokio::spawn(Mesh::new(identity, peers)?.run(inputs));
        }
        Ok(())
    }

    fn set_announced_service(&mut self, service: Option<Service>) {
        if let Some((_, task)) = self.responder.take_if(|(announced, _)| Some(&*announced) != service.as_ref()) {
            task.abort();
            self.events.send_result(Subsystem::Multicast, Ok(()));
        }
        let Some(service) = service.filter(|_| self.responder.is_none()) else { return };
        let (hints, events) = (self.hints.clone(), self.events.clone());
        // Announcements repeat, so a hint may be dropped when the queue is full.
        let on_announcement = move |node, address: SocketAddr| {
            drop(hints.try_send(PeerAddress { address: address.to_string(), node: Some(node) }));
        };
        let responder = discovery::run(service.clone(), self.links.subscribe(), on_announcement);
        let task = tokio::spawn(async move {
            let result = responder.await.map(drop).context("cannot announce this node by multicast DNS");
            events.send_result(Subsystem::Multicast, result);
        });
        self.responder = Some((service, task));
    }
}

/// Returns the gateway of each node in `config` other than `entry`, unless it is on loopback.
pub fn list_peer_endpoints(config: &Config, entry: &Node) -> Vec<(Name, Endpoint)> {
    let peers = config.nodes.iter().filter(|node| node.name != entry.name && !node.host().is_loopback());
    peers.map(|node| (node.name.clone(), node.control_endpoint())).collect()
}

fn list_seeds(config: &Config, entry: &Node) -> Vec<PeerAddress> {
    let nodes = list_peer_endpoints(config, entry).into_iter().map(|(name, endpoint)| (endpoint, Some(name)));
    let endpoints = nodes.chain(config.fabric.seeds.iter().map(|seed| (seed.clone(), None)));
    endpoints.map(|(endpoint, node)| PeerAddress { address: endpoint.to_string(), node }).collect()
}

/// Returns the description of this node that its peers receive.
pub fn describe_local_peer(config: &Config, entry: &Node, links: &[Link], gpus: &[Device]) -> Peer {
    // VMs' tap interfaces change often, and do not lead to this node.
    let links: Vec<_> = links.iter().filter(|link| link.kind != "other").cloned().collect();
    let fabric_addresses = [Medium::Infiniband, Medium::Ethernet]
        .map(|medium| derive_node_address(&config.cluster.name, &entry.name, medium));
    let mut addresses: Vec<Cidr> =
        links.iter().flat_map(|link| &link.addresses).flat_map(|text| text.parse()).collect();
    addresses.retain(|cidr| !matches!(cidr.0.addr(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
    addresses.sort_by_key(|cidr| !fabric_addresses.contains(cidr));
    Peer {
        name: entry.name.to_string(),
        role: entry.role.as_str().to_owned(),
        addresses: addresses.iter().map(|cidr| cidr.0.addr().to_string()).collect(),
        control_port: entry.control_port,
        gpu_port: entry.gpu_port,
        gpus: gpus.to_vec(),
        links,
    }
}

/// Reports this node's GPUs each time `gpu-serverd` connects to the bus or disconnects.
pub async fn watch_gpus(bus: Connection, events: EventSender) -> Result<()> {
    let server: GpuProxy<'_> = Remote::create_proxy(&bus).await?;
    let mut owner_changes = server.inner().receive_owner_changed().await?;
    loop {
        events.send(Event::GpusChanged(server.devices().await.unwrap_or_default()));
        owner_changes.next().await.context("the connection to the system bus closed")?;
    }
}
