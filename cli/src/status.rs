//! `outboard status`

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use outboard_config::{Node, NodeRole};
use outboard_dbus::Remote;
use outboard_dbus::fabric::{FabricProxy, Link};
use outboard_dbus::gpu::{Device, GpuProxy};
use outboard_dbus::node::{NodeProxy, Service};
use serde::Serialize;

use crate::cluster::{self, Cluster, run_concurrently};

/// A larger difference between a node's clock and this machine's is reported.
const MAX_SILENT_SKEW_SECONDS: u64 = 60;

#[derive(clap::Args)]
pub struct Args {
    /// The nodes to show in full [default: a summary of all]
    nodes: Vec<String>,
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(Serialize)]
struct Row {
    name: String,
    address: String,
    reachable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(flatten)]
    details: Option<Details>,
}

#[derive(Serialize)]
struct Details {
    role: String,
    version: String,
    health: String,
    problems: Vec<String>,
    boot_id: String,
    time: u64,
    config_number: u64,
    config_state: String,
    services: Vec<Service>,
    links: Vec<Link>,
    gpus: Vec<Device>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let rows =
        run_concurrently(cluster.select_nodes(&args.nodes)?.into_iter().map(|node| fetch_row(&cluster, node))).await;
    let text =
        if args.json { serde_json::to_string_pretty(&rows)? } else { render_report(&rows, !args.nodes.is_empty()) };
    writeln!(stdout(), "{text}")?;
    Ok(crate::runtime::exit_code_from_success(rows.iter().all(|row| row.reachable)))
}

async fn fetch_row(cluster: &Cluster, node: &Node) -> Row {
    let details = fetch_details(cluster, node).await;
    Row {
        name: node.name.to_string(),
        address: cluster.get_endpoint(node).to_string(),
        reachable: details.is_ok(),
        error: details.as_ref().err().map(|error| format!("{error:#}")),
        details: details.ok(),
    }
}

async fn fetch_details(cluster: &Cluster, node: &Node) -> Result<Details> {
    let bus = cluster.connect(node).await?;
    let node: NodeProxy<'_> = Remote::create_proxy(&bus).await?;
    Ok(Details {
        role: node.role().await?,
        version: node.version().await?,
        health: node.health().await?,
        problems: node.problems().await?,
        boot_id: node.boot_id().await?,
        time: node.time().await?,
        config_number: node.config_number().await?,
        config_state: node.config_state().await?,
        services: node.services().await?,
        links: Remote::create_proxy::<FabricProxy<'_>>(&bus).await?.links().await?,
        // While gpu-serverd is not running no GPU is usable, and `services` shows the cause.
        gpus: Remote::create_proxy::<GpuProxy<'_>>(&bus).await?.devices().await.unwrap_or_default(),
    })
}

fn render_report(rows: &[Row], is_verbose: bool) -> String {
    let mut table = Vec::new();
    let mut notes = Vec::new();
    for Row { name, address, error, details, .. } in rows {
        let mut cells = <[String; 7]>::default();
        cells[..3].clone_from_slice(&[name.clone(), address.clone(), "unreachable".into()]);
        if let Some(node) = details {
            let config = format!("{} ({})", node.config_number, node.config_state);
            let values =
                [node.health.clone(), node.role.clone(), config, node.gpus.len().to_string(), node.version.clone()];
            cells[2..].clone_from_slice(&values);
        }
        table.push(cells);
        let node_notes =
            error.iter().cloned().chain(details.iter().flat_map(|details| list_notes(details, is_verbose)));
        notes.extend(node_notes.map(|note| format!("{name}: {note}")));
    }
    let blank_line = (!notes.is_empty()).then(String::new);
    let notes = notes.iter().map(|note| note.trim_end().replace(char::is_control, " "));
    let table = crate::table::render(["NODE", "ADDRESS", "HEALTH", "ROLE", "CONFIG", "GPUS", "VERSION"], table);
    [table].into_iter().chain(blank_line).chain(notes).collect::<Vec<_>>().join("\n")
}

fn list_notes(details: &Details, is_verbose: bool) -> Vec<String> {
    let mut notes = details.problems.clone();
    let skew = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().abs_diff(details.time);
    if skew > MAX_SILENT_SKEW_SECONDS {
        notes.push(format!("the node's clock is {skew} s from this machine's; set cluster.ntp"));
    }
    if details.gpus.is_empty() && details.role != NodeRole::VmHost.as_str() && details.health == "ok" {
        notes.push("no GPU is served; `outboard logs NODE --source gpu-serverd` shows the cause".into());
    }
    if is_verbose {
        for Link { name, kind, hardware_address: hardware, state, mtu, addresses } in &details.links {
            notes.push(format!("link {name}: {kind} {hardware}, {state}, MTU {mtu}  {}", addresses.join(" ")));
        }
        for Service { name, state, restarts, last_exit, .. } in &details.services {
            notes.push(format!("service {name}: {state}, {restarts} restarts  {last_exit}"));
        }
        for Device { name, uuid, memory } in &details.gpus {
            notes.push(format!("GPU {name}: {} MiB, {uuid}", memory >> 20));
        }
    }
    notes
}
