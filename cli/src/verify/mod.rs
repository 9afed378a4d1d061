//! `outboard verify`

pub mod cuda;
mod findings;
pub mod probe;

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use outboard_config::{Endpoint, KeyDirectory, Node};
use outboard_dbus::Remote;
use outboard_dbus::fabric::FabricProxy;
use outboard_identity::node_server_name;
use outboard_link::TlsSession;
use outboard_protocol::handshake::ClientHello;
use outboard_topology::{Gpu, Topology};
use serde::Serialize;

use self::findings::{Cause, Finding, check_path, check_server, get_port_rate};
use self::probe::{Measurement, PROGRAM_TIMEOUT, Probe};
use crate::cluster::{self, Cluster, from_dbus_error, select_identity_path};
use crate::table;

#[derive(clap::Args)]
pub struct Args {
    /// The VM hosts to measure from [default: all, or this machine if the cluster has none]
    #[arg(long, value_name = "NODE", conflicts_with = "local")]
    from: Vec<String>,
    /// Measure from this machine instead
    #[arg(long)]
    local: bool,
    /// The GPU servers to measure [default: all]
    #[arg(long, value_name = "NODE")]
    to: Vec<String>,
    /// Print the report as JSON, with each machine's topology
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(Serialize)]
struct ServerReport {
    name: String,
    topology: Topology,
    findings: Vec<Finding>,
    paths: Vec<PathReport>,
}

#[derive(Serialize)]
struct PathReport {
    host: String,
    gpu: String,
    measurement: Option<Measurement>,
    port_bytes_per_second: Option<f64>,
    findings: Vec<Finding>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let mut hosts = select_nodes(&cluster, &args.from, "VM host", |node| node.role.hosts_vms())?;
    let servers = select_nodes(&cluster, &args.to, "GPU server", |node| node.role.serves_gpus())?;
    ensure!(!servers.is_empty(), "the cluster file has no GPU server");
    hosts.retain(|_| !args.local);
    let hosts: Vec<_> = if hosts.is_empty() { vec![None] } else { hosts.into_iter().map(Some).collect() };
    let identity_path =
        select_identity_path(args.cluster.identity.as_deref(), &cluster.file, &[KeyDirectory::admin_path]);
    let local_probe = Probe { file: &cluster.file, identity_path: &identity_path, host: None };

    // One path at a time, so that no measurement takes bandwidth from another.
    let mut reports = Vec::new();
    for server in servers {
        let mut report = inspect_server(&cluster, server);
        for (host, gpu) in hosts.iter().flat_map(|host| report.topology.gpus.iter().map(move |gpu| (host, gpu))) {
            let result = match host {
                Some(host) => measure_from_host(&cluster, host, server, gpu).await,
                None => local_probe.measure(server, &gpu.uuid).await,
            };
            report.paths.push(build_path_report(*host, gpu, &report.topology, result));
        }
        reports.push(report);
    }
    let text = if args.json { serde_json::to_string_pretty(&reports)? } else { render_reports(&reports) };
    writeln!(stdout(), "{text}")?;
    Ok(crate::runtime::exit_code_from_success(!list_findings(&reports).any(|(_, finding)| finding.is_problem)))
}

fn select_nodes<'a>(
    cluster: &'a Cluster,
    names: &[String],
    role: &str,
    has_role: fn(&Node) -> bool,
) -> Result<Vec<&'a Node>> {
    let (nodes, others): (Vec<_>, Vec<_>) = cluster.select_nodes(names)?.into_iter().partition(|node| has_role(node));
    ensure!(names.is_empty() || others.is_empty(), "{} is not a {role}", others[0].name);
    Ok(nodes)
}

