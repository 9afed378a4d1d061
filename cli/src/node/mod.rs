//! `outboard node`

mod disks;
mod remove;
mod rename;
mod replace;
mod wipe;

use std::process::ExitCode;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give a node another name and key. It keeps its VM disks
    Rename(rename::Args),
    /// Remove a node that has no VM disks from the cluster, and revoke its keys
    Remove(remove::Args),
    /// Move a node's VMs and their disks to another node, and remove it
    Replace(replace::Args),
    /// Erase a node's boot disk, so that it can be installed again or given away
    Wipe(wipe::Args),
}

pub async fn run(command: Command) -> Result<ExitCode> {
    let result = match command {
        Command::Rename(args) => rename::run(args).await,
        Command::Remove(args) => remove::run(args).await,
        Command::Replace(args) => replace::run(args).await,
        Command::Wipe(args) => wipe::run(args).await,
    };
    result.map(|()| ExitCode::SUCCESS)
}
