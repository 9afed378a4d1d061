//! `outboard-dra`: a Kubernetes driver for Dynamic Resource Allocation.
//!
//! The `controller` publishes the GPUs, and Kubernetes allocates them to claims. The `plugin` on a pod's node then
//! leases the claim's devices. The controller renews those leases, and releases them when the claim is deallocated.
//! Neither keeps state: the claims and the servers' leases are the only records.

mod claim;
mod controller;
mod grpc;
mod inventory;
mod leasing;
mod plugin;
mod publisher;
mod settings;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use outboard_common::logging::{self, Format};
use tokio::signal::unix::{SignalKind, signal};

use self::settings::Settings;

/// Gives Kubernetes pods the GPUs of an Outboard cluster.
#[derive(Parser)]
#[command(version)]
struct Args {
    #[command(flatten)]
    settings: Settings,
    #[command(subcommand)]
    component: Component,
}

#[derive(clap::Subcommand)]
enum Component {
    /// Publish the GPUs, and renew and release the claims' leases
    Controller {
        /// A reader's identity, which can list every tenant's leases
        #[arg(long, value_name = "FILE")]
        reader_key: PathBuf,
    },
    /// Prepare claims for this node's kubelet
    Plugin(plugin::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn run_component(Args { settings, component }: Args) -> Result<()> {
    let client = kube::Client::try_default().await.context("cannot configure the Kubernetes client")?;
    let run = async {
        match component {
            Component::Controller { reader_key } => controller::run_controller(client, settings, &reader_key).await,
            Component::Plugin(options) => plugin::run_plugin(client, settings, options).await,
        }
    };
    // The first process of a container ignores the signals that it does not handle.
    let mut termination = signal(SignalKind::terminate())?;
    tokio::select! {
        result = run => result,
        _ = termination.recv() => std::process::exit(0),
    }
}

fn main() -> ExitCode {
    logging::init(Format::Daemon("outboard-dra"), "info");
    run_component(Args::parse())
        .inspect_err(|error| log::error!("{error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
