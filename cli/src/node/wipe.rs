//! `outboard node wipe`

use anyhow::{Context, Result};
use outboard_config::Node;
use outboard_dbus::node::NodeProxy;
use outboard_dbus::vm_storage::file_system;

use super::disks::check_no_disks;
use crate::cluster::{self, Cluster, from_dbus_error};
use crate::confirm::confirm;

#[derive(clap::Args)]
pub struct Args {
    /// The node whose boot disk to erase. Its data disk is not changed
    node: String,
    /// Power the node off afterwards, instead of rebooting it
    #[arg(long)]
    power_off: bool,
    /// Continue although the boot disk has VM disks, which are erased
    #[arg(long)]
    abandon_disks: bool,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> Result<()> {
    let cluster = args.cluster.open()?;
    let node = cluster.file.require_node(&args.node)?;
    if !args.abandon_disks {
        check_no_disks(&cluster, node, |disk| disk.file_system != file_system::DATA_DISK).await?;
    }
    confirm(&format!("Stop everything on {}, and permanently erase its boot disk?", node.name), args.yes)?;
    wipe_node(&cluster, node, args.power_off).await
}

pub async fn wipe_node(cluster: &Cluster, node: &Node, power_off: bool) -> Result<()> {
    let proxy: NodeProxy<'_> = cluster.create_remote(node)?.connect_proxy().await?;
    proxy.wipe(power_off).await.map_err(from_dbus_error).with_context(|| format!("cannot wipe {}", node.name))?;
    println!("{}: erasing the boot disk, and then {}", node.name, if power_off { "turning off" } else { "rebooting" });
    Ok(())
}
