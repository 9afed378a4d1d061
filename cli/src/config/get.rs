//! `outboard config get`

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use outboard_dbus::node::NodeProxy;
use serde_json::json;

use super::history::{fetch_history, find_revision};
use crate::cluster::{self, from_dbus_error};

#[derive(clap::Args)]
pub struct Args {
    /// The node to query
    node: String,
    /// Print this config from `outboard config history` instead of the active one
    #[arg(long)]
    number: Option<u64>,
    /// Print the text with its number, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let (revision, on_trial) = if let Some(number) = args.number {
        (find_revision(&fetch_history(&cluster, Some(&args.node)).await?, number)?.clone(), false)
    } else {
        let node: NodeProxy<'_> = cluster.create_remote_by_name(&args.node)?.connect_proxy().await?;
        let (revision, on_trial, _) = node.get_config().await.map_err(from_dbus_error)?;
        (revision, on_trial)
    };
    ensure!(!revision.text.is_empty(), "{0} has no config; `outboard status {0}` shows the cause", args.node);
    if args.json {
        writeln!(stdout(), "{:#}", json!({ "number": revision.number, "on_trial": on_trial, "text": revision.text }))?;
    } else {
        write!(stdout(), "{}", revision.text)?;
    }
    Ok(ExitCode::SUCCESS)
}
