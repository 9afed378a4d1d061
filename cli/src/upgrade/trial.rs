//! Switching a node to the image in its inactive slot, for an upgrade or a rollback.
//!
//! The node keeps the image only if this command reaches it, finds it healthy and confirms the image. After any other
//! outcome, including a failure of this command, the node reboots into its previous image by itself.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use outboard_config::Node;
use outboard_dbus::Remote;
use outboard_dbus::node::NodeProxy;
use outboard_dbus::upgrade::{UpgradeProxy, state};
use outboard_identity::Role;
use tokio::time::Instant;

use super::drain;
use super::health::NodeHealth;
use super::options::TrialOptions;
use super::retry::{RESTART_TIMEOUT, retry_with_timeout};
use super::slots::find_running_slot;
use crate::cluster::{Cluster, from_dbus_error, ignore_disconnect};

/// How long a node must stay healthy before its image is confirmed.
const MIN_HEALTHY_TIME: Duration = Duration::from_secs(5);
/// A large server spends minutes in its firmware, and a failed trial boots twice.
const FIRMWARE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

enum TrialOutcome {
    Confirmed,
    /// The node is reachable, and runs its previous image.
    Failed(anyhow::Error),
}

/// Calls `update_node` for each of `nodes` in turn and prints its result. Stops at the first error.
pub async fn update_sequentially(
    cluster: &Cluster,
    nodes: &[&Node],
    update_node: impl AsyncFn(&Node) -> Result<String>,
) -> Result<()> {
    let caller = cluster.identity.peer();
    ensure!(caller.role == Role::Admin, "{caller} may not change a node's image; use an admin's identity");
    for (index, node) in nodes.iter().enumerate() {
        let result = update_node(node).await;
        let remaining: Vec<_> = nodes[index + 1..].iter().map(|node| node.name.as_str()).collect();
        if result.is_err() && !remaining.is_empty() {
            eprintln!("Stopping before {}.", remaining.join(", "));
        }
        println!("{}: {}", node.name, result.with_context(|| node.name.to_string())?);
    }
    Ok(())
}

/// Makes `image` the node's default. The image must be in the inactive slot, or in the trial boot of an interrupted run.
pub async fn switch_image(remote: &Remote, image: &str, options: &TrialOptions) -> Result<String> {
    let (name, health) = (&remote.node, NodeHealth::query(remote).await?);
    if find_running_slot(&health.slots).is_some_and(|slot| slot.image == image) {
        if let TrialOutcome::Failed(error) = verify_trial_boot(remote, image, &NodeHealth::EMPTY, options).await? {
            return Err(error);
        }
        if health.serves_gpus() {
            println!("{name}: if the interrupted run drained this node, run `outboard gpu undrain {name}`");
        }
        return Ok(format!("runs {image:.8}"));
    }

    let started_drain = health.serves_gpus() && drain::drain_server(remote, options).await?;
    let outcome = match start_trial_boot(remote, image, options).await {
        Ok(baseline) => verify_trial_boot(remote, image, &baseline, options).await,
        Err(error) => Ok(TrialOutcome::Failed(error)),
    };
    if started_drain && outcome.is_err() {
        eprintln!("{name}: {}", drain::format_undrain_hint(remote));
    }
    let outcome = outcome?;
    let undrain_result = if started_drain { drain::undrain_server(remote).await } else { Ok(()) };
    match outcome {
        TrialOutcome::Confirmed => undrain_result.map(|()| format!("runs {image:.8}")),
        TrialOutcome::Failed(error) => {
            undrain_result.unwrap_or_else(|undrain_error| eprintln!("{name}: {undrain_error:#}"));
            Err(error)
        }
    }
}

/// Returns the snapshot that the trial boot is compared with. Without the GPUs or the VMs in it, an image that breaks
/// them would be confirmed, so an incomplete snapshot is an error unless `options.force` is set.
async fn query_baseline(remote: &Remote, options: &TrialOptions) -> Result<NodeHealth> {
    let query_complete = async || {
        let health = NodeHealth::query(remote).await?;
        let errors = health.list_query_errors();
        ensure!(errors.is_empty(), "{}", errors.join("; ").replace(char::is_control, " "));
        Ok(health)
    };
    match retry_with_timeout(RESTART_TIMEOUT, query_complete).await {
        Ok(health) => Ok(health),
        Err(error) if options.force => {
            eprintln!("{}: {error:#}, so the health check is incomplete", remote.node);
            NodeHealth::query(remote).await
        }
        Err(error) => bail!("cannot record the node's health before the reboot: {error:#}; pass --force to continue"),
    }
}

/// Reboots the node into `image`, and returns its health before the reboot.
async fn start_trial_boot(remote: &Remote, image: &str, options: &TrialOptions) -> Result<NodeHealth> {
    let (baseline, bus) = (query_baseline(remote, options).await?, remote.connect().await?);
    println!("{}: rebooting into {image:.8}", remote.node);
    // A node that is in a trial boot returns to its other slot at any reboot.
    if find_running_slot(&baseline.slots).is_none_or(|slot| slot.state != state::TRIAL) {
        let upgrade: UpgradeProxy<'_> = Remote::create_proxy(&bus).await?;
        upgrade.try_spare(image.to_owned(), options.trial_seconds).await.map_err(from_dbus_error)?;
    }
    ignore_disconnect(Remote::create_proxy::<NodeProxy<'_>>(&bus).await?.reboot().await)?;
    Ok(baseline)
}

/// Polls the node until it runs `image` with no regression from `baseline`, and then confirms the image. Returns an
/// error if the node does not come back with either image.
async fn verify_trial_boot(
    remote: &Remote,
    image: &str,
    baseline: &NodeHealth,
    options: &TrialOptions,
) -> Result<TrialOutcome> {
    let name = &remote.node;
    let mut failure_reason = "the node never responded".to_owned();
    let mut first_healthy: Option<(NodeHealth, Instant)> = None;
    let poll_node = async || {
        let health = NodeHealth::query(remote).await?;
        ensure!(health.boot_id != baseline.boot_id, "the node has not rebooted");
        let slot = find_running_slot(&health.slots).context("the node has booted from the network")?;
        if slot.image != image {
            return Ok(TrialOutcome::Failed(anyhow!(
                "{image:.8} failed its trial boot ({failure_reason}), so the node runs {:.8} again; see `outboard logs \
                 {name} --previous`",
                slot.image
            )));
        }
        if slot.state == state::GOOD {
            return Ok(TrialOutcome::Confirmed);
        }
        let regressions = health.find_regressions(baseline);
        let still_healthy = first_healthy.take().filter(|(earlier, _)| health.is_stable_since(earlier));
        if !regressions.is_empty() {
            failure_reason = regressions.join("; ").replace(char::is_control, " ");
            bail!("{failure_reason}");
        }
        failure_reason = "the node did not stay healthy".to_owned();
        let (_, healthy_since) = first_healthy.insert(still_healthy.unwrap_or((health, Instant::now())));
        ensure!(healthy_since.elapsed() >= MIN_HEALTHY_TIME, "{failure_reason}");
        println!("{name}: healthy; confirming {image:.8}");
        let upgrade: UpgradeProxy<'_> = remote.connect_proxy().await?;
        upgrade.confirm_image(image.to_owned()).await.map_err(from_dbus_error)?;
        Ok(TrialOutcome::Confirmed)
    };
    let timeout = Duration::from_secs(options.trial_seconds.into()) + FIRMWARE_TIMEOUT;
    let advice = "the node has not come back; check its console. A power cycle returns it to the previous image";
    retry_with_timeout(timeout, poll_node).await.context(advice)
}
