//! Compares a cluster file with the running cluster before anything is changed.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use outboard_config::vm::Vm;
use outboard_config::{ClusterFile, Config, Node, Strictness};
use outboard_dbus::node::Revision;
use outboard_identity::{Certificate, Role, compute_digest};
use outboard_replication::apply::{Change, Impact, collect_proven_revocations, find_stale_base, is_plausible_number};
use outboard_replication::apply::{is_behind, plan_changes};

use super::node_configs::{NodeConfig, fetch_node_config, fetch_node_configs};
use crate::cluster::{Cluster, run_concurrently};
use crate::key::inventory::find_certificates_by_name;

/// The state of the running cluster.
pub struct ClusterSnapshot {
    /// Each node of the new file, in order.
    pub members: Vec<Result<NodeConfig>>,
    /// The nodes that the new file removes.
    pub removed: Vec<(Node, Result<NodeConfig>)>,
    /// The configs that the new file replaces, newest first. There are several only if the nodes disagree.
    baselines: Vec<Baseline>,
}

struct Baseline {
    /// One of the nodes that run it.
    node: NodeConfig,
    config: Config,
}

impl ClusterSnapshot {
    /// `last_applied` supplies the previous addresses and names if no node responds under those in `desired`.
    pub async fn fetch(cluster: &Cluster, desired: &Config, last_applied: Option<&Revision>) -> Self {
        let members = fetch_node_configs(cluster, desired).await;
        let mut baselines = select_baselines(cluster, desired, members.iter().flatten().collect());
        let fallback = last_applied.filter(|_| baselines.is_empty()).and_then(|last| Config::parse(&last.text).ok());
        let mut names = BTreeSet::new();
        let old_nodes = baselines.iter().map(|baseline| &baseline.config).chain(&fallback).flat_map(|old| &old.nodes);
        let removed =
            old_nodes.filter(|node| desired.find_node(node.name.as_str()).is_none() && names.insert(&node.name));
        let fetch = async |node: &Node| {
            (node.clone(), fetch_node_config(cluster, node, vec![cluster.get_endpoint(node)]).await)
        };
        let mut removed = run_concurrently(removed.map(fetch)).await;
        let unreachable =
            desired.nodes.iter().zip(&members).filter(|(_, result)| result.is_err()).map(|(node, _)| node);
        let former_entries = find_former_entries(baselines.first(), unreachable.collect()).await;
        let unseen = former_entries
            .iter()
            .filter(|node| desired.find_node(node.name.as_str()).is_none() && names.insert(&node.name));
        removed.extend(run_concurrently(unseen.map(fetch)).await.into_iter().filter(|(_, result)| result.is_ok()));
        if baselines.is_empty() {
            baselines = select_baselines(cluster, desired, removed.iter().flat_map(|(_, result)| result).collect());
        }
        Self { members, removed, baselines }
    }

    pub fn list_reachable(&self) -> impl Iterator<Item = &NodeConfig> {
        self.members.iter().chain(self.removed.iter().map(|(_, result)| result)).flatten()
    }

    fn list_baseline_nodes(&self) -> impl Iterator<Item = &NodeConfig> {
        self.baselines.iter().map(|baseline| &baseline.node)
    }

    /// Returns a node that runs the newest config.
    pub fn find_newest(&self) -> Option<&NodeConfig> {
        self.list_baseline_nodes().next()
    }

    /// Fails if `file` was edited from an older revision than the nodes run.
    pub async fn check_not_stale(&self, file: &ClusterFile, last_applied: Option<&Revision>) -> Result<()> {
        for node in self.list_baseline_nodes() {
            let active = &node.active.revision;
            if active.number == 0 || last_applied.is_some_and(|last| last.number > active.number) {
                continue;
            }
            let history = node.fetch_history().await?.into_iter().flatten().map(|entry| entry.revision);
            let history: Vec<_> = history.collect();
            let has_seen_active = last_applied.is_some_and(|last| last.text == active.text);
            let is_older_copy = file.text != active.text && is_previous_text(node, &file.text) && !has_seen_active;
            ensure!(
                !is_older_copy && find_stale_base(&file.text, active, &history, last_applied).is_none(),
                "{0} is based on an older config than config {1}, which {2} runs, and would undo the changes since; see \
                 them with `outboard config diff`, and start from `outboard config get {2}`, or pass --force",
                file.path.display(),
                active.number,
                node.remote.node
            );
        }
        Ok(())
    }

