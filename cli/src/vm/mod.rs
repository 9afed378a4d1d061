//! `outboard vm`

pub mod client;
mod console;
mod disks;
mod list;
mod power;
mod progress;
mod snapshot;
pub mod storage;
pub mod transfer;
pub mod unlisted;

use std::process::ExitCode;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each VM's state
    List(list::Args),
    /// Start VMs, first sending each its identity and user data
    Start(power::Start),
    /// Shut VMs down, and keep them off
    Stop(power::Stop),
    /// Shut VMs down and start them again, which applies changes to their entries
    Restart(power::Restart),
    /// Attach to a VM's serial port
    Console(console::Args),
    /// List the disks on each host, with their sizes and the free space
    Disks(disks::List),
    /// Delete the disk of a stopped or removed VM
    Delete(disks::Delete),
    /// Replace a stopped VM's disk with a new one from its image, and start the VM
    Reset(disks::Reset),
    /// List, take, restore or delete snapshots of a VM's disk
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Copy a stopped VM's disk into a new local directory
    Export(transfer::Export),
    /// Give a VM the disk from an export
    Import(transfer::Import),
    /// Move a VM's disk to the host that the cluster file now names
    Move(transfer::Move),
}

pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::List(args) => list::run(args).await,
        Command::Start(args) => power::start(args).await,
        Command::Stop(args) => power::stop(args).await,
        Command::Console(args) => console::run(args).await,
        Command::Restart(args) => power::restart(args).await,
        Command::Disks(args) => disks::list(args).await,
        Command::Delete(args) => disks::delete(args).await,
        Command::Reset(args) => disks::reset(args).await,
        Command::Snapshot(command) => snapshot::run(command).await,
        Command::Export(args) => transfer::export(args).await,
        Command::Import(args) => transfer::import(args).await,
        Command::Move(args) => transfer::move_disk(args).await,
    }
}
