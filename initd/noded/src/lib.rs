//! `noded` configures a machine as the node that the cluster file describes, and serves its state on D-Bus.
//!
//! One loop, in [`daemon`], owns all state. Work that can block runs in other tasks, which report to the loop through
//! [`event`]. `initd` may kill and restart `noded` at any time, so nothing depends on a clean exit.

mod bus;
mod clock;
mod config_sync;
mod console;
mod daemon;
mod devices;
mod discovery;
mod enrollment;
mod event;
mod fabric;
mod identity;
mod install;
mod logs;
mod mesh;
mod metrics;
mod network;
mod status;
mod upgrades;

use std::convert::Infallible;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use outboard_appliance::paths;
use outboard_common::logging::{self, Format};

pub fn main() -> ExitCode {
    // netlink_packet_route warns about each attribute of a newer kernel, on every dump of the network state.
    logging::init(Format::Syslog, "warn,noded=info,outboard=info,netlink_packet_route=error");
    let Err(error) = run();
    log::error!("{error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<Infallible> {
    ensure!(
        std::env::args_os().len() == 1 && Path::new(paths::CONTROL_SOCKET).exists(),
        "noded controls a machine's network and clock, so it runs only under initd, in an image from image-build, and \
         has no options"
    );
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(daemon::run());
    runtime.shutdown_background();
    result
}
