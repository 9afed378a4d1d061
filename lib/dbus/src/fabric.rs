//! `org.outboard.Fabric1`: a node's network, its fabric ports and its peers.

use std::collections::BTreeMap;
use std::sync::Arc;

use outboard_types::Name;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use zbus::object_server::SignalEmitter;
use zbus::{Connection, Type, fdo, interface};

use crate::gpu::Device;
use crate::introspection::{describe_interface, replace_introspection};
use crate::remote::Remote;
use crate::service::{Reply, send_request};

pub const NAME: &str = "org.outboard.Fabric1";
pub const PATH: &str = "/org/outboard/Fabric1";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Link {
    pub name: String,
    /// `ethernet`, `infiniband`, `bond`, `vlan` or `other`.
    pub kind: String,
    /// Its MAC address or port GUID.
    #[serde(rename = "hardware")]
    pub hardware_address: String,
    /// `up`, `no-carrier` or `down`.
    pub state: String,
    pub mtu: u32,
    pub addresses: Vec<String>,
}

/// A port that could carry the fabric. Fields that do not apply are empty or 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Port {
    pub name: String,
    /// `infiniband` or `ethernet`.
    pub medium: String,
    /// Its MAC address or port GUID.
    #[serde(rename = "hardware")]
    pub hardware_address: String,
    /// `active`, `standby` if a better port carries the fabric, `no-subnet-manager` or `no-link`.
    pub state: String,
    /// In Mb/s.
    pub speed: u32,
    pub rdma_device: String,
    pub pci: String,
    pub driver: String,
    pub max_vfs: u32,
    pub vfs: Vec<Vf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Vf {
    pub pci: String,
    pub driver: String,
    /// Whether a VM or the host uses it.
    pub in_use: bool,
    /// The VM that it is assigned to.
    pub vm: String,
    #[serde(rename = "hardware")]
    pub hardware_address: String,
}

/// Another node, as it describes itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
#[serde(default)]
pub struct Peer {
    pub name: String,
    pub role: String,
    /// Its IP addresses, with the one on the fabric first and without link-local ones.
    pub addresses: Vec<String>,
    pub control_port: u16,
    pub gpu_port: u16,
    pub gpus: Vec<Device>,
    pub links: Vec<Link>,
}

pub type Peers = BTreeMap<Name, Arc<Peer>>;

/// A method call for the daemon to handle.
pub enum Request {
    GetPorts(Reply<Vec<Port>>),
    Diagnose(Reply<Vec<String>>),
    ProbeGpu { server: String, gpu: String, reply: Reply<String> },
}

#[derive(Clone)]
pub struct Fabric {
    pub links: watch::Receiver<Vec<Link>>,
    pub peers: watch::Receiver<Peers>,
    pub requests: mpsc::Sender<Request>,
}

#[interface(
    name = "org.outboard.Fabric1",
    proxy(default_service = "org.outboard.Fabric1", default_path = "/org/outboard/Fabric1")
)]
impl Fabric {
    /// Each port that could carry the fabric: name, medium, MAC or GUID, state, Mb/s, RDMA device, PCI address, driver,
    /// maximum VF count, and for each VF its PCI address, driver, use, VM and MAC or GUID.
    pub async fn get_ports(&self) -> fdo::Result<Vec<Port>> {
        send_request("noded", &self.requests, Request::GetPorts).await
    }

    /// The fabric's problems, each with its remedy.
    pub async fn diagnose(&self) -> fdo::Result<Vec<String>> {
        send_request("noded", &self.requests, Request::Diagnose).await
    }

    /// Runs a short CUDA program from this VM host on one GPU of a server, and returns its measurements as JSON.
    pub async fn probe_gpu(&self, server: String, gpu: String) -> fdo::Result<String> {
        send_request("noded", &self.requests, |reply| Request::ProbeGpu { server, gpu, reply }).await
    }

    /// Each verified peer that is alive: name, role, addresses, gateway port, GPU port, GPUs and links.
    pub fn get_peers(&self) -> Vec<Peer> {
        self.peers.borrow().values().map(|peer| Peer::clone(peer)).collect()
    }

