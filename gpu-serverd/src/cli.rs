//! The command line.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use nix::sys::signal::{SigHandler, Signal, signal};
use outboard_common::logging::{self, Format};

use crate::{daemon, gpus};

/// Serves this machine's GPUs to an Outboard cluster.
#[derive(Parser)]
#[command(version, subcommand_negates_reqs = true)]
struct Args {
    /// The cluster file.
    #[arg(long, value_name = "FILE", required = true)]
    config: Option<PathBuf>,
    /// This machine's node in the cluster file [default: the node that matches this machine]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The directory that stores leases and drains across restarts [default: state/ beside the cluster file]
    #[arg(long, value_name = "DIR", env = "STATE_DIRECTORY")]
    state: Option<PathBuf>,
    /// Serve one `outboard run`: print the address, and exit when standard input closes.
    #[arg(long, hide = true)]
    private: bool,
    #[command(subcommand)]
    subcommand: Option<Subcommand>,
}

#[derive(clap::Subcommand)]
enum Subcommand {
    #[command(hide = true)]
    Worker(gpu_worker::Args),
    #[command(hide = true)]
    ProbeDriver,
    #[command(hide = true)]
    FabricManager,
}

/// Returns the command-line definition, for man pages and completions.
pub fn command() -> clap::Command {
    <Args as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    // An ignored SIGCHLD is inherited across `exec`, and would discard the exit status of every child.
    // SAFETY: the default disposition installs no handler.
    let _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) };
    let args = Args::parse();
    logging::init(Format::Daemon("gpu-serverd"), "info");
    match run_command(args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run_command(args: Args) -> anyhow::Result<()> {
    match args.subcommand {
        Some(Subcommand::Worker(worker_args)) => gpu_worker::run(&worker_args),
        Some(Subcommand::ProbeDriver) => gpus::probe_driver(),
        Some(Subcommand::FabricManager) => gpus::run_fabric_manager(),
        None => daemon::run_daemon(&daemon::Options {
            config_path: args.config.context("--config is missing")?,
            node_name: args.node,
            state_root: args.state,
            is_private: args.private,
        }),
    }
}
