//! `outboard rollback`

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use outboard_config::Node;
use outboard_dbus::upgrade::{Slot, state};

use crate::cluster::{self, Cluster, run_concurrently};
use crate::upgrade::options::TrialOptions;
use crate::upgrade::slots::{find_inactive_slot, find_running_slot, query_slots};
use crate::upgrade::trial;

#[derive(clap::Args)]
pub struct Args {
    /// The nodes to return to their other slot [default: those that run the newest upgrade]
    nodes: Vec<String>,
    #[command(flatten)]
    options: TrialOptions,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let mut nodes = cluster.select_nodes(&args.nodes)?;
    let mut newest = None;
    if args.nodes.is_empty() {
        let slots = query_all_slots(&cluster, &nodes).await?;
        newest = find_newest_build(&slots);
        let was_upgraded = |slots: &[Slot]| newest.is_some_and(|built| needs_rollback(slots, built));
        nodes = nodes.into_iter().zip(&slots).filter(|(_, slots)| was_upgraded(slots)).map(|(node, _)| node).collect();
    }
    if nodes.is_empty() {
        println!("No node runs the newest upgrade. To switch a node to its other slot anyway, name it.");
    }
    trial::update_sequentially(&cluster, &nodes, async |node: &Node| {
        roll_back_node(&cluster, node, newest, &args.options).await
    })
    .await?;
    Ok(ExitCode::SUCCESS)
}

async fn query_all_slots(cluster: &Cluster, nodes: &[&Node]) -> Result<Vec<Vec<Slot>>> {
    let slots = run_concurrently(nodes.iter().map(async |node| {
        let describe_failure =
            || format!("cannot tell whether {} was upgraded; name the nodes to roll back", node.name);
        query_slots(&cluster.create_remote(node)?).await.with_context(describe_failure)
    }));
    slots.await.into_iter().collect()
}

/// Returns the newest build time in any slot. Selecting nodes by it skips those that the upgrade never reached, and
/// makes a second rollback do nothing.
fn find_newest_build(nodes: &[Vec<Slot>]) -> Option<u64> {
    nodes.iter().flatten().map(|slot| slot.built).max().filter(|&built| built > 0)
}

/// Returns whether a node runs the build `built`, or would return to it because a rollback was interrupted in its trial
/// boot.
fn needs_rollback(slots: &[Slot], built: u64) -> bool {
    let in_trial = slots.iter().any(|slot| slot.running && slot.state == state::TRIAL);
    slots.iter().any(|slot| slot.built == built && (slot.running || in_trial))
}

/// Switches the node away from `rejected_build`, or with `None` away from the image that it runs.
async fn roll_back_node(
    cluster: &Cluster,
    node: &Node,
    rejected_build: Option<u64>,
    options: &TrialOptions,
) -> Result<String> {
    let remote = cluster.create_remote(node)?;
    let slots = query_slots(&remote).await?;
    if let Some(older) =
        find_running_slot(&slots).filter(|slot| rejected_build.is_some_and(|built| slot.built != built))
    {
        return trial::switch_image(&remote, &older.image, options).await;
    }
    let inactive = find_inactive_slot(&slots)
        .context("the node boots from the network; serve the older files, and reboot the node")?;
    ensure!(
        inactive.state == state::GOOD,
        "the inactive slot is {:?}, so there is no image to roll back to; `outboard upgrade` can install an older image",
        inactive.state
    );
    trial::switch_image(&remote, &inactive.image, options).await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_slots(running: u64, state: &str, inactive: u64) -> Vec<Slot> {
        let running = Slot { running: true, built: running, state: state.into(), ..Slot::default() };
        vec![running, Slot { built: inactive, ..Slot::default() }]
    }

    fn select_nodes(nodes: &[Vec<Slot>]) -> Vec<bool> {
        nodes.iter().map(|slots| find_newest_build(nodes).is_some_and(|built| needs_rollback(slots, built))).collect()
    }

    #[test]
    fn selects_only_upgraded_nodes() {
        let good = |running, inactive| create_slots(running, state::GOOD, inactive);
        assert_eq!(select_nodes(&[good(3, 2), good(2, 3), good(2, 1), Vec::new()]), [true, false, false, false]);
        assert_eq!(select_nodes(&[good(2, 3), good(2, 1)]), [false, false]);
        assert_eq!(select_nodes(&[good(0, 0)]), [false]);
    }

    #[test]
    fn interrupted_rollback_is_resumed() {
        let in_trial = |running, inactive| create_slots(running, state::TRIAL, inactive);
        assert_eq!(select_nodes(&[in_trial(2, 3), in_trial(3, 2), in_trial(2, 1)]), [true, true, false]);
    }
}
