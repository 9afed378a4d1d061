//! `outboard`: sets up a cluster, controls its nodes and runs programs on its GPUs.

mod bus;
mod cdi;
mod cluster;
mod config;
mod confirm;
mod doctor;
mod drain;
mod fabric;
mod files;
mod gpu;
mod guest_identity;
mod guest_kit;
mod image;
mod init;
mod key;
mod logs;
mod node;
mod reboot;
mod rollback;
mod run;
mod runtime;
mod slurm;
mod status;
mod support;
mod table;
mod top;
mod upgrade;
mod upload;
mod usage;
mod verify;
mod vm;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use nix::sys::signal::{SigHandler, Signal, signal};

use self::runtime::block_on;

/// Use GPUs that are in other machines.
#[derive(Parser)]
#[command(name = "outboard", version)]
enum Command {
    /// Write a new cluster file and its keys
    Init(init::Args),
    /// Run a program on the cluster's GPUs
    Run(run::Args),
    /// Show each node's health, addresses, services and GPUs
    Status(status::Args),
    /// Show the fabric's ports, virtual functions and peers
    Fabric(fabric::Args),
    /// Diagnose problems with the nodes, or with this guest
    Doctor(doctor::Args),
    /// Check results and speed from each VM host to each GPU
    Verify(verify::Args),
    /// Show a node's log
    Logs(logs::Args),
    /// Check the cluster file, compare it with the nodes, apply it, or roll it back
    #[command(subcommand)]
    Config(config::Command),
    /// List, start and stop VMs, attach to a console, or manage their disks
    #[command(subcommand)]
    Vm(vm::Command),
    /// Upload, list or delete the images from which VM disks are created
    #[command(subcommand)]
    Image(image::Command),
    /// Write the disks that give a guest of another hypervisor the cluster's GPUs
    GuestKit(guest_kit::Args),
    /// Rename, remove, replace or wipe a node
    #[command(subcommand)]
    Node(node::Command),
    /// Restart nodes, or turn them off
    Reboot(reboot::Args),
    /// List GPUs and leases, or drain a server
    Gpu(gpu::Args),
    /// Watch GPUs, tenants and link traffic
    Top(top::Args),
    /// Sum the GPU usage of a period by tenant, holder, GPU or day
    Usage(usage::Args),
    /// Write the CDI spec that gives containers the client
    Cdi(cdi::Args),
    /// Lease GPUs for Slurm jobs
    Slurm(slurm::Args),
    /// Roll a signed image through the nodes
    Upgrade(upgrade::Args),
    /// Return nodes to the image that they ran before
    Rollback(rollback::Args),
    /// Write a bundle of logs and state, with no secret in it
    Support(support::Args),
    /// Give standard D-Bus tools a socket to a node's bus
    Bus(bus::Args),
    /// Issue, list, renew and revoke identities, or replace the root
    Key(key::Args),
    /// In a guest, give each process a slice of the memory shared with the host
    #[command(hide = true)]
    IvshmemHelper,
    #[command(hide = true)]
    VerifyProbe(verify::probe::Args),
    #[command(hide = true)]
    VerifyCuda,
}

/// The command line, for man pages and completions.
pub fn command() -> clap::Command {
    <Command as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    // An ignored SIGCHLD is inherited across `exec`, and would discard the exit status of every child.
    // SAFETY: the default disposition installs no handler.
    let _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) };
    let result = match Command::parse() {
        Command::Init(args) => init::run(args),
        Command::Run(args) => run::run(args),
        Command::Status(args) => block_on(status::run(args)),
        Command::Fabric(args) => block_on(fabric::run(args)),
        Command::Doctor(args) => block_on(doctor::run(args)),
        Command::Verify(args) => block_on(verify::run(args)),
        Command::VerifyProbe(args) => block_on(verify::probe::run(args)),
        Command::VerifyCuda => verify::cuda::run(),
        Command::Logs(args) => block_on(logs::run(args)),
        Command::Config(command) => config::run(command),
        Command::Vm(command) => block_on(vm::run(command)),
        Command::Image(command) => block_on(image::run(command)),
        Command::GuestKit(args) => guest_kit::run(args),
        Command::Node(command) => block_on(node::run(command)),
        Command::Reboot(args) => block_on(reboot::run(args)),
        Command::Gpu(args) => gpu::run(args),
        Command::Top(args) => top::run(args),
        Command::Usage(args) => usage::run(&args),
        Command::Cdi(args) => cdi::run(args),
        Command::Slurm(args) => slurm::run(args),
        Command::Upgrade(args) => block_on(upgrade::run(args)),
        Command::Rollback(args) => block_on(rollback::run(args)),
        Command::Support(args) => block_on(support::run(args)),
        Command::Bus(args) => block_on(bus::run(args)),
        Command::Key(args) => key::run(args),
        Command::IvshmemHelper => {
            outboard_link::ivshmem::serve_slices().map(|()| ExitCode::SUCCESS).map_err(Into::into)
        }
    };
    result.unwrap_or_else(|error| {
        // A closed pipe, as with `| head`, needs no message.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("outboard: {error:#}");
        }
        ExitCode::FAILURE
    })
}
