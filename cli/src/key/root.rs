//! `outboard key rotate-root` and `outboard key recover-root`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use outboard_config::{Node, RootRotation, load_or_issue_node_identity};
use outboard_dbus::Remote;
use outboard_dbus::node::NodeProxy;
use outboard_identity::{Authority, Identity};
use tokio::time::{sleep, timeout};

use crate::cluster::{self, Cluster, ignore_disconnect, load_cluster_file, report_outcome, run_concurrently};
use crate::confirm::confirm;
use crate::vm::client::provision_vm;

/// A VM host first shuts its guests down, and a server's firmware can take minutes.
const REBOOT_TIMEOUT: Duration = Duration::from_secs(900);
const POLL_INTERVAL: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct RotateArgs {
    /// Do not contact this node, such as a packaged server. Copy its new key to it yourself
    #[arg(long, value_name = "NODE")]
    skip: Vec<String>,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(clap::Args)]
pub struct RecoverArgs {
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    /// The cluster file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub async fn rotate_root(args: RotateArgs) -> Result<ExitCode> {
    let file = args.cluster.load_file()?;
    args.skip.iter().try_for_each(|name| file.require_node(name).map(drop))?;
    let nodes: Vec<_> = file.config.nodes.iter().filter(|node| !args.skip.contains(&node.name.to_string())).collect();
    let rotation = RootRotation::new(file.keys());
    if !rotation.is_in_progress() {
        let old_root = Authority::load(&file.keys().authority_path())
            .context("a rotation needs the root key; if it is lost, run `outboard key recover-root`")?;
        let old_cluster = args.cluster.open_as(file.clone(), RootRotation::issue_old_admin(&old_root)?)?;
        let checks = run_concurrently(nodes.iter().map(|node| check_can_rotate(&old_cluster, node))).await;
        checks.into_iter().collect::<Result<()>>().context("nothing was changed")?;
        confirm("Replace every key of the cluster, and reboot all nodes at once?", args.yes)?;
        rotation.generate_keys(&file, Some(&old_root))?;
    }
    rotation.swap_keys()?;
    let (old_admin, endorsement) = rotation.load_old_credentials()?;
    let old_cluster = args.cluster.open_as(file.clone(), old_admin)?;
    let new_cluster = args.cluster.open_as(file.clone(), Identity::load(&file.keys().admin_path())?)?;
    let rotate = async |node: &&Node| {
        report_outcome(&node.name, rotate_node(&old_cluster, &new_cluster, node, &endorsement).await)
    };
    let is_complete = !run_concurrently(nodes.iter().map(rotate)).await.contains(&false);
    ensure!(is_complete, "some nodes still have the old root; run this command again when they are reachable");
    println!("The old keys are in {}.", rotation.finish()?.display());
    println!("Run `outboard config apply`, and give each admin, reader, tenant and skipped node its new key file.");
    Ok(ExitCode::SUCCESS)
}

async fn check_can_rotate(cluster: &Cluster, node: &Node) -> Result<()> {
    let name = &node.name;
    let bus =
        cluster.connect(node).await.with_context(|| format!("cannot reach {name}; start it, or pass --skip {name}"))?;
    // Release 0.1.0 has neither this property nor ReplaceRoot.
    let digest = Remote::create_proxy::<NodeProxy<'_>>(&bus).await?.config_sync_digest().await;
    digest.map(drop).with_context(|| format!("the release on {name} cannot rotate its root; upgrade it"))
}

async fn rotate_node(old_cluster: &Cluster, new_cluster: &Cluster, node: &Node, endorsement: &str) -> Result<String> {
    if new_cluster.connect(node).await.is_ok() {
        return Ok("has the new root already".to_owned());
    }
    let (bus, file) = (old_cluster.connect(node).await?, &new_cluster.file);
    // These VMs then start with their new keys after the reboot.
    for vm in file.config.vms.iter().filter(|vm| vm.host == node.name && !vm.gpus.is_empty()) {
        if let Err(error) = provision_vm(old_cluster, &Remote::create_proxy(&bus).await?, vm).await {
            eprintln!("{0}: {error:#}\n  Run `outboard vm restart {0}` after the rotation.", vm.name);
        }
    }
    let key_file = load_or_issue_node_identity(&file.keys(), &node.name)?.to_pem();
    let proxy: NodeProxy<'_> = Remote::create_proxy(&bus).await?;
    ignore_disconnect(proxy.replace_root(key_file, endorsement.to_owned()).await)?;
    println!("{}: rebooting", node.name);
    let wait_for_reboot = async {
        while new_cluster.connect(node).await.is_err() {
            sleep(POLL_INTERVAL).await;
        }
    };
    timeout(REBOOT_TIMEOUT, wait_for_reboot)
        .await
        .context("no response under the new root; a netbooted node needs the new signer.pem, and may need approval")?;
    Ok("has the new root".to_owned())
}

pub fn recover_root(args: &RecoverArgs) -> Result<ExitCode> {
    let file = load_cluster_file(args.config.as_deref())?;
    let (keys, rotation) = (file.keys(), RootRotation::new(file.keys()));
    confirm("Replace every key of the cluster? No node is reachable until its new key is copied to it.", args.yes)?;
    if !rotation.is_in_progress() {
        rotation.generate_keys(&file, None)?;
    }
    rotation.swap_keys()?;
    println!("Wrote a new root and new keys. Any old ones are in {}.", rotation.finish()?.display());
    println!("With each node off, copy its key over keys/nodes/NAME.pem on its EFI partition, labelled OUTBOARD:");
    file.config.nodes.iter().for_each(|node| println!("  {}", keys.node_path(&node.name).display()));
    println!("Then run `outboard config apply`, and `outboard vm restart` for each VM that has GPUs.");
    Ok(ExitCode::SUCCESS)
}
