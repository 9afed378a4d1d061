//! Fetching the config of each node, which may still be at an address from an older file.

use anyhow::Result;
use futures_util::future::select_ok;
use outboard_config::{Config, Endpoint, Node, Strictness};
use outboard_dbus::Remote;
use outboard_dbus::node::{ActiveConfig, HistoryEntry, NodeProxy, RevocationRecord};
use outboard_dbus::zbus::fdo;

use crate::cluster::{Cluster, from_dbus_error, run_concurrently};

/// A node that responded.
#[derive(Clone)]
pub struct NodeConfig {
    pub remote: Remote,
    pub active: ActiveConfig,
}

impl NodeConfig {
    pub fn parse_config(&self) -> Option<Config> {
        Config::parse_with(&self.active.revision.text, Strictness::BestEffort).ok()
    }

    /// Returns `None` for a node that runs release 0.1.0, which has no history.
    pub async fn fetch_history(&self) -> Result<Option<Vec<HistoryEntry>>> {
        ignore_unknown_method(self.remote.connect_proxy::<NodeProxy<'_>>().await?.get_config_history().await)
    }

    /// Returns `None` for a node that runs release 0.1.0, which knows only the revocations in its config.
    pub async fn fetch_revocations(&self) -> Result<Option<(Vec<String>, Vec<RevocationRecord>)>> {
        ignore_unknown_method(self.remote.connect_proxy::<NodeProxy<'_>>().await?.get_revocations().await)
    }
}

fn ignore_unknown_method<T>(result: fdo::Result<T>) -> Result<Option<T>> {
    match result {
        Err(fdo::Error::UnknownMethod(_)) => Ok(None),
        result => result.map(Some).map_err(from_dbus_error),
    }
}

/// Returns one result for each node of `desired`.
pub async fn fetch_node_configs(cluster: &Cluster, desired: &Config) -> Vec<Result<NodeConfig>> {
    let list_endpoints = |node: &Node| -> Vec<Endpoint> {
        let entries = cluster.file.config.find_node(node.name.as_str()).into_iter().chain([node]);
        entries.map(|entry| cluster.get_endpoint(entry)).collect()
    };
    let fetches = desired.nodes.iter().map(|node| fetch_node_config(cluster, node, list_endpoints(node)));
    let mut results = run_concurrently(fetches).await;

    // The nodes that responded have the addresses of the others from before the file was edited.
    let newest = results.iter().flatten().max_by_key(|node| node.active.revision.number);
    if let Some(running) = newest.and_then(NodeConfig::parse_config) {
        let unreachable = desired.nodes.iter().zip(&mut results).filter(|(_, result)| result.is_err());
        run_concurrently(unreachable.map(async |(node, result)| {
            let old_endpoint = running.find_node(node.name.as_str()).map(Node::control_endpoint);
            if let Some(endpoint) = old_endpoint.filter(|endpoint| !list_endpoints(node).contains(endpoint))
                && let Ok(node_config) = fetch_node_config(cluster, node, vec![endpoint]).await
            {
                *result = Ok(node_config);
            }
        }))
        .await;
    }
    results
}

/// Tries all of `endpoints`, which must not be empty, and returns the first response.
pub async fn fetch_node_config(cluster: &Cluster, node: &Node, mut endpoints: Vec<Endpoint>) -> Result<NodeConfig> {
    let fetch = async |endpoint| -> Result<NodeConfig> {
        let remote = cluster.create_remote_at(node, endpoint)?;
        let active = remote.connect_proxy::<NodeProxy<'_>>().await?.get_config().await.map_err(from_dbus_error)?;
        Ok(NodeConfig { remote, active: active.into() })
    };
    endpoints.dedup();
    Ok(select_ok(endpoints.into_iter().map(|endpoint| Box::pin(fetch(endpoint)))).await?.0)
}
