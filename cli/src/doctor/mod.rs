//! `outboard doctor`

mod findings;
mod guest;
mod nodes;
mod vms;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use outboard_link::settings::ClientFile;

use self::findings::Findings;
use crate::cluster;

#[derive(clap::Args)]
pub struct Args {
    /// The nodes to examine [default: all, or in a guest the guest itself]
    nodes: Vec<String>,
    /// Examine this machine as a guest with this client file, even if it has a cluster file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["nodes", "cluster"])]
    client: Option<PathBuf>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let is_guest = args.nodes.is_empty() && !args.cluster.has_file();
    let all_findings = match args.client.or(ClientFile::default_path().filter(|_| is_guest)) {
        Some(path) => vec![guest::diagnose_guest(&path)],
        None => nodes::diagnose_nodes(&args.cluster.open()?, &args.nodes).await?,
    };
    let mut out = stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&all_findings)?)?;
    }
    for Findings { name, problems, warnings } in all_findings.iter().filter(|_| !args.json) {
        for problem in problems.iter().map(String::as_str).chain(problems.is_empty().then_some("no problem found")) {
            writeln!(out, "{name}: {}", problem.replace(char::is_control, " "))?;
        }
        for warning in warnings {
            writeln!(out, "{name}: warning: {warning}")?;
        }
    }
    Ok(crate::runtime::exit_code_from_success(all_findings.iter().all(|findings| findings.problems.is_empty())))
}
