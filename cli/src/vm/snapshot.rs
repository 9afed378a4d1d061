//! `outboard vm snapshot`

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use outboard_config::Name;
use outboard_dbus::vm_storage::SnapshotInfo;

use super::client::from_agent_error;
use super::storage::DiskArgs;
use crate::confirm::confirm;
use crate::table;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the snapshots of a VM's disk
    List {
        #[command(flatten)]
        disk: DiskArgs,
        /// Print everything as JSON
        #[arg(long)]
        json: bool,
    },
    /// Take a snapshot of a stopped VM's disk
    Create(SnapshotArgs),
    /// Revert a stopped VM's disk to a snapshot
    Restore(DestructiveArgs),
    /// Delete a snapshot of a stopped VM's disk
    Delete(DestructiveArgs),
}

#[derive(clap::Args)]
pub struct SnapshotArgs {
    #[command(flatten)]
    disk: DiskArgs,
    /// The snapshot's name
    name: Name,
}

#[derive(clap::Args)]
pub struct DestructiveArgs {
    #[command(flatten)]
    snapshot: SnapshotArgs,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
}

pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::List { disk, json } => {
            let snapshots =
                disk.connect().await?.1.list_snapshots(disk.vm.to_string()).await.map_err(from_agent_error)?;
            let text = if json { serde_json::to_string_pretty(&snapshots)? } else { render_table(snapshots) };
            writeln!(stdout(), "{text}")?;
        }
        Command::Create(SnapshotArgs { disk, name }) => {
            let ((_, storage), vm) = (disk.connect().await?, &disk.vm);
            storage.create_snapshot(vm.to_string(), name.to_string()).await.map_err(from_agent_error)?;
            println!("{vm}: created the snapshot {name}");
        }
        Command::Restore(DestructiveArgs { snapshot: SnapshotArgs { disk, name }, yes }) => {
            let ((_, storage), vm) = (disk.connect().await?, &disk.vm);
            confirm(&format!("Discard everything that {vm} has written since the snapshot {name}?"), yes)?;
            storage.restore_snapshot(vm.to_string(), name.to_string()).await.map_err(from_agent_error)?;
            println!("{vm}: restored the snapshot {name}");
        }
        Command::Delete(DestructiveArgs { snapshot: SnapshotArgs { disk, name }, yes }) => {
            let ((_, storage), vm) = (disk.connect().await?, &disk.vm);
            confirm(&format!("Permanently delete the snapshot {name} of {vm}?"), yes)?;
            storage.delete_snapshot(vm.to_string(), name.to_string()).await.map_err(from_agent_error)?;
            println!("{vm}: deleted the snapshot {name}");
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn render_table(snapshots: Vec<SnapshotInfo>) -> String {
    let to_cells = |SnapshotInfo { name, created_at }| {
        [name, jiff::Timestamp::from_second(created_at.cast_signed()).unwrap_or_default().to_string()]
    };
    table::render(["SNAPSHOT", "CREATED"], snapshots.into_iter().map(to_cells))
}
