//! `outboard vm list`

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::{Context, Result};
use outboard_config::Node;
use outboard_config::vm::Vm;
use outboard_dbus::fabric::{Peer, fetch_peers};
use outboard_dbus::vm::VmStatus;
use outboard_identity::Role;
use serde::Serialize;

use super::client::{connect_agent, fetch_status, from_agent_error};
use super::unlisted::{UNKNOWN_STATE, query_unlisted_hosts};
use crate::cluster::{self, Cluster, run_concurrently};

#[derive(clap::Args)]
pub struct Args {
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(Serialize)]
struct Row {
    host: String,
    #[serde(flatten)]
    status: VmStatus,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let is_tenant = cluster.identity.peer().role == Role::Tenant;
    let rows = if is_tenant { fetch_tenant_rows(&cluster).await? } else { fetch_all_rows(&cluster).await };
    writeln!(stdout(), "{}", if args.json { serde_json::to_string_pretty(&rows)? } else { render_table(&rows) })?;
    Ok(crate::runtime::exit_code_from_success(rows.iter().all(|row| row.status.state != UNKNOWN_STATE)))
}

async fn fetch_tenant_rows(cluster: &Cluster) -> Result<Vec<Row>> {
    let (config, caller) = (&cluster.file.config, &cluster.identity.peer().name);
    let tenant = config.find_tenant(caller.as_str());
    let names = &tenant.with_context(|| format!("the cluster file has no [[tenant]] entry for {caller}"))?.vms;
    let fetch_row = async |vm: &Vm| {
        let status = async { fetch_status(&connect_agent(cluster, &vm.host).await?, &vm.name).await }.await;
        let status = status.unwrap_or_else(|error| build_unknown_status(vm, format!("{error:#}")));
        Row { host: vm.host.to_string(), status }
    };
    Ok(run_concurrently(config.vms.iter().filter(|vm| names.contains(&vm.name)).map(fetch_row)).await)
}

fn build_unknown_status(vm: &Vm, detail: String) -> VmStatus {
    VmStatus { name: vm.name.to_string(), state: UNKNOWN_STATE.into(), detail, ..VmStatus::default() }
}

async fn fetch_all_rows(cluster: &Cluster) -> Vec<Row> {
    let hosts = cluster.file.config.nodes.iter().filter(|node| node.role.hosts_vms());
    let (rows, peers): (Vec<_>, Vec<_>) =
        run_concurrently(hosts.map(|host| fetch_rows(cluster, host))).await.into_iter().unzip();
    let mut rows: Vec<Row> = rows.into_iter().flatten().collect();
    for host in query_unlisted_hosts(cluster, peers.iter().flatten()).await {
        for status in host.active_vms.unwrap_or_default() {
            let detail = "the host is not in the cluster file; run `outboard config apply`".into();
            rows.push(Row { host: host.name.clone(), status: VmStatus { detail, ..status } });
        }
    }
    rows
}

/// Returns the VMs that `host` reports followed by the configured VMs that it omits, and the host's peers.
async fn fetch_rows(cluster: &Cluster, host: &Node) -> (Vec<Row>, Vec<Peer>) {
    let mut peers = Vec::new();
    let reported = async {
        let agent = connect_agent(cluster, &host.name).await?;
        peers = fetch_peers(agent.inner().connection()).await.unwrap_or_default();
        agent.machines().await.map_err(from_agent_error)
    }
    .await;
    let detail = match &reported {
        Ok(_) => "the host's config lacks this VM; run `outboard config apply`".to_owned(),
        Err(error) => format!("{error:#}"),
    };
    let mut statuses = reported.unwrap_or_default();
    for vm in cluster.file.config.vms.iter().filter(|vm| vm.host == host.name) {
        if !statuses.iter().any(|status| status.name == vm.name.as_str()) {
            statuses.push(build_unknown_status(vm, detail.clone()));
        }
    }
    (statuses.into_iter().map(|status| Row { host: host.name.to_string(), status }).collect(), peers)
}

fn render_table(rows: &[Row]) -> String {
    let heading = ["VM", "HOST", "STATE", "FUNCTION", "FABRIC ADDRESS", "NOTE"];
    let cells = |Row { host, status }: &Row| {
        [&status.name, host, &status.state, &status.vf_pci_address, &status.fabric_address, &status.detail]
            .map(String::clone)
    };
    crate::table::render(heading, rows.iter().map(cells))
}
