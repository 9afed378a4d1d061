//! `image-build approve`

use anyhow::Result;
use outboard_enroll::Code;

use crate::netboot::approvals;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: super::options::Cluster,
    /// The node's name in the cluster file
    name: String,
    /// The enrollment code on that machine's console. It replaces any code that was approved before
    code: Code,
}

pub fn run(args: &Args) -> Result<()> {
    let file = args.cluster.load()?;
    let node = file.require_node(&args.name)?;
    approvals::write_approval(&file.keys(), &node.name, args.code, None)?;
    log::info!("the machine that shows {} may enroll as {}", args.code, node.name);
    Ok(())
}