fn inspect_server(cluster: &Cluster, server: &Node) -> ServerReport {
    let address = Endpoint { port: server.gpu_port, ..cluster.get_endpoint(server) }.to_string();
    let fetch_topology = || {
        let mut session =
            TlsSession::open(&address, &cluster.identity.client_config()?, &node_server_name(&server.name))?;
        session.socket().set_read_timeout(Some(PROGRAM_TIMEOUT))?;
        let topology: Topology = session.request(&ClientHello::Topology)?;
        if topology.gpus.is_empty() { Err(anyhow!("the server has no GPU")) } else { Ok(topology) }
    };
    let (findings, topology) = match fetch_topology() {
        Ok(topology) => (check_server(&topology), topology),
        Err(error) => (
            vec![Finding::problem(Cause::Failure, format!("cannot list the GPUs of {address}: {error}"))],
            Topology::default(),
        ),
    };
    ServerReport { name: server.name.to_string(), topology, findings, paths: Vec::new() }
}

async fn measure_from_host(cluster: &Cluster, host: &Node, server: &Node, gpu: &Gpu) -> Result<Measurement> {
    // The program runs twice if RDMA fails.
    let bus = cluster.create_remote(host)?.connect_for_slow_calls(3 * PROGRAM_TIMEOUT).await?;
    let fabric: FabricProxy<'_> = Remote::create_proxy(&bus).await?;
    let json = fabric.probe_gpu(server.name.to_string(), gpu.uuid.clone()).await.map_err(from_dbus_error)?;
    Ok(serde_json::from_str(&json)?)
}

fn build_path_report(host: Option<&Node>, gpu: &Gpu, server: &Topology, result: Result<Measurement>) -> PathReport {
    PathReport {
        host: host.map_or_else(|| "this machine".into(), |host| host.name.to_string()),
        gpu: gpu.uuid.clone(),
        port_bytes_per_second: result.as_ref().ok().and_then(|measurement| get_port_rate(measurement, server)),
        findings: match &result {
            Ok(measurement) => check_path(measurement, server, gpu),
            Err(error) => vec![Finding::problem(Cause::Failure, format!("{error:#}"))],
        },
        measurement: result.ok(),
    }
}

/// Yields each finding with the name of its server or path.
fn list_findings(reports: &[ServerReport]) -> impl Iterator<Item = (String, &Finding)> {
    reports.iter().flat_map(|report| {
        let of_paths = report.paths.iter().flat_map(|path| {
            path.findings.iter().map(|finding| (format!("{} to {} {}", path.host, report.name, path.gpu), finding))
        });
        report.findings.iter().map(|finding| (report.name.clone(), finding)).chain(of_paths)
    })
}

fn render_reports(reports: &[ServerReport]) -> String {
    let format_rate = |bytes_per_second: f64| format!("{:.2}", bytes_per_second / 1e9);
    let render_row = |server: &str, path: &PathReport| {
        let [link, round_trip, upload, download] = match &path.measurement {
            Some(Measurement { link, speed, .. }) => [
                link.to_string(),
                format!("{:.1}", speed.round_trip_microseconds),
                format_rate(speed.upload_bytes_per_second),
                format_rate(speed.download_bytes_per_second),
            ],
            None => ["failed", "", "", ""].map(String::from),
        };
        let port_rate = path.port_bytes_per_second.map(format_rate).unwrap_or_default();
        [path.host.clone(), server.to_owned(), path.gpu.clone(), link, round_trip, upload, download, port_rate]
    };
    let rows = reports.iter().flat_map(|report| report.paths.iter().map(|path| render_row(&report.name, path)));
    let header = ["FROM", "SERVER", "GPU", "LINK", "ROUND TRIP US", "UP GB/S", "DOWN GB/S", "PORT GB/S"];
    let mut lines: Vec<_> = list_findings(reports)
        .map(|(subject, finding)| {
            let prefix = if finding.is_problem { "" } else { "warning: " };
            format!("{subject}: {prefix}{}", finding.message).replace(char::is_control, " ")
        })
        .collect();
    if !list_findings(reports).any(|(_, finding)| finding.is_problem) {
        lines.push("Every result is correct, and no problem was found.".into());
    }
    format!("{}\n\n{}", table::render(header, rows), lines.join("\n"))
}
