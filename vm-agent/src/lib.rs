//! `vm-agent` runs a host's `[[vm]]` entries under QEMU/KVM, and serves them as `org.outboard.Vm1`.
//!
//! Each VM has a `supervisor` task that starts QEMU (`launch`) and polls it (`monitor`). QEMU runs in its own cgroup
//! (`guest`), so the agent may exit at any time and its successor adopts the running guests. A second service
//! (`shutdown`) stops the guests when the node shuts down.

mod agent;
mod console;
mod daemon;
mod guest;
mod host;
mod launch;
pub mod leases;
mod libvirt;
mod macvtap;
mod maintenance;
mod monitor;
mod nat;
mod other_hosts;
mod placement;
mod qemu;
mod qmp;
mod requests;
mod shutdown;
mod storage_requests;
mod store;
mod supervisor;
#[cfg(test)]
mod testing;
mod transfers;
mod util;
mod volumes;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use outboard_appliance::paths;
use outboard_common::logging::{self, Format};
use outboard_config::Name;

/// Runs this node's virtual machines.
#[derive(Parser)]
#[command(name = "vm-agent", version, subcommand_negates_reqs = true)]
struct Args {
    /// The cluster file, which is read again whenever it changes.
    #[arg(long, value_name = "FILE", required = true)]
    config: Option<PathBuf>,
    /// The name of this machine's entry in the cluster file.
    #[arg(long, value_name = "NAME", required = true)]
    node: Option<Name>,
    #[command(subcommand)]
    subcommand: Option<Subcommand>,
}

#[derive(clap::Subcommand)]
enum Subcommand {
    /// Wait for SIGTERM, then shut every guest down.
    #[command(name = "hold", hide = true)]
    ShutDownGuests,
    /// On an ordinary distribution, run a libvirt domain with a virtual function, the guest kit and leased GPUs.
    Libvirt(libvirt::Args),
}

/// Returns the command-line definition, for man pages and completions.
pub fn command() -> clap::Command {
    <Args as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    let args = Args::parse();
    logging::init(Format::Syslog, "error,vm_agent=info,outboard=info");
    run(args).map_or_else(
        |error| {
            log::error!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(args: Args) -> Result<()> {
    ensure!(
        matches!(args.subcommand, Some(Subcommand::Libvirt(_))) || Path::new(paths::CONTROL_SOCKET).exists(),
        "vm-agent takes over a machine's disks and adapters, so it runs only under initd, in an image from \
         image-build; elsewhere, use `vm-agent libvirt` or `outboard guest-kit`"
    );
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = match args.subcommand {
        Some(Subcommand::ShutDownGuests) => runtime.block_on(shutdown::run()),
        Some(Subcommand::Libvirt(args)) => runtime.block_on(libvirt::run(args)),
        None => {
            let (config, node) = args.config.zip(args.node).context("--config or --node is missing")?;
            runtime.block_on(daemon::run(&config, node))
        }
    };
    runtime.shutdown_background();
    result
}