    /// A peer has been verified, and is now an object.
    #[zbus(signal)]
    pub async fn peer_added(emitter: &SignalEmitter<'_>, name: &str) -> zbus::Result<()>;

    /// A peer has stopped responding.
    #[zbus(signal)]
    pub async fn peer_removed(emitter: &SignalEmitter<'_>, name: &str) -> zbus::Result<()>;

    /// Each interface: name, kind, MAC or GUID, state, MTU and addresses.
    #[zbus(property)]
    pub fn links(&self) -> Vec<Link> {
        self.links.borrow().clone()
    }
}

/// Returns the peers of the node that `bus` is connected to.
pub async fn fetch_peers(bus: &Connection) -> zbus::Result<Vec<Peer>> {
    Remote::create_proxy::<FabricProxy<'_>>(bus).await?.get_peers().await
}

struct PeerObject(Arc<Peer>);

#[interface(name = "org.outboard.Peer1")]
impl PeerObject {
    #[zbus(property(emits_changed_signal = "const"))]
    fn name(&self) -> String {
        self.0.name.clone()
    }

    #[zbus(property)]
    fn role(&self) -> String {
        self.0.role.clone()
    }

    /// Its IP addresses, with the one on the fabric first.
    #[zbus(property)]
    fn addresses(&self) -> Vec<String> {
        self.0.addresses.clone()
    }

    #[zbus(property)]
    fn control_port(&self) -> u16 {
        self.0.control_port
    }

    #[zbus(property)]
    fn gpu_port(&self) -> u16 {
        self.0.gpu_port
    }

    /// Each GPU: name, UUID and bytes of memory.
    #[zbus(property)]
    fn gpus(&self) -> Vec<Device> {
        self.0.gpus.clone()
    }

    /// Each interface: name, kind, MAC or GUID, state, MTU and addresses.
    #[zbus(property)]
    fn links(&self) -> Vec<Link> {
        self.0.links.clone()
    }
}

/// An object path cannot contain a dash, and a name cannot contain an underscore.
fn to_path_segment(peer: &Peer) -> String {
    peer.name.replace('-', "_")
}

/// Maintains an object on `bus` for each of `fabric`'s peers.
pub async fn publish_peers(bus: Connection, fabric: Fabric) -> zbus::Result<()> {
    let (objects, emitter) = (bus.object_server(), SignalEmitter::new(&bus, PATH)?);
    let parent_path = format!("{PATH}/peers");
    let get_path = |peer: &Peer| format!("{parent_path}/{}", to_path_segment(peer));
    let (mut peers, mut published) = (fabric.peers.clone(), Peers::new());
    while peers.changed().await.is_ok() {
        let current = peers.borrow_and_update().clone();
        for (_, removed) in published.iter().filter(|(name, _)| !current.contains_key(name)) {
            objects.remove::<PeerObject, _>(get_path(removed)).await?;
            Fabric::peer_removed(&emitter, &removed.name).await?;
        }
        for (name, peer) in current.iter().filter(|&(name, peer)| published.get(name) != Some(peer)) {
            if published.contains_key(name) {
                update_peer_object(&bus, &get_path(peer), peer).await?;
            } else {
                objects.at(get_path(peer), PeerObject(peer.clone())).await?;
                Fabric::peer_added(&emitter, &peer.name).await?;
            }
        }
        // The parent object exists only while it has children.
        let children = Vec::from_iter((!current.is_empty()).then(|| "peers".to_owned()));
        replace_introspection(&bus, PATH, describe_interface(&fabric), children).await?;
        if !current.is_empty() {
            let children = current.values().map(|peer| to_path_segment(peer)).collect();
            replace_introspection(&bus, &parent_path, String::new(), children).await?;
        }
        published = current;
    }
    Ok(())
}

/// Emits `PropertiesChanged` for each property that `new` changes.
async fn update_peer_object(bus: &Connection, path: &str, new: &Arc<Peer>) -> zbus::Result<()> {
    let interface = bus.object_server().interface::<_, PeerObject>(path).await?;
    let old = std::mem::replace(&mut interface.get_mut().await.0, new.clone());
    let object = interface.get().await;
    macro_rules! emit_if_changed {
        ($($field:ident => $emit:ident),+) => {$(
            if new.$field != old.$field {
                object.$emit(interface.signal_emitter()).await?;
            }
        )+};
    }
    emit_if_changed!(role => role_changed, addresses => addresses_changed, gpu_port => gpu_port_changed);
    emit_if_changed!(control_port => control_port_changed, gpus => gpus_changed, links => links_changed);
    Ok(())
}
