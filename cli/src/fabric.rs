//! `outboard fabric`

use std::fmt::Write as _;
use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use outboard_config::fabric::{Medium, VfId};
use outboard_config::{Config, Guid, Node};
use outboard_dbus::fabric::{FabricProxy, Peer, Port};
use serde::Serialize;

use crate::cluster::{self, Cluster, from_dbus_error, run_concurrently};
use crate::table;

const DEFAULT_PKEY: u16 = 0x7fff;

#[derive(clap::Args)]
pub struct Args {
    /// The nodes to show in detail, with each virtual function and peer [default: a summary of all]
    nodes: Vec<String>,
    /// Print the entries for the InfiniBand subnet manager's partitions.conf
    #[arg(long, conflicts_with_all = ["nodes", "json"])]
    partitions: bool,
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(Default, Serialize)]
struct Row {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    ports: Vec<Port>,
    peers: Vec<Peer>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let rows =
        run_concurrently(cluster.select_nodes(&args.nodes)?.into_iter().map(|node| fetch_row(&cluster, node))).await;
    let text = match args {
        Args { json: true, .. } => serde_json::to_string_pretty(&rows)?,
        Args { partitions: true, .. } => render_partitions(&cluster.file.config, &rows)?,
        _ => render_tables(&rows, !args.nodes.is_empty()),
    };
    writeln!(stdout(), "{}", text.trim_end())?;
    for row in rows.iter().filter(|_| !args.json) {
        row.error.iter().for_each(|error| eprintln!("{}: {}", row.name, error.replace(char::is_control, " ")));
    }
    Ok(crate::runtime::exit_code_from_success(rows.iter().all(|row| row.error.is_none())))
}

async fn fetch_row(cluster: &Cluster, node: &Node) -> Row {
    let name = node.name.to_string();
    let query = async {
        let fabric: FabricProxy<'_> = cluster.create_remote(node)?.connect_proxy().await?;
        anyhow::Ok((fabric.get_ports().await.map_err(from_dbus_error)?, fabric.get_peers().await?))
    };
    match query.await {
        Ok((ports, peers)) => Row { name, error: None, ports, peers },
        Err(error) => Row { name, error: Some(format!("{error:#}")), ..Row::default() },
    }
}

fn render_tables(rows: &[Row], is_detailed: bool) -> String {
    let (mut ports, mut vfs, mut peers) = (Vec::new(), Vec::new(), Vec::new());
    for row in rows.iter().filter(|row| row.error.is_none()) {
        let (node, peer_count) = (row.name.as_str(), row.peers.len().to_string());
        if row.ports.is_empty() {
            ports.push([node, "none", "", "", "", "", "", &peer_count].map(String::from));
        }
        for port in &row.ports {
            let used = format!("{} of {}", port.vfs.iter().filter(|vf| vf.in_use).count(), port.vfs.len());
            let speed = if port.speed > 0 { (f64::from(port.speed) / 1000.0).to_string() } else { String::new() };
            let cells = [node, &port.name, &port.medium, &port.state, &speed, &port.rdma_device, &used, &peer_count];
            ports.push(cells.map(String::from));
            for vf in &port.vfs {
                let user = if vf.in_use && vf.vm.is_empty() { "(something else)" } else { &vf.vm };
                vfs.push([node, &port.name, &vf.pci, &vf.driver, user, &vf.hardware_address].map(String::from));
            }
        }
        for peer in &row.peers {
            let (gpus, addresses) = (peer.gpus.len().to_string(), peer.addresses.join(" "));
            peers.push([node, &peer.name, &peer.role, &gpus, &addresses].map(String::from));
        }
    }
    let mut tables =
        vec![table::render(["NODE", "PORT", "MEDIUM", "STATE", "GB/S", "RDMA", "VFS USED", "PEERS"], ports)];
    if is_detailed && !vfs.is_empty() {
        tables.push(table::render(["NODE", "PORT", "VF", "DRIVER", "USED BY", "MAC OR GUID"], vfs));
    }
    if is_detailed && !peers.is_empty() {
        tables.push(table::render(["NODE", "PEER", "ROLE", "GPUS", "ADDRESSES"], peers));
    }
    tables.join("\n\n")
}

/// Renders entries for the subnet manager's partitions.conf. Nodes are full members and VMs are limited members, which
/// reach the nodes but not each other. `indx0` makes this the partition that IPoIB uses, so no guest needs to know its
/// key. The subnet manager merges entries with the same key.
fn render_partitions(config: &Config, rows: &[Row]) -> Result<String> {
    let cluster = &config.cluster.name;
    let partition = match config.fabric.pkey {
        Some(pkey) => format!("{cluster}={pkey:#06x}, indx0"),
        None => format!("Default={DEFAULT_PKEY:#06x}"),
    };
    let mut members = Vec::new();
    for (node, row) in config.nodes.iter().zip(rows) {
        let mut guids: Vec<Guid> = row.ports.iter().flat_map(|port| port.hardware_address.parse()).collect();
        if row.error.is_some() {
            guids.extend(node.links.iter().filter_map(|link| link.guid));
        }
        members.extend(guids.into_iter().map(|guid| (guid, "full", format!("node {}", node.name))));
    }
    ensure!(
        !members.is_empty(),
        "no reachable node has an InfiniBand fabric port; start the nodes, or give each port's guid in a [[node.link]]"
    );
    for vm in config.vms.iter().filter(|vm| vm.requests_vf()) {
        if let VfId::Guid(guid) = VfId::for_vm(cluster, &vm.name, Medium::Infiniband) {
            members.push((guid, "limited", format!("VM {}", vm.name)));
        }
    }
    let mut text = format!(
        "# Outboard cluster {cluster}. Once partitions.conf exists, a port that it does not name is only a limited\n\
         # member of the default partition, so keep the entries that other machines need.\n\
         {partition}, ipoib : ;\n"
    );
    for (guid, membership, owner) in members {
        writeln!(text, "{partition} : {:#018x}={membership} ; # {owner}", u64::from_be_bytes(guid.0))?;
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vms_are_limited_partition_members() {
        let config = Config::parse(
            "cluster.name = 'lab'\nfabric.pkey = 0x10\n\
             node = [{ name = 'on', role = 'both' }, \
                     { name = 'off', role = 'both', link = [{ name = 'ib0', guid = '0x0002c90300000002' }] }]\n\
             vm = [{ name = 'trainer', host = 'on', image = 'a.qcow2', cpus = 1, memory = '1GiB', vf = true }]",
        )
        .unwrap();
        let port = |hardware: &str| Port { hardware_address: hardware.into(), ..Port::default() };
        let online_row =
            Row { ports: vec![port("00:02:c9:03:00:00:00:01"), port("02:00:00:00:00:01")], ..Row::default() };
        let text =
            render_partitions(&config, &[online_row, Row { error: Some("off".into()), ..Row::default() }]).unwrap();
        let expected = [
            "lab=0x0010, indx0, ipoib : ;",
            "lab=0x0010, indx0 : 0x0002c90300000001=full ; # node on",
            "lab=0x0010, indx0 : 0x0002c90300000002=full ; # node off",
            "lab=0x0010, indx0 : 0x8ae5a573020ee40d=limited ; # VM trainer",
        ];
        assert_eq!(text.lines().skip(2).collect::<Vec<_>>(), expected);
        assert!(render_partitions(&config, &[Row::default(), Row::default()]).is_err());
    }
}
