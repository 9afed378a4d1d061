//! `outboard config check`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use outboard_config::{ClusterFile, Error};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// The cluster file [default: $OUTBOARD_CONFIG, ~/.config/outboard/cluster.toml or /etc/outboard/cluster.toml]
    file: Option<PathBuf>,
    /// The same as FILE
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let path = args.file.clone().or(args.config.clone()).or_else(ClusterFile::default_path);
    let path = path.with_context(crate::cluster::describe_missing_cluster_file)?;
    match ClusterFile::load(&path).and_then(|file| file.check_user_data_files().map(|()| file)) {
        Ok(_) if args.json => println!("{}", json!({ "valid": true, "problems": [] })),
        Ok(ClusterFile { config, .. }) => {
            let nodes: Vec<&str> = config.nodes.iter().map(|node| node.name.as_str()).collect();
            println!("The file is valid: cluster {}, with {}.", config.cluster.name, nodes.join(", "));
        }
        Err(Error::Invalid { problems, .. }) if args.json => {
            println!("{}", json!({ "valid": false, "problems": problems.0 }));
            return Ok(ExitCode::FAILURE);
        }
        Err(error) => return Err(error.into()),
    }
    Ok(ExitCode::SUCCESS)
}
