//! `outboard config`

pub mod apply;
mod backup;
mod check;
mod diff;
mod get;
mod history;
mod last_applied;
mod node_configs;
mod preflight;
mod rollback;
mod rollout;

use std::process::ExitCode;

use crate::runtime::block_on;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Report every error in a cluster file, with its line, key and remedy
    Check(check::Args),
    /// Print the cluster file that a node runs
    Get(get::Args),
    /// Compare the cluster file with each node's; exit 1 if any differs
    Diff(diff::Args),
    /// Show a plan, then apply a cluster file to every node. A node that becomes unreachable rolls back
    Apply(apply::Args),
    /// List the configs that the cluster has run
    History(history::Args),
    /// Restore an earlier config to the cluster file, and apply it. Revoked keys stay revoked
    Rollback(rollback::Args),
    /// Write the cluster file and its keys to an archive
    Backup(backup::BackupArgs),
    /// Recreate a cluster directory from an archive
    Restore(backup::RestoreArgs),
}

pub fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Check(args) => check::run(&args),
        Command::Get(args) => block_on(get::run(args)),
        Command::Diff(args) => block_on(diff::run(args)),
        Command::Apply(args) => block_on(apply::run(args)),
        Command::History(args) => block_on(history::run(args)),
        Command::Rollback(args) => block_on(rollback::run(args)),
        Command::Backup(args) => backup::create_backup(&args),
        Command::Restore(args) => backup::restore_backup(&args),
    }
}
