//! `outboard init`

use std::path::PathBuf;
use std::process::ExitCode;

use outboard_config::Name;
use outboard_config::{NewCluster, create_cluster};

#[derive(clap::Args)]
pub struct Args {
    /// The directory to write cluster.toml and keys/ into
    dir: PathBuf,
    /// The cluster's name
    #[arg(long, default_value_t = NewCluster::default().name)]
    name: Name,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let file = create_cluster(&args.dir, &NewCluster { name: args.name, ..NewCluster::default() })?;
    let file = file.display();
    println!("Wrote {file} and the cluster's keys. Keep keys/authority.pem private: it can issue any identity.");
    println!("Serve this machine's GPUs:  gpu-serverd --config {file}");
    println!("Run a program on them:      outboard run --config {file} -- CMD");
    Ok(ExitCode::SUCCESS)
}
