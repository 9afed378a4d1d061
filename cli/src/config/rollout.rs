//! Sending a revision to one node.
//!
//! The node puts the revision on trial, and commits it only if this command can then reach it again to confirm it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use outboard_config::{Node, load_or_issue_node_identity};
use outboard_dbus::node::{NodeProxy, Revision};
use outboard_dbus::vm::VmProxy;
use tokio::time::{sleep, timeout};

use super::node_configs::{NodeConfig, fetch_node_config};
use crate::cluster::{Cluster, from_dbus_error, ignore_disconnect};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long to wait for a node to become reachable again after it has rolled back.
const ROLLBACK_TIMEOUT: Duration = Duration::from_secs(15);
/// How long to wait for `noded` to restart under a new name.
const RESTART_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Rollout<'a> {
    pub cluster: &'a Cluster,
    pub revision: Revision,
    pub trial_timeout: Duration,
}

impl Rollout<'_> {
    /// `current` is the state of `node` before the rollout. Returns a description of the outcome.
    pub async fn apply_to_node(&self, node: &Node, current: &NodeConfig) -> Result<String> {
        let Revision { number, text, signature } = self.revision.clone();
        let mut image_changes = Vec::new();
        if !self.is_active_on(current) {
            let proxy: NodeProxy<'_> = current.remote.connect_proxy().await?;
            image_changes = ignore_disconnect(proxy.apply_config(number, text, signature).await)?.unwrap_or_default();
        } else if !current.active.on_trial {
            self.confirm(node).await?;
            return Ok(format!("has config {number} already"));
        }

        let mut last_error = None;
        let confirm_with_retries = async {
            while let Err(error) = self.confirm(node).await {
                last_error = Some(error);
                sleep(POLL_INTERVAL).await;
            }
        };
        if timeout(self.trial_timeout, confirm_with_retries).await.is_err() {
            let outcome = match timeout(ROLLBACK_TIMEOUT, self.wait_for_trial_end(node, current)).await {
                // Only the reply to the confirmation was lost.
                Ok(after) if self.is_active_on(&after) => return Ok(format!("config {number} is active")),
                Ok(after) => format!("the node rolled back to config {}", after.active.revision.number),
                Err(_) => "the node should have rolled back, but does not respond yet".to_owned(),
            };
            let cause = last_error.map(|error| format!(" ({error:#})")).unwrap_or_default();
            bail!("config {number} was not confirmed within {} s{cause}; {outcome}", self.trial_timeout.as_secs());
        }
        Ok(match &image_changes[..] {
            [] => format!("config {number} is active"),
            keys => format!("config {number} is active; the change to `{}` needs a new image", keys.join("`, `")),
        })
    }

    /// Makes a node that the revision removes stop its VMs.
    pub async fn apply_to_removed_node(&self, node: &Node, current: &NodeConfig) -> Result<String> {
        if current.fetch_history().await?.is_some() {
            self.apply_to_node(node, current).await?;
        } else if node.role.hosts_vms() {
            // Release 0.1.0 rejects a config that lacks the node.
            let agent: VmProxy<'_> = current.remote.connect_proxy().await?;
            for vm in agent.machines().await.context("cannot list the VMs of this removed node")? {
                agent.stop(vm.name, false).await.map_err(from_dbus_error)?;
            }
        }
        Ok("removed from the cluster".to_owned())
    }

    /// Gives the node `old`, which the revision removes, the key of `new`.
    pub async fn rename_node(&self, old: &Node, new: &Node, current: &NodeConfig) -> Result<String> {
        let key_file = load_or_issue_node_identity(&self.cluster.file.keys(), &new.name)?.to_pem();
        self.apply_to_node(old, current).await?;
        let proxy: NodeProxy<'_> = current.remote.connect_proxy().await?;
        ignore_disconnect(proxy.replace_identity(key_file).await)?;
        let endpoints = vec![current.remote.endpoint.clone(), self.cluster.get_endpoint(new)];
        let wait_for_restart = async {
            while fetch_node_config(self.cluster, new, endpoints.clone()).await.is_err() {
                sleep(POLL_INTERVAL).await;
            }
        };
        timeout(RESTART_TIMEOUT, wait_for_restart).await.with_context(|| format!("{} does not respond", new.name))?;
        Ok(format!("renamed to {}; the key of {} is valid until it is revoked", new.name, old.name))
    }

    fn is_active_on(&self, node: &NodeConfig) -> bool {
        (node.active.revision.number, &node.active.revision.text) == (self.revision.number, &self.revision.text)
    }

    async fn confirm(&self, node: &Node) -> Result<()> {
        // A node handles calls in order, so a reply with the new config has crossed the changed network.
        let endpoints = vec![self.cluster.get_endpoint(node), node.control_endpoint()];
        let current = fetch_node_config(self.cluster, node, endpoints).await?;
        ensure!(self.is_active_on(&current), "the node runs another config, number {}", current.active.revision.number);
        let proxy: NodeProxy<'_> = current.remote.connect_proxy().await?;
        proxy.confirm_config(self.revision.number).await.map_err(from_dbus_error).context("cannot confirm the config")
    }

    async fn wait_for_trial_end(&self, node: &Node, before: &NodeConfig) -> NodeConfig {
        loop {
            let endpoints = vec![before.remote.endpoint.clone(), node.control_endpoint()];
            match fetch_node_config(self.cluster, node, endpoints).await {
                Ok(current) if !current.active.on_trial => return current,
                _ => sleep(POLL_INTERVAL).await,
            }
        }
    }
}
