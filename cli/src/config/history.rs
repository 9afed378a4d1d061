//! `outboard config history`

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use outboard_config::{Config, Strictness};
use outboard_dbus::node::{HistoryEntry, Revision};
use outboard_identity::get_signer_certificate;
use outboard_replication::apply::plan_changes;
use serde::Serialize;

use super::node_configs::fetch_node_config;
use super::preflight::ClusterSnapshot;
use crate::cluster::{self, Cluster};
use crate::table;

#[derive(clap::Args)]
pub struct Args {
    /// The node whose history to show [default: one that runs the newest config]
    node: Option<String>,
    /// Print the history as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(Serialize)]
struct Row {
    number: u64,
    /// When the node committed it, in seconds since 1970.
    time: u64,
    /// `None` for a file from the boot partition, or one that was applied without a signature.
    signer: Option<String>,
    /// The differences from the previous row.
    changes: Vec<String>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let entries = fetch_history(&args.cluster.open()?, args.node.as_deref()).await?;
    let parse = |entry: &HistoryEntry| Config::parse_with(&entry.revision.text, Strictness::BestEffort).ok();
    let configs: Vec<_> = entries.iter().map(parse).collect();
    let build_row = |(index, entry): (usize, &HistoryEntry)| {
        let previous = index.checked_sub(1).and_then(|index| configs[index].as_ref());
        let changes = previous.zip(configs[index].as_ref()).into_iter().flat_map(|(old, new)| plan_changes(old, new));
        let holder = get_signer_certificate(&entry.revision.signature).and_then(|certificate| certificate.holder);
        Row {
            number: entry.revision.number,
            time: entry.time,
            signer: holder.map(|holder| holder.name.to_string()),
            changes: changes.map(|change| change.description).collect(),
        }
    };
    let rows: Vec<_> = entries.iter().enumerate().map(build_row).collect();
    writeln!(stdout(), "{}", if args.json { serde_json::to_string_pretty(&rows)? } else { render_table(rows) })?;
    Ok(ExitCode::SUCCESS)
}

fn render_table(rows: Vec<Row>) -> String {
    let to_cells = |Row { number, time, signer, changes }| {
        let time =
            i64::try_from(time).ok().and_then(|time| jiff::Timestamp::from_second(time).ok()).unwrap_or_default();
        [number.to_string(), time.to_string(), signer.unwrap_or_else(|| "(unsigned)".to_owned()), changes.join("; ")]
    };
    table::render(["NUMBER", "TIME", "SIGNER", "CHANGES"], rows.into_iter().map(to_cells))
}

/// Returns the history of the node `name`, or else of one that runs the newest config. The oldest entry is first.
pub async fn fetch_history(cluster: &Cluster, name: Option<&str>) -> Result<Vec<HistoryEntry>> {
    let history = if let Some(name) = name {
        let node = cluster.file.require_node(name)?;
        fetch_node_config(cluster, node, vec![cluster.get_endpoint(node)]).await?.fetch_history().await?
    } else {
        let snapshot = ClusterSnapshot::fetch(cluster, &cluster.file.config, None).await;
        let newest = snapshot.find_newest().context("no node with a config is reachable; see `outboard status`")?;
        newest.fetch_history().await?
    };
    history.context("the node's release keeps no config history; upgrade it")
}

/// Returns the most recent revision in `history` that has `number`.
pub fn find_revision(history: &[HistoryEntry], number: u64) -> Result<&Revision> {
    match history.iter().rfind(|entry| entry.revision.number == number) {
        Some(entry) => Ok(&entry.revision),
        None => bail!("the history has no config {number}; see `outboard config history`"),
    }
}
