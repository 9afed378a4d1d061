//! `outboard upgrade`

mod drain;
mod health;
mod list;
pub mod options;
mod problems;
mod retry;
pub mod slots;
pub mod trial;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use outboard_config::Node;
use outboard_dbus::Remote;
use outboard_dbus::upgrade::{UpgradeProxy, state};
use outboard_upgrade::{EXTENSION, Package};

use self::options::TrialOptions;
use self::slots::{find_inactive_slot, find_running_slot, query_slots};
use crate::cluster::{self, Cluster, from_dbus_error};
use crate::upload;

#[derive(clap::Args)]
pub struct Args {
    /// The directory that `image-build upgrade` wrote, or one file from it
    #[arg(required_unless_present = "list")]
    images: Option<PathBuf>,
    /// The nodes to upgrade, in this order [default: all]
    nodes: Vec<String>,
    /// Show the image in each node's slots, and change nothing
    #[arg(long, conflicts_with = "images")]
    list: bool,
    /// Print the list as JSON
    #[arg(long, requires = "list")]
    json: bool,
    #[command(flatten)]
    options: TrialOptions,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let nodes = cluster.select_nodes(&args.nodes)?;
    let Some(images) = &args.images else { return list::run(&cluster, &nodes, args.json).await };
    // All files are verified before any node is changed.
    let roles: BTreeMap<_, _> = nodes.iter().map(|node| (node.role.as_str(), node)).collect();
    let packages = roles.into_iter().map(|(role, node)| Ok((role, open_package(images, node)?)));
    let packages = packages.collect::<Result<BTreeMap<_, _>>>()?;
    let update_node =
        async |node: &Node| upgrade_node(&cluster, node, &packages[node.role.as_str()], &args.options).await;
    trial::update_sequentially(&cluster, &nodes, update_node).await?;
    crate::key::renew::renew_expiring_certificates(&cluster).await;
    Ok(ExitCode::SUCCESS)
}

/// Opens and verifies the upgrade file for the role of `node`. `images` is that file or its directory.
fn open_package(images: &Path, node: &Node) -> Result<Package> {
    let role = node.role.as_str();
    let path = if images.is_dir() { images.join(role).with_extension(EXTENSION) } else { images.to_owned() };
    let package = Package::open(&path).with_context(|| format!("cannot use {}", path.display()))?;
    let (path, name, package_role) = (path.display(), &node.name, &package.manifest.role);
    ensure!(
        package_role == role,
        "{path} is for the role {package_role:?}, but {name} has the role {role:?}; name only nodes with the file's role"
    );
    Ok(package)
}

async fn upgrade_node(cluster: &Cluster, node: &Node, package: &Package, options: &TrialOptions) -> Result<String> {
    let (remote, image) = (cluster.create_remote(node)?, &package.manifest.image);
    let slots = query_slots(&remote).await?;
    let Some((running, inactive)) = find_running_slot(&slots).zip(find_inactive_slot(&slots)) else {
        return Ok(
            "skipped, because the node boots from the network; restart `image-build serve`, then reboot the node"
                .to_owned(),
        );
    };
    if running.image == *image && running.state == state::GOOD {
        return Ok(format!("already runs {image:.8}"));
    }
    // After a failed trial boot the slot is written again, in case the disk caused the failure.
    if running.image != *image && (inactive.image != *image || inactive.state == state::FAILED) {
        println!("{}: sending {image:.8} to slot {:.1}", node.name, inactive.name);
        upload_package(&remote, package).await?;
    }
    trial::switch_image(&remote, image, options).await
}

async fn upload_package(remote: &Remote, package: &Package) -> Result<()> {
    let (upgrade, header) = (remote.connect_proxy::<UpgradeProxy<'_>>().await?, package.header.clone());
    let upload_id = upgrade.begin_upgrade(header.manifest, header.signature).await.map_err(from_dbus_error)?;
    let write_chunk = async |chunk| upgrade.write_upgrade(upload_id, chunk).await.map_err(from_dbus_error);
    upload::upload_in_chunks(package.open_payload()?, write_chunk).await?;
    upgrade.finish_upgrade(upload_id).await.map_err(from_dbus_error)
}