    /// Returns the keys that an admin has revoked and that `desired` lacks. Warns of those that only a node claims.
    pub async fn find_missing_revocations(&self, cluster: &Cluster, desired: &Config) -> BTreeSet<String> {
        let listed: BTreeSet<_> = desired.revoked_keys().collect();
        let (mut revisions, mut claims) = (Vec::new(), Vec::new());
        let results = run_concurrently(self.list_reachable().map(NodeConfig::fetch_revocations)).await;
        for (node, result) in self.list_reachable().zip(results) {
            let (keys, records) = result.ok().flatten().unwrap_or_default();
            revisions.extend(records.into_iter().map(|record| record.revision).chain([node.active.revision.clone()]));
            claims.extend(keys.into_iter().map(|key| (&node.remote.node, key)));
        }
        let proven = collect_proven_revocations(&revisions, &cluster.identity);
        for (node, key) in claims.iter().filter(|(_, key)| !listed.contains(key) && !proven.contains(key)) {
            eprintln!(
                "{node}: also rejects the key {:.64}; add it with `outboard key revoke`",
                key.escape_debug().to_string()
            );
        }
        &proven - &listed
    }

    /// Returns the unrevoked keys of the VMs and tenants that `desired` removes, which could otherwise go on using GPUs.
    pub fn find_removed_keys(&self, cluster: &Cluster, desired: &Config) -> Vec<Certificate> {
        let old_tenants = self.baselines.iter().flat_map(|baseline| &baseline.config.tenants);
        let removed_tenants =
            old_tenants.map(|old| &old.name).filter(|&name| desired.find_tenant(name.as_str()).is_none());
        let names: BTreeSet<_> = self.list_removed_vms(desired).map(|vm| &vm.name).chain(removed_tenants).collect();
        names.into_iter().flat_map(|name| find_tenant_keys(cluster, desired, name.as_str())).collect()
    }

    pub fn list_removed_vms<'a>(&'a self, desired: &'a Config) -> impl Iterator<Item = &'a Vm> {
        let old_vms = self.baselines.iter().flat_map(|baseline| &baseline.config.vms);
        old_vms.filter(|vm| desired.find_vm(vm.name.as_str()).is_none())
    }

    /// Fails if `desired` adds a VM with the name of a tenant. The two would share leases and GPU memory.
    pub fn check_vm_names(&self, cluster: &Cluster, desired: &Config) -> Result<()> {
        let is_new = |name: &str| self.baselines.first().is_some_and(|newest| newest.config.find_vm(name).is_none());
        for name in desired.vms.iter().map(|vm| vm.name.as_str()).filter(|name| is_new(name)) {
            let is_person = |key: &Certificate| key.holder.as_ref().is_some_and(|holder| !holder.is_vm);
            if let Some(key) = find_tenant_keys(cluster, desired, name).into_iter().find(is_person) {
                bail!(
                    "the new VM {name} has the name of a tenant; rename the VM, or run `outboard key revoke {}`",
                    key.fingerprint
                );
            }
        }
        Ok(())
    }

    /// Describes the effects of applying `file`, the most serious last.
    pub fn plan(&self, file: &ClusterFile) -> Vec<Change> {
        let mut changes = Vec::new();
        for Baseline { config, .. } in &self.baselines {
            let mut config = config.clone();
            for (old, new) in self.find_renamed_nodes(&file.config) {
                let names = config.nodes.iter_mut().map(|node| &mut node.name);
                let names = names.chain(config.vms.iter_mut().map(|vm| &mut vm.host));
                names.filter(|name| **name == old.name).for_each(|name| name.clone_from(&new.name));
            }
            changes.extend(plan_changes(&config, &file.config));
        }
        if self
            .find_newest()
            .is_some_and(|node| node.active.revision.text != file.text && is_previous_text(node, &file.text))
        {
            changes.push(Change { impact: Impact::Disruptive, description: "return to an earlier config".to_owned() });
        }
        changes.extend(self.find_renamed_nodes(&file.config).map(|(old, new)| Change {
            impact: Impact::Disruptive,
            description: format!("rename node {} to {}: its VMs restart, and keep their disks", old.name, new.name),
        }));
        changes.sort();
        changes.dedup();
        changes
    }

