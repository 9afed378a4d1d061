//! `outboard logs`

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use outboard_dbus::node::{LogEntry, NodeProxy};

use crate::cluster::{self, from_dbus_error};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// The node whose log to show
    node: String,
    /// Show only the last N entries
    #[arg(short = 'n', long, value_name = "N")]
    lines: Option<u32>,
    /// Keep printing new entries
    #[arg(short, long)]
    follow: bool,
    /// Show only this service's entries, or the `kernel`'s
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    /// Show the previous boot
    #[arg(long, conflicts_with = "follow")]
    previous: bool,
    /// Print each entry as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let node: NodeProxy<'_> = args.cluster.open()?.create_remote_by_name(&args.node)?.connect_proxy().await?;
    let source = args.source.unwrap_or_default();
    let (mut after, mut skips_output) = (0, args.lines == Some(0));
    // With `-n 0`, one entry is still needed to learn the last cursor.
    let mut limit = args.lines.unwrap_or(u32::MAX).max(1);
    loop {
        for entry in node.get_logs(args.previous, source.clone(), after, limit).await.map_err(from_dbus_error)? {
            after = entry.cursor;
            if !skips_output {
                writeln!(
                    stdout(),
                    "{}",
                    if args.json { serde_json::to_string(&entry)? } else { format_entry(&entry) }
                )?;
            }
        }
        if after == 0 && !source.is_empty() {
            check_source(&node, &source).await?;
        }
        if !args.follow {
            return Ok(ExitCode::SUCCESS);
        }
        (limit, skips_output) = (u32::MAX, false);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Distinguishes a misspelled source from a service that has logged nothing.
async fn check_source(node: &NodeProxy<'_>, source: &str) -> Result<()> {
    let services = node.services().await?;
    let known: Vec<_> =
        ["kernel", "initd"].into_iter().chain(services.iter().map(|service| service.name.as_str())).collect();
    ensure!(known.contains(&source), "the node has no source {source:?}; it has {}", known.join(", "));
    Ok(())
}

fn format_entry(entry: &LogEntry) -> String {
    let time = jiff::Timestamp::from_microsecond(entry.time).unwrap_or_default();
    let level = match entry.level {
        ..=3 => "error: ",
        4 => "warning: ",
        _ => "",
    };
    format!("{time:.3} {}: {level}{}", entry.source, entry.text).replace(char::is_control, " ")
}
