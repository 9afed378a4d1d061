//! `outboard gpu drain` and `outboard gpu undrain`.

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use outboard_config::KeyDirectory;
use outboard_lease::LeaseClient;
use outboard_protocol::lease::{DrainState, DrainStatus, Request, ServerStatus};

use super::connection::GpuCluster;
use crate::cluster;
use crate::drain::{DrainResult, print_blockers, wait_until_drained};

#[derive(clap::Args)]
pub struct TargetArgs {
    /// A GPU server, or one of its devices as `outboard gpu list` names it
    #[arg(value_name = "NODE[/INDEX]")]
    name: String,
    #[command(flatten)]
    connection: cluster::Args,
}

impl TargetArgs {
    /// Returns a connection to the server, and the device's UUID, which is empty for the whole server.
    fn connect(&self) -> Result<(LeaseClient, String)> {
        let (node, index) = self.name.split_once('/').map_or((&*self.name, None), |(node, index)| (node, Some(index)));
        let client = GpuCluster::open(&self.connection, &[KeyDirectory::admin_path])?.connect_to_node(node)?;
        let Some(index) = index else { return Ok((client, String::new())) };
        let gpu = index.parse().ok().and_then(|index: usize| client.status.gpus.get(index));
        let uuid = gpu.with_context(|| format!("there is no GPU {}; see `outboard gpu list`", self.name))?.uuid.clone();
        Ok((client, uuid))
    }
}

#[derive(clap::Args)]
pub struct DrainArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// How long to wait for running programs and leases
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    deadline: u32,
    /// End the programs and job leases that remain at the deadline
    #[arg(long)]
    force: bool,
    /// Start the drain and return
    #[arg(long)]
    no_wait: bool,
}

#[tokio::main(flavor = "current_thread")]
pub async fn start_drain(args: &DrainArgs) -> Result<ExitCode> {
    let ((mut client, uuid), name) = (args.target.connect()?, &args.target.name);
    let find_drain = |status: ServerStatus| status.drains.into_iter().find(|drain| drain.gpu == uuid);
    let request = Request::Drain { gpu: uuid.clone(), seconds: args.deadline, force: args.force };
    if let Some(DrainStatus { state, blockers, .. }) = find_drain(client.send_request(&request)?)
        && state != DrainState::Drained
        && args.no_wait
    {
        return print_blockers(name, &blockers).map(|()| ExitCode::SUCCESS);
    }
    let get_status = async || {
        let status = client.send_request(&Request::GetStatus).context("cannot watch the drain, which continues")?;
        Ok(find_drain(status))
    };
    if let DrainResult::Overdue { blockers } = wait_until_drained(name, get_status).await? {
        bail!("{name} still has {blockers}, and the drain continues; see `outboard top`, or end them with --force");
    }
    writeln!(stdout(), "{name} is drained, until `outboard gpu undrain {name}`")?;
    Ok(ExitCode::SUCCESS)
}

/// Undraining a server also ends the drains of its individual GPUs.
pub fn end_drain(target: &TargetArgs) -> Result<ExitCode> {
    let (mut client, uuid) = target.connect()?;
    for drain in client.status.drains.clone().into_iter().filter(|drain| uuid.is_empty() || drain.gpu == uuid) {
        client.status = client.send_request(&Request::Undrain { gpu: drain.gpu })?;
    }
    let ServerStatus { node, drains, .. } = &client.status;
    let is_server_drained = drains.iter().any(|drain| drain.gpu.is_empty());
    ensure!(!is_server_drained, "the whole server is drained; run `outboard gpu undrain {node}`");
    Ok(ExitCode::SUCCESS)
}
