//! `outboard node remove`

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, bail};
use outboard_config::{Name, Node, edit};
use outboard_identity::{Certificate, Role};

use super::disks::check_no_disks;
use super::wipe::wipe_node;
use crate::cluster::{self, Cluster};
use crate::config::apply::apply_edited_text;
use crate::confirm::confirm;
use crate::key::inventory::find_certificates_by_name;
use crate::key::revoke::{describe_key, format_revoked_tables};

#[derive(clap::Args)]
pub struct Args {
    /// The node to remove
    node: String,
    #[command(flatten)]
    options: RemoveOptions,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(clap::Args)]
pub struct RemoveOptions {
    /// Also erase the node's boot disk, and power it off
    #[arg(long)]
    wipe: bool,
    /// Continue although the node has VM disks, or cannot be asked for them
    #[arg(long)]
    abandon_disks: bool,
    /// Do not ask for confirmation
    #[arg(long)]
    pub yes: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let cluster = args.cluster.open()?;
    remove_node(&cluster, cluster.file.require_node(&args.node)?, &args.options).await
}

pub async fn remove_node(cluster: &Cluster, node: &Node, options: &RemoveOptions) -> Result<()> {
    let (file, name) = (&cluster.file, &node.name);
    if let Some(vm) = file.config.vms.iter().find(|vm| vm.host == *name) {
        bail!("{name} is the host of {}; run `outboard node replace {name} NEW`, or move or remove its VMs", vm.name);
    }
    if !options.abandon_disks {
        check_no_disks(cluster, node, |_| true).await?;
    }
    let text = edit::remove_node(file, name)
        .with_context(|| format!("cannot remove {name} from {}; remove it manually, and apply", file.path.display()))?;
    if options.wipe {
        confirm(&format!("Permanently erase the boot disk of {name}?"), options.yes)?;
    }
    apply_with_revocation(cluster, text, name, fetch_certificate(cluster, node).await.ok(), options.yes).await?;
    if options.wipe { wipe_node(cluster, node, true).await } else { Ok(()) }
}

pub async fn fetch_certificate(cluster: &Cluster, node: &Node) -> Result<Certificate> {
    Ok(cluster.create_remote(node)?.connect_with_certificate().await?.1)
}

/// Applies `text` with every key of the node `name` revoked. `presented` is the node's own certificate, which may be on
/// record only at the netboot server.
pub async fn apply_with_revocation(
    cluster: &Cluster,
    text: String,
    name: &Name,
    presented: Option<Certificate>,
    assume_yes: bool,
) -> Result<()> {
    let keys = cluster.file.keys();
    let is_node_key = |key: &Certificate| key.holder.as_ref().is_some_and(|holder| holder.role == Role::Node);
    let certificates = find_certificates_by_name(&keys, name.as_str()).into_iter().chain(presented).filter(is_node_key);
    let descriptions: BTreeSet<_> = certificates.map(|certificate| describe_key(&certificate)).collect();
    let tables = format_revoked_tables(&cluster.file.config, &Vec::from_iter(descriptions));
    apply_edited_text(cluster, text + &tables, assume_yes).await?;
    // A later node with this name is then issued a new key. If this fails, the file is reported as revoked.
    let _ = fs::remove_file(keys.node_path(name));
    Ok(())
}
