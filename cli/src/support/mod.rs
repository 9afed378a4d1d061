//! `outboard support`
//!
//! The bundle contains the output of this program's own commands. No key file is read into it, and the rest is scrubbed.

mod scrub;

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use outboard_common::fs::{AtomicFile, MODE_PRIVATE};
use outboard_config::{Endpoint, Node};
use tempfile::TempDir;
use tokio::process::Command;

use self::scrub::Scrubber;
use crate::cluster::{self, Cluster};
use crate::files::create_private_temp_dir;

const ARCHIVE_ROOT: &str = "outboard-support";
/// Each query is a process.
const MAX_CONCURRENT_QUERIES: usize = 16;
const GPU_QUERIES: [(&str, &str); 2] = [("gpus.json", "gpu list --json"), ("leases.json", "gpu leases --json")];
const CLUSTER_QUERIES: [(&str, &str); 5] = [
    ("slots.json", "upgrade --list --json"),
    ("vms.json", "vm list --json"),
    ("certificates.json", "key list --json"),
    ("node-certificates.json", "key list --nodes --json"),
    ("doctor.txt", "doctor"),
];
/// The node's name is appended to each command.
const NODE_QUERIES: [(&str, &str); 4] = [
    ("status.json", "status --json"),
    ("fabric.json", "fabric --json"),
    ("log.txt", "logs"),
    ("previous-log.txt", "logs --previous"),
];

#[derive(clap::Args)]
pub struct Args {
    /// The nodes whose logs and state to include [default: all]
    nodes: Vec<String>,
    /// The archive to write [default: outboard-support-TIME.tar.gz]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    cluster: cluster::Args,
}

/// One run of this program, and the file in the bundle that gets its output.
struct Query {
    file: String,
    arguments: Vec<String>,
}

/// The directory that becomes the archive. Everything in it is scrubbed.
struct Bundle {
    staging: TempDir,
    scrubber: Scrubber,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let now = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S");
    let path = args.out.unwrap_or_else(|| format!("{ARCHIVE_ROOT}-{now}.tar.gz").into());
    let archive = AtomicFile::create(&path, MODE_PRIVATE)?;

    let mut bundle = Bundle { staging: create_private_temp_dir()?, scrubber: Scrubber::default() };
    let mut queries = vec![Query::new("doctor.txt", "doctor", &[])];
    if args.cluster.has_file() || !args.nodes.is_empty() {
        let cluster = args.cluster.open()?;
        let mut config = cluster.file.config.clone();
        bundle.scrubber.extract_secrets(&mut config);
        // The parsed config is saved, because comments in the text may contain secrets.
        bundle.add_file("config.txt", &format!("{config:#?}\n"))?;
        queries = build_cluster_queries(&cluster, &cluster.select_nodes(&args.nodes)?);
    }
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let system = read("/proc/version") + &read("/etc/os-release");
    bundle.add_file("this-machine.txt", &format!("outboard {}\n{system}", env!("CARGO_PKG_VERSION")))?;
    let options = args.cluster.to_file_arguments();
    let results = stream::iter(&queries).map(|query| bundle.run_query(query, &options));
    results.buffer_unordered(MAX_CONCURRENT_QUERIES).try_collect::<()>().await?;

    let mut tar = Command::new("tar");
    tar.args(["-czf", "-", ARCHIVE_ROOT]).current_dir(&bundle.staging).stdout(archive.as_file().try_clone()?);
    ensure!(
        tar.status().await.context("cannot run tar; is it installed?")?.success(),
        "cannot write {}",
        path.display()
    );
    archive.commit()?;
    println!("Wrote {}. It names your machines, addresses and tenants, and holds no key.", path.display());
    Ok(ExitCode::SUCCESS)
}

fn build_cluster_queries(cluster: &Cluster, nodes: &[&Node]) -> Vec<Query> {
    // `--at` gives a node's gateway, and `outboard gpu` accepts only GPU servers, at their GPU port.
    let (mut gateways, mut gpu_ports) = (Vec::new(), Vec::new());
    for node in &cluster.file.config.nodes {
        let Some(endpoint) = cluster.overrides.get_endpoint(node) else { continue };
        gateways.push(format!("--at={}={endpoint}", node.name));
        if node.role.serves_gpus() {
            gpu_ports.push(format!("--at={}={}", node.name, Endpoint { port: node.gpu_port, ..endpoint }));
        }
    }
    let mut queries = Vec::from(GPU_QUERIES.map(|(file, command)| Query::new(file, command, &gpu_ports)));
    queries.extend(CLUSTER_QUERIES.map(|(file, command)| Query::new(file, command, &gateways)));
    for Node { name, .. } in nodes {
        let query =
            |(file, command)| Query::new(&format!("nodes/{name}/{file}"), &format!("{command} {name}"), &gateways);
        queries.extend(NODE_QUERIES.map(query));
    }
    queries
}

impl Query {
    fn new(file: &str, command: &str, options: &[String]) -> Self {
        let arguments = command.split(' ').map(String::from).chain(options.iter().cloned()).collect();
        Self { file: file.to_owned(), arguments }
    }
}

impl Bundle {
    fn add_file(&self, file: &str, text: &str) -> Result<()> {
        let path = self.staging.path().join(ARCHIVE_ROOT).join(file);
        let result =
            fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(&path, self.scrubber.scrub_text(text)));
        result.with_context(|| format!("cannot write {}", path.display()))
    }

    /// Saves a query's output and errors. A query that fails is useful information, so it is not an error.
    async fn run_query(&self, Query { file, arguments }: &Query, options: &[OsString]) -> Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        let output = command.args(arguments).args(options).stdin(Stdio::null()).kill_on_drop(true).output().await;
        let output = output.with_context(|| format!("cannot run `outboard {}`", arguments.join(" ")))?;
        if !output.stderr.is_empty() {
            self.add_file(&format!("{file}.errors"), &String::from_utf8_lossy(&output.stderr))?;
        }
        self.add_file(file, &String::from_utf8_lossy(&output.stdout))
    }
}
