//! `outboard config diff`

use std::collections::BTreeMap;
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use diffy::DiffOptions;
use serde_json::json;

use super::node_configs::fetch_node_configs;
use crate::cluster;

#[derive(clap::Args)]
pub struct Args {
    /// The cluster file to compare with [default: the one that --config names]
    file: Option<PathBuf>,
    /// Print each node's difference as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (cluster, desired) = args.cluster.open_for(args.file.as_deref())?;
    let results = fetch_node_configs(&cluster, &desired.config).await;
    let mut json_rows = Vec::new();
    // Most nodes run the same text, so each text is shown once.
    let mut nodes_by_text = BTreeMap::<&str, Vec<&str>>::new();
    for (node, result) in desired.config.nodes.iter().zip(&results) {
        match result {
            Ok(current) => nodes_by_text.entry(&current.active.revision.text).or_default().push(node.name.as_str()),
            Err(error) if args.json => json_rows.push(json!({ "name": node.name, "error": format!("{error:#}") })),
            Err(error) => eprintln!("{}: {error:#}", node.name),
        }
    }
    for (&text, names) in &nodes_by_text {
        // A file saved on Windows would otherwise differ in every line.
        let (old, new) = (text.replace("\r\n", "\n"), desired.text.replace("\r\n", "\n"));
        let (nodes, path) = (names.join(", "), desired.path.display().to_string());
        let patch = DiffOptions::new()
            .set_original_filename(nodes.clone())
            .set_modified_filename(path)
            .create_patch(&old, &new);
        let diff = if old == new { String::new() } else { patch.to_string() };
        if args.json {
            json_rows
                .extend(names.iter().map(|name| json!({ "name": name, "same": text == desired.text, "diff": diff })));
        } else if diff.is_empty() {
            writeln!(
                stdout(),
                "{nodes}: {}",
                if text == desired.text { "no difference" } else { "only line endings differ" }
            )?;
        } else {
            write!(stdout(), "{diff}")?;
        }
    }
    if args.json {
        writeln!(stdout(), "{:#}", json!(json_rows))?;
    }
    Ok(crate::runtime::exit_code_from_success(
        results.iter().all(Result::is_ok) && nodes_by_text.keys().all(|&text| text == desired.text),
    ))
}
