//! Plans the steps that prepare the adapters for VMs.

use outboard_config::fabric::Medium;

use crate::config::NodeFabricConfig;
use crate::error::FabricError;
use crate::inventory::PortInventory;
use crate::port::{Adapter, Port};

/// The count cannot grow while a VM runs, and an unbound VF costs the host almost nothing, so the default is high.
const DEFAULT_VFS: usize = 16;

/// The per-port limit of mlx4_core.
const MLX4_MAX_VFS: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    BringUp {
        port: String,
        index: u32,
    },
    /// Waits until the selection among `ports` no longer depends on which of them came up first.
    Settle {
        ports: String,
    },
    AddSoftRoce {
        interface: String,
        index: u32,
    },
    /// `replace` destroys the existing VFs first, because the kernel changes a nonzero count only by way of 0.
    Create {
        pci: String,
        count: usize,
        replace: bool,
    },
    ReloadMlx4 {
        count: usize,
    },
    SetFirmware {
        port: String,
        pci: String,
        count: usize,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub steps: Vec<Step>,
    /// Problems that no step can fix.
    pub errors: Vec<FabricError>,
}

/// The operations that were attempted during this boot, and must not be repeated.
#[derive(Debug, Default)]
pub(crate) struct Attempts {
    /// The value of mlx4_core's `num_vfs` parameter.
    pub mlx4_vfs: Option<usize>,
    /// The PCI addresses of the adapters whose firmware has been configured.
    pub firmware: Vec<String>,
    /// The ports of the last [`Step::Settle`].
    pub settled: Option<String>,
}

/// Returns the selected ports that provide VFs. Both ports of an mlx4 adapter share their VFs, so only the first is
/// returned.
pub(crate) fn list_vf_sources<'a>(
    config: &NodeFabricConfig,
    inventory: &'a PortInventory,
) -> Vec<(&'a Port, &'a Adapter)> {
    let mut sources = Vec::<(&Port, &Adapter)>::new();
    for port in inventory.selected().iter().filter(|_| config.vm_count.is_some() && config.node_settings.vfs != Some(0))
    {
        let is_new = |adapter: &&Adapter| !sources.iter().any(|(_, other)| other.pci == adapter.pci);
        // Every ConnectX adapter supports SR-IOV, even if its firmware has it disabled.
        let capable = port.adapter.as_ref().filter(|adapter| adapter.max_vfs > 0 || adapter.connectx).filter(is_new);
        sources.extend(capable.map(|adapter| (port, adapter)));
    }
    sources
}

/// Computes the next steps. There are none exactly when the machine can make no more progress without the operator.
pub(crate) fn compute_plan(config: &NodeFabricConfig, inventory: &PortInventory, attempts: &Attempts) -> Plan {
    let mut plan = Plan::default();
    let absent =
        config.node_settings.ports.iter().filter(|name| !inventory.iter().any(|port| port.name == name.as_str()));
    plan.errors.extend(absent.map(|name| FabricError::NoSuchPort(name.to_string())));
    // A bond brings up its own members, and accepts only ports that are down.
    for port in inventory.candidates.iter().filter(|port| !port.up && port.bond.is_none()) {
        plan.steps.push(Step::BringUp { port: port.name.clone(), index: port.index });
    }
    let mut indices: Vec<_> = inventory.candidates.iter().map(|port| port.index.to_string()).collect();
    indices.sort();
    let ports = indices.join(" ");
    if config.vm_count.is_some() && !is_settled(inventory) && attempts.settled.as_ref() != Some(&ports) {
        plan.steps.push(Step::Settle { ports });
    }
    let lacks_rdma =
        |port: &&Port| config.cluster_settings.soft_roce && port.medium == Medium::Ethernet && port.rdma.is_none();
    if let Some(port) = inventory.selected().first().filter(lacks_rdma) {
        let interface = port.bond.as_ref().unwrap_or(&port.name).clone();
        plan.steps.push(Step::AddSoftRoce { interface, index: port.index });
    }
    for (port, adapter) in list_vf_sources(config, inventory) {
        for result in
            [plan_vf_limit(config, port, adapter, attempts), plan_vf_count(config, inventory, port, adapter, attempts)]
        {
            match result {
                Ok(step) => plan.steps.extend(step.filter(|step| !plan.steps.contains(step))),
                Err(error) => plan.errors.push(error),
            }
        }
    }
    plan
}

