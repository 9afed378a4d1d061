//! Connecting to a host's `vm-agent`, and sending it a VM's secrets.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use outboard_config::vm::Vm;
use outboard_config::{ClusterFile, Name};
use outboard_dbus::vm::{Bytes, VmProxy, VmStatus, state};
use outboard_dbus::zbus::fdo;
use outboard_identity::Role;
use outboard_kit::read_user_data;
use tokio::time::sleep;

use crate::cluster::{Cluster, from_dbus_error};
use crate::guest_identity::load_or_issue_vm_identity;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub async fn connect_agent(cluster: &Cluster, host: &Name) -> Result<VmProxy<'static>> {
    Ok(cluster.create_remote_by_name(host.as_str())?.connect_proxy().await?)
}

/// Like [`from_dbus_error`], with a remedy if the agent is not running.
pub fn from_agent_error(error: impl Into<fdo::Error>) -> anyhow::Error {
    match error.into() {
        fdo::Error::ServiceUnknown(_) => anyhow!("vm-agent is not running; `outboard status NODE` shows the cause"),
        fdo::Error::UnknownMethod(_) | fdo::Error::UnknownInterface(_) => {
            anyhow!("the host's release lacks this operation; upgrade the host")
        }
        fdo::Error::ZBus(error) => anyhow::Error::new(error).context("lost the connection to the host"),
        other => from_dbus_error(other),
    }
}

/// Returns the contents of the `user_data` file of `vm`, or an empty vector if `vm` has none.
pub fn load_user_data(file: &ClusterFile, vm: &Vm) -> Result<Vec<u8>> {
    let Some(path) = vm.user_data.as_ref().map(|path| file.dir().join(path)) else { return Ok(Vec::new()) };
    let bytes = read_user_data(&path)?;
    ensure!(!bytes.is_empty(), "{} is empty; fill it in, or remove {}'s user_data", path.display(), vm.name);
    Ok(bytes)
}

/// Sends the identity and user data of `vm` to its host. They cannot be in the cluster file, which every node and
/// reader can see.
pub async fn provision_vm(cluster: &Cluster, agent: &VmProxy<'_>, vm: &Vm) -> Result<()> {
    // A tenant has neither, and its VM starts with what an admin last sent.
    if cluster.identity.peer().role == Role::Tenant {
        return Ok(());
    }
    let identity =
        if vm.gpus.is_empty() { String::new() } else { load_or_issue_vm_identity(&cluster.file, &vm.name)?.to_pem() };
    let user_data = Bytes(load_user_data(&cluster.file, vm)?);
    agent.provision(vm.name.to_string(), identity, user_data).await.map_err(from_agent_error)
}

pub async fn fetch_status(agent: &VmProxy<'_>, vm: &Name) -> Result<VmStatus> {
    match agent.get_status(vm.to_string()).await {
        // Release 0.1.0 has only the property.
        Err(fdo::Error::UnknownMethod(_)) => {
            let mut statuses = agent.machines().await.map_err(from_agent_error)?.into_iter();
            statuses.find(|status| status.name == vm.as_str()).context("the VM was removed from the host's config")
        }
        result => result.map_err(from_agent_error),
    }
}

/// Waits until `vm` is in `target_state`, and returns that state with any detail.
pub async fn wait_for_state(agent: &VmProxy<'_>, vm: &Name, target_state: &str) -> Result<String> {
    loop {
        sleep(POLL_INTERVAL).await;
        let status = fetch_status(agent, vm).await?;
        let detail = status.detail.replace(char::is_control, " ");
        match status.state.as_str() {
            reached if reached == target_state && detail.is_empty() => return Ok(target_state.to_owned()),
            reached if reached == target_state => return Ok(format!("{target_state}; {detail}")),
            state::WAITING => bail!("{detail} (the host keeps trying)"),
            state::STOPPED => bail!("the VM stopped again; `outboard vm console {vm}` may show the cause"),
            _ => {}
        }
    }
}
