//! `outboard key list`

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use outboard_config::Config;
use outboard_identity::Certificate;
use serde::Serialize;

use super::expiry::format_date;
use super::inventory::load_certificates;
use crate::cluster::{self, run_concurrently};
use crate::runtime::exit_code_from_success;
use crate::table;

#[derive(clap::Args)]
pub struct Args {
    /// Show the certificates of the running nodes, instead of those in the keys directory
    #[arg(long)]
    nodes: bool,
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(Serialize)]
struct Row {
    /// A path or a node's name.
    #[serde(rename = "place")]
    source: String,
    holder: String,
    expires: String,
    state: &'static str,
    fingerprint: String,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let file = args.cluster.load_file()?;
    let results: Vec<(String, Result<Certificate>)> = if args.nodes {
        let cluster = args.cluster.open()?;
        let fetch_certificate = async |node| Ok(cluster.create_remote(node)?.connect_with_certificate().await?.1);
        let nodes = cluster.file.config.nodes.iter();
        run_concurrently(nodes.map(async |node| (node.name.to_string(), fetch_certificate(node).await))).await
    } else {
        let certificates = load_certificates(&file.keys()).into_iter();
        certificates.map(|(path, result)| (path.display().to_string(), result.map_err(Into::into))).collect()
    };
    let (mut rows, source_count) = (Vec::new(), results.len());
    for (source, result) in results {
        match result {
            Ok(certificate) => rows.push(build_row(source, certificate, &file.config)),
            Err(error) => eprintln!("{source}: {error:#}"),
        }
    }
    let to_cells = |row: &Row| [&row.source, &row.holder, &row.expires, row.state, &row.fingerprint].map(String::from);
    let header = ["PLACE", "HOLDER", "EXPIRES", "STATE", "FINGERPRINT"];
    let text =
        if args.json { serde_json::to_string_pretty(&rows)? } else { table::render(header, rows.iter().map(to_cells)) };
    writeln!(stdout(), "{text}")?;
    Ok(exit_code_from_success(rows.len() == source_count))
}

fn build_row(source: String, certificate: Certificate, config: &Config) -> Row {
    let state = if config.is_revoked(&certificate.fingerprint) {
        "revoked"
    } else if certificate.remaining_validity().is_zero() {
        "expired"
    } else {
        "valid"
    };
    let (holder, expires) = (certificate.describe_holder(), format_date(certificate.expiry));
    Row { source, holder, expires, state, fingerprint: certificate.fingerprint }
}
