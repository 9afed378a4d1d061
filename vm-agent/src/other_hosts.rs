//! Asks the cluster's other VM hosts for a VM's disk before this host creates one.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use outboard_config::vm::Vm;
use outboard_config::{Config, Name, Node, Strictness};
use outboard_dbus::Remote;
use outboard_dbus::node::NodeProxy;
use outboard_dbus::vm_storage::VmStorageProxy;
use outboard_identity::Identity;
use tokio::time::timeout;

use crate::host::HostConfig;
use crate::store::VmOrigin;

const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONCURRENT_QUERIES: usize = 64;
const MAX_HISTORY_QUERIES: usize = 4;

/// Whether a host has the disk, or `None` if the host did not say.
type Response = (Name, Option<bool>);

/// Fails if another host has a disk of `vm`, or if `vm` may have run on a host that cannot be asked.
pub async fn check_no_remote_disk(config: &HostConfig, identity_path: &Path, vm: &Vm, origin: VmOrigin) -> Result<()> {
    let identity = Identity::load(identity_path)?;
    identity.revocations().extend(config.cluster.revoked_keys());
    let tls = identity.client_config()?;
    let create_remote =
        |node: &Node| Remote { node: node.name.clone(), endpoint: node.control_endpoint(), tls: tls.clone() };

    let other_nodes = || config.cluster.nodes.iter().filter(|node| node.name != config.node.name);
    let hosts: Vec<_> = other_nodes().filter(|node| node.role.hosts_vms()).map(create_remote).collect();
    let queries = stream::iter(hosts).map(|remote| async move {
        let query =
            async { remote.connect_proxy::<VmStorageProxy<'_>>().await.ok()?.has_disk(vm.name.to_string()).await.ok() };
        (remote.node.clone(), timeout(QUERY_TIMEOUT, query).await.ok().flatten())
    });
    let responses: Vec<Response> = queries.buffered(MAX_CONCURRENT_QUERIES).collect().await;

    let witnesses = other_nodes().filter(|_| origin == VmOrigin::Unknown).take(MAX_HISTORY_QUERIES).map(create_remote);
    let searches: Vec<_> = witnesses.map(|remote| timeout(QUERY_TIMEOUT, find_previous_host(remote, vm))).collect();
    let previous_host = join_all(searches).await.into_iter().flatten().flatten().next();
    evaluate_responses(&vm.name, &previous_host.map_or(origin, VmOrigin::Host), &responses)
}

/// Returns the last other host of `vm` in the config history of `remote`. That host may have left the cluster since.
async fn find_previous_host(remote: Remote, vm: &Vm) -> Option<Name> {
    let history = remote.connect_proxy::<NodeProxy<'_>>().await.ok()?.get_config_history().await.ok()?;
    let configs =
        history.iter().rev().flat_map(|entry| Config::parse_with(&entry.revision.text, Strictness::BestEffort));
    let mut entries = configs.flat_map(|config| config.vms);
    entries
        .find(|old| (&old.name, old.generation) == (&vm.name, vm.generation) && old.host != vm.host)
        .map(|old| old.host)
}

/// An unreachable host does not delay a VM that is known to be new, since any cluster may have such a host.
fn evaluate_responses(vm: &Name, origin: &VmOrigin, responses: &[Response]) -> Result<()> {
    let remedy = format!(
        "to bring the disk here, run `outboard vm move {vm}`, or to start from a new disk, run `outboard vm reset {vm}`"
    );
    if let Some((holder, _)) = responses.iter().find(|(_, has_disk)| *has_disk == Some(true)) {
        bail!("the disk of {vm} is on {holder}; {remedy}");
    }
    match (origin, responses.iter().find(|(_, has_disk)| has_disk.is_none())) {
        (VmOrigin::Host(previous), _) if responses.iter().all(|(host, _)| host != previous) => {
            bail!("the disk of {vm} may be on {previous}, which is no longer a VM host of the cluster; {remedy}")
        }
        (VmOrigin::New, _) | (_, None) => Ok(()),
        (_, Some((unreachable, _))) => {
            bail!("the disk of {vm} may be on {unreachable}, which cannot be queried; {remedy}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_error;

    fn evaluate(origin: &VmOrigin, responses: &[(&str, Option<bool>)]) -> Result<()> {
        let responses: Vec<_> = responses.iter().map(|&(host, has_disk)| (host.parse().unwrap(), has_disk)).collect();
        evaluate_responses(&"v".parse()?, origin, &responses)
    }

    #[test]
    fn remote_disk_prevents_a_new_one() {
        assert_error(evaluate(&VmOrigin::New, &[("a", None), ("b", Some(true))]), "is on b");
    }

    #[test]
    fn only_new_vm_ignores_unreachable_hosts() {
        evaluate(&VmOrigin::New, &[("a", None)]).unwrap();
        assert_error(evaluate(&VmOrigin::Unknown, &[("a", None)]), "may be on a");
    }

    #[test]
    fn moved_vm_needs_every_host_to_respond() {
        let origin = VmOrigin::Host("a".parse().unwrap());
        assert_error(evaluate(&origin, &[("a", Some(false)), ("b", None)]), "may be on b");
        assert_error(evaluate(&origin, &[]), "no longer a VM host");
        evaluate(&origin, &[("a", Some(false))]).unwrap();
    }
}
