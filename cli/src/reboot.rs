//! `outboard reboot`

use std::process::ExitCode;

use anyhow::Result;
use outboard_dbus::node::NodeProxy;

use crate::cluster::{self, from_dbus_error, report_outcome, run_concurrently};

#[derive(clap::Args)]
pub struct Args {
    /// The nodes to restart. Programs that use their GPUs fail
    #[arg(required = true)]
    nodes: Vec<String>,
    /// Power the nodes off instead of restarting them
    #[arg(long)]
    power_off: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let nodes = cluster.select_nodes(&args.nodes)?;
    let halt_node = async |node| -> Result<String> {
        let node: NodeProxy<'_> = cluster.create_remote(node)?.connect_proxy().await?;
        if args.power_off { node.power_off().await } else { node.reboot().await }.map_err(from_dbus_error)?;
        Ok(if args.power_off { "turning off" } else { "rebooting" }.to_owned())
    };
    let successes =
        run_concurrently(nodes.iter().map(async |&node| report_outcome(&node.name, halt_node(node).await))).await;
    Ok(crate::runtime::exit_code_from_success(!successes.contains(&false)))
}
