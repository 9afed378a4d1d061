//! `outboard image`

use std::fs::File;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use outboard_config::Name;
use outboard_config::vm::{ImageName, Vm};
use outboard_dbus::vm_storage::ImageInfo;
use serde::Serialize;

use crate::cluster::{self, Cluster, report_outcome, run_concurrently};
use crate::confirm::confirm;
use crate::vm::client::{connect_agent, from_agent_error, provision_vm};
use crate::vm::storage::{format_size, query_hosts};
use crate::{table, upload};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Send a disk image to the hosts whose VMs start from it, with those VMs' identities and user data
    Push(Push),
    /// List the images on each host
    List(List),
    /// Delete an image from hosts. Existing disks are unaffected
    Delete(Delete),
}

#[derive(clap::Args)]
pub struct Push {
    /// A qcow2 or raw image
    file: PathBuf,
    /// The image's name in the cluster file [default: the file's name]
    #[arg(long)]
    name: Option<ImageName>,
    /// Send it to this node instead
    #[arg(long = "host", value_name = "NODE")]
    hosts: Vec<String>,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(clap::Args)]
pub struct List {
    /// The hosts to query [default: all]
    nodes: Vec<String>,
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(clap::Args)]
pub struct Delete {
    /// The image's name
    name: ImageName,
    /// Delete it only from this node [default: every host that has it]
    #[arg(long = "host", value_name = "NODE")]
    hosts: Vec<String>,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(Serialize)]
struct Row {
    host: String,
    #[serde(flatten)]
    image: ImageInfo,
}

pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Push(args) => push(args).await,
        Command::List(args) => list(args).await,
        Command::Delete(args) => delete(args).await,
    }
}

/// Returns the images on `hosts`, and whether every host responded.
async fn fetch_rows(cluster: &Cluster, hosts: &[String]) -> Result<(Vec<Row>, bool)> {
    let (rows, is_complete) = query_hosts(cluster, hosts, async |host: &Name, storage| {
        Ok(Vec::from_iter(storage.list_images().await?.into_iter().map(|image| Row { host: host.to_string(), image })))
    })
    .await?;
    Ok((rows.into_iter().flatten().collect(), is_complete))
}

async fn list(args: List) -> Result<ExitCode> {
    let (rows, is_complete) = fetch_rows(&args.cluster.open()?, &args.nodes).await?;
    let to_cells = |Row { host, image }: Row| {
        [image.name, host, image.file_system, format_size(image.allocated_bytes), image.disk_count.to_string()]
    };
    let text = if args.json {
        serde_json::to_string_pretty(&rows)?
    } else {
        table::render(["IMAGE", "HOST", "FILE SYSTEM", "USED", "DISKS"], rows.into_iter().map(to_cells))
    };
    writeln!(stdout(), "{text}")?;
    Ok(crate::runtime::exit_code_from_success(is_complete))
}

async fn delete(args: Delete) -> Result<ExitCode> {
    let (cluster, name) = (args.cluster.open()?, &args.name);
    let (rows, is_complete) = fetch_rows(&cluster, &args.hosts).await?;
    let mut hosts: Vec<_> =
        rows.into_iter().filter(|row| row.image.name == name.as_str()).map(|row| row.host).collect();
    hosts.dedup();
    ensure!(!hosts.is_empty(), "no queried host has the image {name}; `outboard image list` lists the images");
    confirm(&format!("Delete the image {name} from {}?", hosts.join(", ")), args.yes)?;
    let (_, all_deleted) = query_hosts(&cluster, &hosts, async |host: &Name, storage| {
        storage.delete_image(name.to_string()).await.map(|()| println!("{host}: deleted {name}"))
    })
    .await?;
    Ok(crate::runtime::exit_code_from_success(is_complete && all_deleted))
}

async fn push(args: Push) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    ensure!(args.file.is_file(), "{} is not a file", args.file.display());
    let name_from_file = || args.file.file_name().unwrap_or_default().to_string_lossy().parse().context("pass --name");
    let name = args.name.clone().map_or_else(name_from_file, Ok)?;
    let vms: Vec<&Vm> = cluster.file.config.vms.iter().filter(|vm| vm.image.name == name).collect();
    let mut hosts = cluster.select_nodes(&args.hosts)?;
    if args.hosts.is_empty() {
        hosts.retain(|node| vms.iter().any(|vm| vm.host == node.name));
        ensure!(
            !hosts.is_empty(),
            "no VM of {} has the image {name}; pass --name or --host",
            cluster.file.path.display()
        );
    }
    let push_to_host =
        async |host: &Name| report_outcome(host, push_image(&cluster, host, &args.file, &name, &vms).await);
    let results = run_concurrently(hosts.iter().map(|host| push_to_host(&host.name))).await;
    Ok(crate::runtime::exit_code_from_success(!results.contains(&false)))
}

async fn push_image(cluster: &Cluster, host: &Name, path: &Path, name: &ImageName, vms: &[&Vm]) -> Result<String> {
    let agent = connect_agent(cluster, host).await?;
    // Provisioning comes first, because a VM starts as soon as it has its image, and errors then show before the long
    // upload.
    for vm in vms.iter().filter(|vm| vm.host == *host) {
        provision_vm(cluster, &agent, vm).await?;
    }
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let size = file.metadata()?.len();
    let upload_id = agent.begin_image(name.to_string(), size).await.map_err(from_agent_error)?;
    upload::upload_in_chunks(file, async |chunk| agent.write_image(upload_id, chunk).await.map_err(from_agent_error))
        .await?;
    agent.finish_image(upload_id).await.map_err(from_agent_error)?;
    Ok(format!("has {name}, {} MiB", size.div_ceil(1 << 20)))
}
