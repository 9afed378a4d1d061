//! `outboard vm disks`, `outboard vm delete` and `outboard vm reset`

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use outboard_config::Name;
use outboard_dbus::vm::state;
use outboard_dbus::vm_storage::{DiskInfo, FileSystemInfo};
use serde::Serialize;

use super::client::{connect_agent, from_agent_error, provision_vm, wait_for_state};
use super::storage::{DiskArgs, connect_storage, format_size, query_hosts};
use crate::cluster;
use crate::confirm::confirm;
use crate::table;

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
    #[command(flatten)]
    disk: DiskArgs,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
}

#[derive(clap::Args)]
pub struct Reset {
    /// The VM whose disk to replace
    vm: String,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(Serialize)]
struct HostDisks {
    host: String,
    file_systems: Vec<FileSystemInfo>,
    disks: Vec<DiskInfo>,
}

pub async fn list(args: List) -> Result<ExitCode> {
    let (hosts, is_complete) = query_hosts(&args.cluster.open()?, &args.nodes, async |host: &Name, storage| {
        let (file_systems, disks) = (storage.list_file_systems().await?, storage.list_disks().await?);
        Ok(HostDisks { host: host.to_string(), file_systems, disks })
    })
    .await?;
    writeln!(stdout(), "{}", if args.json { serde_json::to_string_pretty(&hosts)? } else { render_tables(&hosts) })?;
    Ok(crate::runtime::exit_code_from_success(is_complete))
}

fn render_tables(hosts: &[HostDisks]) -> String {
    let (mut disk_rows, mut space_rows) = (Vec::new(), Vec::new());
    for HostDisks { host, file_systems, disks } in hosts {
        for disk in disks {
            let (size, used) = (format_size(disk.virtual_bytes), format_size(disk.allocated_bytes));
            let cells = [&disk.vm, host, &disk.file_system, &disk.state, &size, &used, &disk.problem];
            disk_rows.push(cells.map(String::clone));
        }
        for FileSystemInfo { name, total_bytes, available_bytes } in file_systems {
            space_rows.push([host.clone(), name.clone(), format_size(*total_bytes), format_size(*available_bytes)]);
        }
    }
    let disks = table::render(["VM", "HOST", "FILE SYSTEM", "STATE", "SIZE", "USED", "NOTE"], disk_rows);
    format!("{disks}\n\n{}", table::render(["HOST", "FILE SYSTEM", "SIZE", "AVAILABLE"], space_rows))
}

pub async fn delete(args: Delete) -> Result<ExitCode> {
    let ((host, storage), vm) = (args.disk.connect().await?, &args.disk.vm);
    confirm(&format!("Permanently delete the disk and snapshots of {vm} on {host}?"), args.yes)?;
    storage.delete_disk(vm.to_string()).await.map_err(from_agent_error)?;
    println!("{vm}: deleted the disk on {host}");
    Ok(ExitCode::SUCCESS)
}

pub async fn reset(args: Reset) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    let vm = cluster.file.require_vm(&args.vm)?;
    let (name, host, image) = (&vm.name, &vm.host, &vm.image.name);
    let question = format!("Permanently delete any disk and snapshots of {name} on {host}, and start it from {image}?");
    confirm(&question, args.yes)?;
    let agent = connect_agent(&cluster, host).await?;
    // Provisioning comes first, so that a missing key or user data file is reported while the disk still exists.
    provision_vm(&cluster, &agent, vm).await?;
    connect_storage(&cluster, host).await?.reset_disk(name.to_string()).await.map_err(from_agent_error)?;
    agent.start(name.to_string()).await.map_err(from_agent_error)?;
    let result = wait_for_state(&agent, name, state::RUNNING).await;
    Ok(crate::runtime::exit_code_from_success(cluster::report_outcome(name, result)))
}
