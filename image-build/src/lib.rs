//! Turns a cluster file into bootable nodes.
//!
//! [`debian`] unpacks Debian's packages, [`system`] selects the files that a role needs and builds a root image and an
//! initrd, and [`disk`] or [`netboot`] packages those for booting. The cluster file is not part of the root image, so a
//! change to it repeats only the last step.

mod cache;
mod commands;
mod contents;
mod debian;
mod disk;
mod netboot;
mod nvidia;
mod process;
mod secure_boot;
mod system;

use std::process::ExitCode;

use clap::Parser;
use outboard_common::logging::{self, Format};

/// Builds and serves the images that Outboard nodes boot.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Write a disk image for each node or each role, to be copied to its disk with dd
    Disk(commands::disk::Args),
    /// Write a signed image for each role, for `outboard upgrade`
    Upgrade(commands::upgrade::Args),
    /// Generate the keys that sign images for Secure Boot
    SecureBootKeys(commands::secure_boot_keys::Args),
    /// Write the files from which nodes boot over the network and run in RAM
    Netboot(commands::options::Output),
    /// Boot the cluster's nodes over the network, and enroll them
    Serve(commands::serve::Args),
    /// Approve a node's request for a certificate
    Approve(commands::approve::Args),
    /// Write each node's root file system to a directory, for inspection
    Unpack(commands::options::Output),
}

/// The command line, for man pages and completions.
pub fn command() -> clap::Command {
    <Command as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    logging::init(Format::Elapsed, "warn,image_build=info");
    let result = match Command::parse() {
        Command::Disk(args) => commands::disk::run(&args),
        Command::Upgrade(args) => commands::upgrade::run(&args),
        Command::SecureBootKeys(args) => commands::secure_boot_keys::run(&args),
        Command::Netboot(args) => commands::netboot::run(&args),
        Command::Serve(args) => commands::serve::run(&args),
        Command::Approve(args) => commands::approve::run(&args),
        Command::Unpack(args) => commands::unpack::run(&args),
    };
    result.map_or_else(
        |error| {
            eprintln!("image-build: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
