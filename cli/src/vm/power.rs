//! `outboard vm start`, `outboard vm stop` and `outboard vm restart`

use std::process::ExitCode;

use anyhow::Result;
use outboard_config::vm::Vm;
use outboard_dbus::vm::{VmProxy, state};

use super::client::{connect_agent, from_agent_error, provision_vm, wait_for_state};
use super::storage::connect_storage;
use crate::cluster::{self, Cluster, report_outcome, run_concurrently};

#[derive(clap::Args)]
pub struct Start {
    /// The VMs to start
    #[arg(required = true)]
    vms: Vec<String>,
    /// Boot the disk that an earlier VM of the same name left on the host
    #[arg(long)]
    reuse_disk: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(clap::Args)]
pub struct Stop {
    /// The VMs to stop
    #[arg(required = true)]
    vms: Vec<String>,
    /// Force the VMs off immediately. The guests lose unwritten data
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

#[derive(clap::Args)]
pub struct Restart {
    /// The VMs to restart
    #[arg(required = true)]
    vms: Vec<String>,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn start(args: Start) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    change_power_state(&cluster, &args.vms, state::RUNNING, async |agent, vm| {
        provision_vm(&cluster, agent, vm).await?;
        if args.reuse_disk {
            connect_storage(&cluster, &vm.host)
                .await?
                .attach_disk(vm.name.to_string())
                .await
                .map_err(from_agent_error)?;
        }
        agent.start(vm.name.to_string()).await.map_err(from_agent_error)
    })
    .await
}

pub async fn restart(args: Restart) -> Result<ExitCode> {
    let cluster = args.cluster.open()?;
    change_power_state(&cluster, &args.vms, state::RUNNING, async |agent, vm| {
        provision_vm(&cluster, agent, vm).await?;
        agent.restart(vm.name.to_string()).await.map_err(from_agent_error)
    })
    .await
}

pub async fn stop(args: Stop) -> Result<ExitCode> {
    let stop = async |agent: &VmProxy<'_>, vm: &Vm| {
        agent.stop(vm.name.to_string(), args.force).await.map_err(from_agent_error)
    };
    change_power_state(&args.cluster.open()?, &args.vms, state::STOPPED, stop).await
}

/// Calls `request` for each of the VMs in `names`, and waits until each reaches `target_state`.
async fn change_power_state(
    cluster: &Cluster,
    names: &[String],
    target_state: &str,
    request: impl AsyncFn(&VmProxy<'_>, &Vm) -> Result<()>,
) -> Result<ExitCode> {
    let vms = names.iter().map(|name| cluster.file.require_vm(name)).collect::<Result<Vec<_>, _>>()?;
    let change_one = async |vm: &Vm| {
        let agent = connect_agent(cluster, &vm.host).await?;
        request(&agent, vm).await?;
        wait_for_state(&agent, &vm.name, target_state).await
    };
    let results =
        run_concurrently(vms.into_iter().map(async |vm| report_outcome(&vm.name, change_one(vm).await))).await;
    Ok(crate::runtime::exit_code_from_success(!results.contains(&false)))
}
