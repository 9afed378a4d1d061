//! `outboard key`

mod expiry;
pub mod inventory;
mod issue;
mod list;
pub mod renew;
pub mod revoke;
mod root;

use std::process::ExitCode;

use anyhow::Result;

use crate::runtime::block_on;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    issue: issue::Args,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each key's holder, expiry and fingerprint
    List(list::Args),
    /// Renew the certificates that expire soon, or those in the given files
    Renew(renew::Args),
    /// Add keys to the cluster file's list of revoked keys
    Revoke(revoke::Args),
    /// Replace the root and every key under it. Each node reboots, and keeps its VM disks
    RotateRoot(root::RotateArgs),
    /// Replace a lost root. Each node's new key must be copied to its EFI partition
    RecoverRoot(root::RecoverArgs),
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.command {
        Some(Command::List(args)) => block_on(list::run(args)),
        Some(Command::Renew(args)) => block_on(renew::run(args)),
        Some(Command::Revoke(args)) => revoke::run(&args),
        Some(Command::RotateRoot(args)) => block_on(root::rotate_root(args)),
        Some(Command::RecoverRoot(args)) => root::recover_root(&args),
        None => issue::run(args.issue),
    }
}