/// Returns whether the port selection is final. The management port usually gets its link first, and looks like any
/// other port until it has a DHCP lease. A VF assigned before then would be on the wrong network.
pub(crate) fn is_settled(inventory: &PortInventory) -> bool {
    inventory.candidates.len() < 2
        || (inventory.candidates.iter().all(Port::is_active) && inventory.iter().any(|port| port.managed))
}

fn desired_vf_count(config: &NodeFabricConfig) -> usize {
    config.node_settings.vfs.map_or(DEFAULT_VFS.max(config.vm_count.unwrap_or(0)), usize::from)
}

/// Plans the step for an adapter whose VF limit is below the desired count.
fn plan_vf_limit(
    config: &NodeFabricConfig,
    port: &Port,
    adapter: &Adapter,
    attempts: &Attempts,
) -> Result<Option<Step>, FabricError> {
    let (port, pci, allowed, desired) =
        (port.name.clone(), adapter.pci.clone(), adapter.max_vfs, desired_vf_count(config));
    if adapter.is_mlx4() && config.node_settings.vfs.is_some() && desired > MLX4_MAX_VFS {
        Err(FabricError::TooMany { port, allowed: MLX4_MAX_VFS, desired })
    } else if allowed >= config.node_settings.vfs.map_or(1, usize::from) {
        Ok(None)
    } else if !adapter.connectx {
        Err(FabricError::TooMany { port, allowed, desired })
    } else if attempts.firmware.contains(&pci) {
        Err(FabricError::PowerCycle(port))
    } else if config.cluster_settings.configure_firmware {
        Ok(Some(Step::SetFirmware { port, pci, count: desired }))
    } else {
        Err(FabricError::Firmware { port, pci, allowed, desired })
    }
}

/// Plans the step that gives `adapter` the desired number of VFs.
fn plan_vf_count(
    config: &NodeFabricConfig,
    inventory: &PortInventory,
    port: &Port,
    adapter: &Adapter,
    attempts: &Attempts,
) -> Result<Option<Step>, FabricError> {
    let port = port.name.clone();
    if !adapter.iommu {
        return Err(FabricError::NoIommu(port));
    }
    // mlx4_core has one VF count for all its adapters, and a reload interrupts all of them.
    let is_affected = |other: &Adapter| other.pci == adapter.pci || (adapter.is_mlx4() && other.is_mlx4());
    let ports: Vec<_> = inventory.iter().filter(|port| port.adapter.as_ref().is_some_and(is_affected)).collect();
    let allowed = if adapter.is_mlx4() { adapter.max_vfs.min(MLX4_MAX_VFS) } else { adapter.max_vfs };
    let (present, desired) = (adapter.vfs.len(), desired_vf_count(config).min(allowed));
    // Unless `fabric.vfs` is set, VFs that another program created are sufficient.
    let is_sufficient = config.node_settings.vfs.is_none() && present >= config.vm_count.unwrap_or(0).max(1);
    if present == desired || is_sufficient {
        return Ok(None);
    }
    if let Some(used) =
        ports.iter().flat_map(|port| &port.adapter).flat_map(|adapter| &adapter.vfs).find(|vf| vf.is_in_use())
    {
        let user = used.vm.as_ref().map_or("this machine or a VM on it".into(), |vm| format!("the VM {vm}"));
        return Err(FabricError::InUse { port, present, desired, pci: used.pci.clone(), user });
    }
    if !adapter.is_mlx4() {
        return Ok(Some(Step::Create { pci: adapter.pci.clone(), count: desired, replace: present > 0 }));
    }
    if let Some(count) = attempts.mlx4_vfs.filter(|&count| count == desired || (count > 0 && count != present)) {
        return Err(FabricError::NotCreated { port, present, desired: count });
    }
    match ports.iter().find(|port| port.managed) {
        Some(managed) => Err(FabricError::WouldDisconnect { port, desired, managed: managed.name.clone() }),
        None => Ok(Some(Step::ReloadMlx4 { count: desired })),
    }
}
