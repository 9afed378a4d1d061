//! The check that keeps the node commands from losing a VM's disk.

use anyhow::{Context, Result, ensure};
use outboard_config::Node;
use outboard_dbus::vm_storage::DiskInfo;

use crate::cluster::Cluster;
use crate::vm::client::from_agent_error;
use crate::vm::storage::connect_storage;

pub async fn fetch_disks(cluster: &Cluster, node: &Node) -> Result<Vec<DiskInfo>> {
    if !node.role.hosts_vms() {
        return Ok(Vec::new());
    }
    let fetch = async { connect_storage(cluster, &node.name).await?.list_disks().await.map_err(from_agent_error) };
    fetch.await.with_context(|| format!("cannot list the VM disks on {}", node.name))
}

/// Fails if `node` has, or may have, a disk for which `is_affected` returns true.
pub async fn check_no_disks(cluster: &Cluster, node: &Node, is_affected: impl Fn(&DiskInfo) -> bool) -> Result<()> {
    let disks = fetch_disks(cluster, node).await.context("nothing was changed; --abandon-disks skips this check")?;
    let names: Vec<_> = disks.into_iter().filter(is_affected).map(|disk| disk.vm).collect();
    ensure!(
        names.is_empty(),
        "{} has the disks of {}; move them with `outboard vm move`, delete them with `outboard vm delete`, or pass \
         --abandon-disks",
        node.name,
        names.join(", ")
    );
    Ok(())
}
