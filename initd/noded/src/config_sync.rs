//! Periodically fetches the config and the revocations of a few peers, and adopts a newer config.
//!
//! `outboard_replication` decides what to adopt.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use outboard_config::{Endpoint, Name};
use outboard_dbus::Remote;
use outboard_dbus::fabric::Peers;
use outboard_dbus::node::{Node, NodeProxy, Revision, config_state};
use outboard_identity::Identity;
use outboard_replication::PeerState;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::event::{Event, EventSender};

/// Polling a few random peers keeps the load on each node constant, however large the cluster.
const PEERS_PER_ROUND: usize = 3;
const INITIAL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(60);
/// A change among the peers, such as the end of a network partition, shortens the interval to this.
const MIN_INTERVAL_AFTER_PEER_CHANGE: Duration = Duration::from_secs(10);

/// The gateways of the other nodes in the active config.
pub type PeerEndpoints = Vec<(Name, Endpoint)>;

pub struct ConfigSync {
    pub identity: Arc<Identity>,
    pub endpoints: watch::Receiver<PeerEndpoints>,
    pub live_peers: watch::Receiver<Peers>,
    /// This node's own interface, which is called as an admin would call it.
    pub node: Node,
    pub events: EventSender,
}

impl ConfigSync {
    pub async fn run(mut self) {
        let backoff = ExponentialBuilder::new().with_min_delay(INITIAL_INTERVAL).with_max_delay(MAX_INTERVAL);
        for interval in backoff.without_max_times().build() {
            sleep(interval.min(MIN_INTERVAL_AFTER_PEER_CHANGE)).await;
            let _ = timeout(interval.saturating_sub(MIN_INTERVAL_AFTER_PEER_CHANGE), self.live_peers.changed()).await;
            if let Err(error) = self.sync_once().await {
                log::warn!("cannot adopt a peer's config: {error:#}");
            }
        }
    }

    async fn sync_once(&self) -> Result<()> {
        let local_digest = self.node.config_sync_digest();
        let states = self.query_peers(move |peer| fetch_state(peer, local_digest.clone())).await?;
        let (reply, revision) = oneshot::channel();
        self.events.send(Event::PeerStates(states.into_iter().flatten().collect(), reply));
        match revision.await? {
            Some(revision) => self.adopt_revision(revision).await,
            None => Ok(()),
        }
    }

    /// Runs `query` on a few random peers, and returns the results of those that succeed.
    async fn query_peers<T, F>(
        &self,
        query: impl Fn(NodeProxy<'static>) -> F + Clone + Send + 'static,
    ) -> Result<Vec<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let mut tasks = JoinSet::new();
        let endpoints = fastrand::choose_multiple(self.endpoints.borrow().iter().cloned(), PEERS_PER_ROUND);
        for (node, endpoint) in endpoints {
            let (remote, query) = (Remote { node, endpoint, tls: self.identity.client_config()? }, query.clone());
            tasks.spawn(async move {
                let peer = remote.connect_proxy().await?;
                query(peer).await
            });
        }
        // An unreachable peer is not an error.
        Ok(tasks.join_all().await.into_iter().flatten().collect())
    }

    /// Runs the same trial as `outboard config apply`. A reply from any peer proves that the network still works.
    async fn adopt_revision(&self, Revision { number, text, signature }: Revision) -> Result<()> {
        log::info!("adopting config {number} from a peer");
        self.node.apply_config(number, text, signature).await?;
        // Calls are handled in order, so the config has been applied once this one returns.
        self.node.get_config().await?;
        while self.query_peers(|peer| async move { Ok(peer.config_number().await?) }).await?.is_empty() {
            ensure!(self.node.config_state() == config_state::TRIAL, "no peer is reachable with config {number}");
            sleep(INITIAL_INTERVAL).await;
        }
        Ok(self.node.confirm_config(number).await?)
    }
}

/// Returns `None` if the peer has the same state as this node.
async fn fetch_state(peer: NodeProxy<'static>, local_digest: String) -> Result<Option<PeerState>> {
    // A peer that runs release 0.1.0 has neither a digest nor revocation records.
    if peer.config_sync_digest().await.is_ok_and(|digest| digest == local_digest) {
        return Ok(None);
    }
    let revocation_records = peer.get_revocations().await.map(|(_, records)| records).unwrap_or_default();
    Ok(Some(PeerState { active: peer.get_config().await?.into(), revocation_records }))
}