    /// Fails if a node cannot take its new name, which would leave it out of the cluster under both.
    pub async fn check_renames(&self, cluster: &Cluster, desired: &Config) -> Result<()> {
        let keys = cluster.file.keys();
        for (old, new) in self.find_renamed_nodes(desired) {
            let (old_name, new_name) = (&old.name, &new.name);
            let get_network = |node: &Node| (node.links.clone(), node.address.clone(), node.control_listen_address());
            ensure!(
                get_network(old) == get_network(new),
                "a rename has no trial, so it cannot also change the node's network; first only rename {old_name} to \
                 {new_name}"
            );
            let key_path = keys.node_path(new_name);
            let has_key = Certificate::load(&key_path).map_or_else(
                |_| !key_path.exists() && keys.authority_path().exists(),
                |key| !desired.is_revoked(&key.fingerprint) && !key.remaining_validity().is_zero(),
            );
            ensure!(
                has_key,
                "renaming {old_name} needs a valid {}; run `outboard key node {new_name}`",
                key_path.display()
            );
            for current in self.list_reachable().filter(|node| node.remote.node == *old_name) {
                ensure!(
                    current.fetch_history().await?.is_some(),
                    "the release on {old_name} cannot be renamed; upgrade it"
                );
            }
        }
        Ok(())
    }

    /// Pairs each removed node that still responds with an unreachable new entry for the same machine.
    pub fn find_renamed_nodes<'a>(&'a self, desired: &'a Config) -> impl Iterator<Item = (&'a Node, &'a Node)> {
        self.removed.iter().filter(|(_, result)| result.is_ok()).filter_map(|(old, _)| {
            let mut unreachable = desired.nodes.iter().zip(&self.members).filter(|(_, result)| result.is_err());
            unreachable.find(|(new, _)| is_same_machine(old, new)).map(|(new, _)| (old, new))
        })
    }
}

/// Returns the entries that earlier configs had for the machines of `nodes`. A machine whose rename was interrupted
/// still responds under one of their names.
async fn find_former_entries(baseline: Option<&Baseline>, nodes: Vec<&Node>) -> Vec<Node> {
    let Some(baseline) = baseline.filter(|_| !nodes.is_empty()) else { return Vec::new() };
    let history = baseline.node.fetch_history().await.ok().flatten().unwrap_or_default();
    let configs =
        history.iter().rev().flat_map(|entry| Config::parse_with(&entry.revision.text, Strictness::BestEffort));
    configs.flat_map(|config| config.nodes).filter(|old| nodes.iter().any(|new| is_same_machine(old, new))).collect()
}

/// Skips the nodes that are merely behind, since they adopt the newest config anyway.
fn select_baselines(cluster: &Cluster, desired: &Config, mut nodes: Vec<&NodeConfig>) -> Vec<Baseline> {
    let revisions: Vec<_> = nodes.iter().map(|node| &node.active.revision).collect();
    let is_plausible = is_plausible_number(&revisions, &cluster.identity, &desired.revoked_keys().collect());
    nodes.retain(|node| is_plausible(node.active.revision.number));
    nodes.sort_by_key(|node| std::cmp::Reverse(node.active.revision.number));
    let highest_number = nodes.first().map_or(0, |node| node.active.revision.number);
    let mut texts = BTreeSet::new();
    nodes.retain(|&node| !is_behind(&node.active.revision, highest_number) && texts.insert(&node.active.revision.text));
    nodes.into_iter().filter_map(|node| Some(Baseline { node: node.clone(), config: node.parse_config()? })).collect()
}

fn is_previous_text(node: &NodeConfig, text: &str) -> bool {
    node.active.previous_digests.contains(&compute_digest(text))
}

/// Returns the valid tenant keys on record that have `name`.
fn find_tenant_keys(cluster: &Cluster, config: &Config, name: &str) -> Vec<Certificate> {
    let mut certificates = find_certificates_by_name(&cluster.file.keys(), name);
    certificates.retain(|certificate| {
        certificate.holder.as_ref().is_some_and(|holder| holder.role == Role::Tenant)
            && !certificate.remaining_validity().is_zero()
            && !config.is_revoked(&certificate.fingerprint)
    });
    certificates
}

/// Compares the hardware identifiers that both entries have, or else their addresses.
fn is_same_machine(old: &Node, new: &Node) -> bool {
    let list_macs =
        |node: &Node| node.links.iter().filter_map(|link| link.mac).chain(node.mac).collect::<BTreeSet<_>>();
    let (old_macs, new_macs) = (list_macs(old), list_macs(new));
    let macs_match = (!old_macs.is_empty() && !new_macs.is_empty()).then(|| !old_macs.is_disjoint(&new_macs));
    let guids_match = old.guid.zip(new.guid).map(|(old, new)| old == new);
    let serials_match = old.serial.as_ref().zip(new.serial.as_ref()).map(|(old, new)| old == new);
    macs_match.or(guids_match).or(serials_match).unwrap_or_else(|| old.control_endpoint() == new.control_endpoint())
}
