//! `outboard gpu`. These commands connect to `gpu-serverd` directly, so they work on any distribution, and for tenants.

pub mod connection;
mod drain;
pub mod keepalive;
mod lease;
mod list;
mod programs;
pub mod request;
pub mod snapshot;
pub mod swap;

use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each GPU and MIG instance, and its free memory
    List(snapshot::QueryArgs),
    /// Show each lease
    Leases(snapshot::QueryArgs),
    /// Show each running program, with or without a lease
    Programs(snapshot::QueryArgs),
    /// Disconnect programs from their GPUs and free their memory; their leases continue
    Kill(programs::KillArgs),
    /// Lease devices under a holder name, for `outboard run --lease NAME`
    Lease(lease::AcquireArgs),
    /// Renew a holder's leases
    Renew(lease::HolderArgs),
    /// Release a holder's leases; their programs lose the GPU
    Release(lease::HolderArgs),
    /// Move a holder's swappable leases to host memory; their programs wait until `resume`
    Suspend(lease::HolderArgs),
    /// Move a holder's swappable leases back to the GPU
    Resume(lease::HolderArgs),
    /// Write a key that can only run programs under a holder's current leases
    Key(lease::KeyArgs),
    /// Stop new work on a server or one of its GPUs, and wait until it is idle
    Drain(drain::DrainArgs),
    /// End a drain
    Undrain(drain::TargetArgs),
    /// Renew leases until standard input closes, and then release them
    #[command(name = "hold", hide = true)]
    Keepalive(keepalive::KeepaliveArgs),
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.command {
        Command::List(args) => list::list_gpus(&args),
        Command::Leases(args) => list::list_leases(&args),
        Command::Programs(args) => programs::list_programs(&args),
        Command::Kill(args) => programs::kill_programs(&args),
        Command::Lease(args) => lease::acquire_leases(&args),
        Command::Renew(args) => lease::renew_leases(&args),
        Command::Release(args) => lease::release_leases(&args),
        Command::Suspend(args) => lease::set_suspended(&args, true),
        Command::Resume(args) => lease::set_suspended(&args, false),
        Command::Key(args) => lease::write_lease_key(&args),
        Command::Drain(args) => drain::start_drain(&args),
        Command::Undrain(args) => drain::end_drain(&args),
        Command::Keepalive(args) => keepalive::run_keepalive(args),
    }
}
