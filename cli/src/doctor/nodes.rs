//! Diagnoses nodes from their own reports, and by comparing those reports.

use anyhow::Result;
use outboard_config::Node;
use outboard_dbus::Remote;
use outboard_dbus::fabric::{FabricProxy, Peer, Port};
use outboard_dbus::gpu::{Fault, GpuProxy};
use outboard_dbus::node::NodeProxy;
use outboard_dbus::vm::VmProxy;
use outboard_dbus::vm_storage::VmStorageProxy;

use super::findings::Findings;
use super::vms::{VmReport, diagnose_unlisted_host, diagnose_vms};
use crate::cluster::{Cluster, from_dbus_error, run_concurrently};
use crate::vm::unlisted::query_unlisted_hosts;

struct NodeReport<'a> {
    node: &'a Node,
    problems: Vec<String>,
    /// The port that holds the node's fabric address.
    port: Option<Port>,
    peers: Vec<Peer>,
}

pub(super) async fn diagnose_nodes(cluster: &Cluster, names: &[String]) -> Result<Vec<Findings>> {
    let nodes = cluster.select_nodes(names)?;
    let reports = run_concurrently(nodes.iter().map(|node| fetch_report(cluster, node))).await;
    let reachable: Vec<_> = reports.iter().flatten().collect();
    let findings = |(node, report): (&&Node, &Result<NodeReport<'_>>)| Findings {
        name: node.name.to_string(),
        warnings: Vec::new(),
        problems: match report {
            Ok(report) => report.problems.iter().cloned().chain(compare_reports(report, &reachable)).collect(),
            Err(error) => vec![format!("{error:#}")],
        },
    };
    let peers = reachable.iter().flat_map(|report| &report.peers).filter(|_| names.is_empty());
    let unlisted = query_unlisted_hosts(cluster, peers).await.into_iter().filter_map(diagnose_unlisted_host);
    Ok(nodes.iter().zip(&reports).map(findings).chain(unlisted).collect())
}

async fn fetch_report<'a>(cluster: &Cluster, node: &'a Node) -> Result<NodeReport<'a>> {
    let bus = cluster.connect(node).await?;
    let fabric: FabricProxy<'_> = Remote::create_proxy(&bus).await?;
    let node_proxy: NodeProxy<'_> = Remote::create_proxy(&bus).await?;
    let (mut problems, services) = (node_proxy.problems().await?, node_proxy.services().await?);
    for fault in fabric.diagnose().await.map_err(from_dbus_error)? {
        if !problems.contains(&fault) {
            problems.push(fault);
        }
    }
    let server: GpuProxy<'_> = Remote::create_proxy(&bus).await?;
    for Fault { gpu, reason } in server.faults().await.unwrap_or_default() {
        problems.push(format!(
            "{gpu} is out of service: {reason}; read `outboard logs {}`, and reboot the node",
            node.name
        ));
    }
    if server.drains().await.is_ok_and(|drains| !drains.is_empty()) {
        problems.push(format!(
            "the node has drained GPUs; to return them to service, run `outboard gpu undrain {}`",
            node.name
        ));
    }
    let lacks_service = |name| !services.iter().any(|service| service.name == name);
    if (node.role.serves_gpus() && lacks_service("gpu-serverd")) || (node.role.hosts_vms() && lacks_service("vm-agent"))
    {
        let (role, name) = (node.role.as_str(), &node.name);
        problems.push(format!(
            "the node's image is not for the role {role}; run `image-build upgrade`, and upgrade {name}"
        ));
    } else if node.role.serves_gpus() && server.devices().await.unwrap_or_default().is_empty() {
        problems.push(format!(
            "the node serves no GPU; `outboard logs {} --source gpu-serverd` shows the cause",
            node.name
        ));
    }
    // A node without a running vm-agent has already been reported through its services.
    if let Ok(statuses) = Remote::create_proxy::<VmProxy<'_>>(&bus).await?.machines().await {
        let storage: VmStorageProxy<'_> = Remote::create_proxy(&bus).await?;
        let (disks, file_systems) =
            (storage.list_disks().await.unwrap_or_default(), storage.list_file_systems().await.unwrap_or_default());
        problems.extend(diagnose_vms(&cluster.file.config, &node.name, &VmReport { statuses, disks, file_systems }));
    }
    let port = fabric.get_ports().await.map_err(from_dbus_error)?.into_iter().next();
    Ok(NodeReport { node, problems, port, peers: fabric.get_peers().await? })
}

fn compare_reports(report: &NodeReport<'_>, all: &[&NodeReport<'_>]) -> Vec<String> {
    let others = || all.iter().filter(|other| other.node.name != report.node.name);
    let list_matching = |predicate: &dyn Fn(&NodeReport<'_>) -> bool| {
        let names: Vec<_> = others().filter(|other| predicate(other)).map(|other| other.node.name.as_str()).collect();
        (!names.is_empty()).then(|| names.join(", "))
    };
    let mut problems = Vec::new();
    if let Some(unreachable) =
        list_matching(&|other| !report.peers.iter().any(|peer| peer.name == other.node.name.as_str()))
    {
        problems.push(format!(
            "the node cannot reach {unreachable}; connect their networks, or give their addresses in the file or in fabric.seeds"
        ));
    }
    if let Some(port) = report.port.as_ref().filter(|port| !port.vfs.is_empty()) {
        let lacks_medium =
            |other: &NodeReport<'_>| other.port.as_ref().is_none_or(|other_port| other_port.medium != port.medium);
        if let Some(servers) = list_matching(&|other| other.node.role.serves_gpus() && lacks_medium(other)) {
            let medium = &port.medium;
            problems.push(format!(
                "the VMs' virtual functions are on {medium}, where {servers} has no fabric port; set fabric.ports"
            ));
        }
    }
    problems
}
