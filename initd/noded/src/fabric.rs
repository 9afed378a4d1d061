//! Prepares the node's fabric ports, and describes them on the bus.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use outboard_appliance::paths;
use outboard_config::fabric::VfId;
use outboard_config::{KeyDirectory, Name};
use outboard_dbus::fabric;
use outboard_sriov::{FabricError, NodeFabricConfig, Port, PortInventory, VfPool, VirtualFunction};
use tokio::process::Command;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::event::{Event, EventSender};

/// For errors that clear without an event, such as a running VM that blocked a change to the VF count.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// The fabric settings, and the names of the ports that carry the fabric now.
pub type DesiredFabric = Option<(NodeFabricConfig, Vec<String>)>;

/// Prepares the ports whenever `desired` changes.
pub async fn run_port_reconciler(mut desired: watch::Receiver<DesiredFabric>, events: EventSender) {
    loop {
        let config = desired.borrow_and_update().clone().map(|(config, _)| config);
        let errors = spawn_blocking(|| config.map(|config| VfPool::from(config).prepare())).await;
        let errors: Vec<_> =
            errors.into_iter().flatten().flatten().map(|error| error.to_string_with_source()).collect();
        let retry_interval = if errors.is_empty() { Duration::MAX } else { RETRY_INTERVAL };
        events.send(Event::FabricErrors(errors));
        if let Ok(Err(_)) = timeout(retry_interval, desired.changed()).await {
            return;
        }
    }
}

pub fn diagnose_ports(config: NodeFabricConfig) -> Vec<String> {
    VfPool::from(config).diagnose().iter().map(FabricError::to_string_with_source).collect()
}

/// Runs the measurement of `outboard verify` on this node, `host`, in a process of its own. Returns its JSON.
pub async fn probe_gpu(host: Option<Name>, server: &str, gpu: &str) -> Result<String> {
    let host = host.context("the node is not configured yet")?;
    let identity = KeyDirectory::in_cluster_dir(paths::RUN_DIR.as_ref()).node_path(&host);
    let mut command = Command::new("/proc/self/exe");
    command.arg0("outboard").args(["verify-probe", "--config", paths::RUN_CONFIG, "--identity"]).arg(identity);
    command.args([format!("--host={host}"), format!("--server={server}"), format!("--gpu={gpu}")]);
    let output = command.env_clear().output().await.context("cannot start the probe")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?)
}

pub fn list_ports(config: NodeFabricConfig) -> Vec<fabric::Port> {
    let inventory = PortInventory::scan(&config);
    inventory.candidates.iter().map(|port| to_dbus_port(&config, port, inventory.selected().contains(port))).collect()
}

fn to_dbus_port(config: &NodeFabricConfig, port: &Port, is_selected: bool) -> fabric::Port {
    let state = match (port.is_active(), port.has_link()) {
        (true, _) if is_selected => "active",
        (true, _) => "standby",
        (false, true) => "no-subnet-manager",
        (false, false) => "no-link",
    };
    let to_dbus_vf = |vf: &VirtualFunction| fabric::Vf {
        pci: vf.pci.clone(),
        driver: vf.driver.clone().unwrap_or_default(),
        in_use: vf.is_in_use(),
        vm: vf.vm.iter().map(ToString::to_string).collect(),
        hardware_address: vf.vm.iter().map(|vm| VfId::for_vm(&config.cluster, vm, port.medium).to_string()).collect(),
    };
    let adapter = port.adapter.as_ref();
    fabric::Port {
        name: port.name.clone(),
        medium: port.medium.to_string(),
        hardware_address: port.id.iter().map(ToString::to_string).collect(),
        state: state.to_owned(),
        speed: port.speed_mbps,
        rdma_device: port.rdma.iter().map(|rdma| rdma.device.clone()).collect(),
        pci: adapter.map(|adapter| adapter.pci.clone()).unwrap_or_default(),
        driver: adapter.map(|adapter| adapter.driver.clone()).unwrap_or_default(),
        max_vfs: adapter.and_then(|adapter| adapter.max_vfs.try_into().ok()).unwrap_or(0),
        vfs: adapter.iter().flat_map(|adapter| &adapter.vfs).map(to_dbus_vf).collect(),
    }
}
