//! `noded`'s objects on the system bus.

use std::time::Duration;

use anyhow::{Context, Result};
use outboard_dbus::fabric::{self, Fabric, Link, Peers};
use outboard_dbus::node::{self, Node, Status};
use outboard_dbus::upgrade::{self, Upgrade};
use outboard_dbus::zbus::connection::Builder;
use outboard_dbus::zbus::object_server::SignalEmitter;
use outboard_dbus::zbus::{Connection, fdo};
use outboard_dbus::{ROOT_PATH, Reply, serve_parent_introspection};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

const FLUSH_ROUNDS: u32 = 3;
const FLUSH_DELAY: Duration = Duration::from_millis(100);
const FLUSH_CALL_TIMEOUT: Duration = Duration::from_secs(2);

pub fn send_reply<T>(reply: Reply<T>, result: Result<T>) {
    // This fails only if the caller has disconnected.
    let _ = reply.send(result.map_err(|error| fdo::Error::Failed(format!("{error:#}"))));
}

/// Where each interface sends its method calls.
pub struct RequestSenders {
    pub node: mpsc::Sender<node::Request>,
    pub fabric: mpsc::Sender<fabric::Request>,
    pub upgrade: mpsc::Sender<upgrade::Request>,
}

pub struct Bus {
    pub connection: Connection,
    pub node: Node,
    pub peers: watch::Sender<Peers>,
    fabric: Fabric,
    status: watch::Sender<Status>,
    links: watch::Sender<Vec<Link>>,
}

impl Bus {
    pub async fn connect(status: Status, requests: RequestSenders) -> Result<Self> {
        let (status, links, peers) = (watch::Sender::new(status), watch::Sender::default(), watch::Sender::default());
        let node = Node { status: status.subscribe(), requests: requests.node };
        let fabric = Fabric { links: links.subscribe(), peers: peers.subscribe(), requests: requests.fabric };
        let builder = Builder::system()
            .serve_at(node::PATH, node.clone())
            .serve_at(fabric::PATH, fabric.clone())
            .serve_at(upgrade::PATH, Upgrade(requests.upgrade))
            .serve_at(ROOT_PATH, fdo::ObjectManager)
            .name(node::NAME)
            .name(upgrade::NAME)
            .name(fabric::NAME);
        let connection = builder.build().await.context("cannot connect to the system bus")?;
        serve_parent_introspection(&connection, &[fabric::PATH, node::PATH, upgrade::PATH]).await?;
        // This task fails only if the bus does, which also ends the main loop.
        tokio::spawn(fabric::publish_peers(connection.clone(), fabric.clone()));
        Ok(Self { connection, node, peers, fabric, status, links })
    }

    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// Updates the properties, and signals those that changed.
    pub async fn publish_status(&self, status: Status, links: &[Link]) -> Result<()> {
        let previous = self.status.send_replace(status);
        self.node.emit_property_changes(&previous, &SignalEmitter::new(&self.connection, node::PATH)?).await?;
        if self.links.send_replace(links.to_vec()) != links {
            self.fabric.links_changed(&SignalEmitter::new(&self.connection, fabric::PATH)?).await?;
        }
        Ok(())
    }

    /// Gives pending replies time to leave the machine, before a network change or a reboot.
    ///
    /// A reply passes through the bus daemon, which on a busy machine may not be scheduled during a fixed delay. So each
    /// delay ends with a round trip to that daemon.
    pub async fn flush_replies(&self) {
        let (bus, path) = (Some("org.freedesktop.DBus"), "/org/freedesktop/DBus");
        for _ in 0..FLUSH_ROUNDS {
            sleep(FLUSH_DELAY).await;
            let _ = timeout(FLUSH_CALL_TIMEOUT, self.connection.call_method(bus, path, bus, "GetId", &())).await;
        }
    }

    pub async fn emit_config_changed(&self, number: u64, event: &str) -> Result<()> {
        log::info!("config {number}: {event}");
        Ok(Node::config_changed(&SignalEmitter::new(&self.connection, node::PATH)?, number, event).await?)
    }
}
