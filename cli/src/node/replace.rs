//! `outboard node replace`

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use outboard_config::{Name, edit};
use outboard_dbus::vm_storage::disk_state;
use tokio::time::{sleep, timeout};

use super::disks::fetch_disks;
use super::remove::{RemoveOptions, fetch_certificate, remove_node};
use crate::cluster::{self, Cluster};
use crate::config::apply::apply_edited_text;
use crate::vm::client::{connect_agent, from_agent_error};
use crate::vm::transfer::transfer_disk;

/// Longer than the time after which a host forces a guest off.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// The node to remove
    old: Name,
    /// The node that gets its VMs. It must be in the cluster file, and running
    new: Name,
    #[command(flatten)]
    options: RemoveOptions,
    #[command(flatten)]
    cluster: cluster::Args,
}

/// Each step can be repeated, so a second run completes an interrupted one.
pub async fn run(args: Args) -> Result<()> {
    let (cluster, Args { old, new, options, .. }) = (args.cluster.open()?, &args);
    let file = &cluster.file;
    ensure!(old != new, "{old} cannot replace itself; add the new machine under another name");
    fetch_certificate(&cluster, file.require_node(new.as_str())?)
        .await
        .with_context(|| format!("cannot reach {new}"))?;
    let old_node = file.require_node(old.as_str())?;
    let mut disks = fetch_disks(&cluster, old_node).await?;
    disks.retain(|disk| file.config.find_vm(&disk.vm).is_some_and(|vm| [old, new].contains(&&vm.host)));
    let is_on_old_host = |name: &str| file.config.find_vm(name).is_some_and(|vm| vm.host == *old);
    if let Some(disk) = disks.iter().find(|disk| is_on_old_host(&disk.vm) && disk.state != disk_state::ATTACHED) {
        bail!("{old} has a {} disk of {}: {}", disk.state, disk.vm, disk.problem);
    }
    apply_edited_text(&cluster, edit::change_vm_hosts(file, old, new), options.yes).await?;

    let cluster = args.cluster.open()?;
    if !disks.is_empty() {
        timeout(SHUTDOWN_TIMEOUT, wait_for_shutdown(&cluster, old))
            .await
            .with_context(|| format!("{old} still runs VMs"))??;
        let arrived = fetch_disks(&cluster, cluster.file.require_node(new.as_str())?).await?;
        for disk in disks.iter().filter(|disk| arrived.iter().all(|copy| copy.vm != disk.vm)) {
            transfer_disk(&cluster, cluster.file.require_vm(&disk.vm)?, old).await?;
        }
    }
    remove_node(&cluster, old_node, options).await
}

async fn wait_for_shutdown(cluster: &Cluster, host: &Name) -> Result<()> {
    let agent = connect_agent(cluster, host).await?;
    while !agent.machines().await.map_err(from_agent_error)?.is_empty() {
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
