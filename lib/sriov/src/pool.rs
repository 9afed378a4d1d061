//! Creates virtual functions and assigns them to VMs.
//!
//! A [`VfPool`] keeps no state of its own, so several processes can each have one. They share sysfs, one file for each
//! claim, and a lock. Every call blocks, on real adapters for up to several minutes.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use outboard_config::fabric::{Medium, VfId};
use outboard_config::{Cidr, Config, Name, Node};
use rtnetlink::sys::protocols::{NETLINK_RDMA, NETLINK_ROUTE};

use crate::config::NodeFabricConfig;
use crate::error::FabricError;
use crate::inventory::PortInventory;
use crate::netlink;
use crate::plan::{Attempts, Plan, Step, compute_plan, is_settled, list_vf_sources};
use crate::port::{Adapter, Port};
use crate::sysfs::{claims_directory, list_directory, pci_directory, read_text};
use crate::system::{Linux, MODPROBE, System};
use crate::vf_handle::VfHandle;

const MSTCONFIG: &str = "/usr/bin/mstconfig";
/// With an adapter's PCI address appended, the name of the file that marks its firmware as configured.
const FIRMWARE_MARKER_PREFIX: &str = "firmware-";
const SETTLED_MARKER: &str = "settled";
pub(crate) const SETTLE_TIMEOUT: Duration = Duration::from_secs(20);
/// A link trains within seconds, and a subnet manager sweeps every ten seconds.
pub(crate) const PORT_ACTIVE_TIMEOUT: Duration = Duration::from_secs(60);
/// A process that is exiting closes its devices last.
const VF_CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A virtual function that is ready to be passed through.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vf {
    pub pci: String,
    pub numa_node: Option<u32>,
    pub port: String,
    pub id: VfId,
    /// The fabric address of the guest's interface.
    pub address: Cidr,
    pub mtu: u32,
    /// Whether the guest must add software RoCE to its interface.
    pub soft_roce: bool,
}

#[derive(Clone)]
pub struct VfPool {
    pub(crate) system: Arc<dyn System>,
    pub(crate) config: NodeFabricConfig,
}

impl From<NodeFabricConfig> for VfPool {
    fn from(config: NodeFabricConfig) -> Self {
        Self { system: Arc::new(Linux), config }
    }
}

impl VfPool {
    pub fn new(config: &Config, node: &Node) -> Self {
        NodeFabricConfig::new(config, node).into()
    }

    /// Brings the fabric ports up and creates their software RoCE devices and VFs. Returns the unresolved errors.
    pub fn prepare(&self) -> Vec<FabricError> {
        self.lock().map_or_else(|error| vec![error], |_lock| self.prepare_locked())
    }

    /// Assigns a VF to `vm`, or returns the VF that `vm` already has. Returns `None` if this host provides no VFs.
    pub fn claim(&self, vm: &Name) -> Result<Option<Vf>, FabricError> {
        if let Some(handle) = VfHandle::find_claimed(&self.scan_ports(), vm) {
            return Ok(Some(self.describe_vf(&handle, vm)));
        }
        self.prepare();
        // A port's speed, and therefore the port selection, is known only once the port has a link.
        let find_inactive = |inventory: &PortInventory| {
            FabricError::for_inactive_port(list_vf_sources(&self.config, inventory).first()?.0)
        };
        self.wait_until(PORT_ACTIVE_TIMEOUT, find_inactive)?;

        let _lock = self.lock()?;
        let mut errors = self.prepare_locked();
        let inventory = self.scan_ports();
        if let Some(handle) = VfHandle::find_claimed(&inventory, vm) {
            return Ok(Some(self.describe_vf(&handle, vm)));
        }
        let mut sources = list_vf_sources(&self.config, &inventory);
        if sources.is_empty() {
            return errors.into_iter().find(|error| matches!(error, FabricError::NoSuchPort(_))).map_or(Ok(None), Err);
        }
        self.retain_ports_with_servers(&mut sources);
        sources.sort_by_key(|(_, adapter)| adapter.vfs.iter().filter(|vf| vf.is_in_use()).count());
        for handle in sources.into_iter().flat_map(|(port, adapter)| VfHandle::iter_free(port, adapter)) {
            if let Some(conflict) = handle.find_iommu_conflict(&*self.system) {
                errors.push(conflict);
                continue;
            }
            let vf = self.describe_vf(&handle, vm);
            // The claim is written first, so that after a crash the next process can remove the VM's MAC or GUID from
            // the VF.
            let record = fs::write(self.claims_directory().join(&vf.pci), vm.as_str());
            record
                .map_err(FabricError::from_io(format!("record the claim in {}", self.claims_directory().display())))?;
            handle.assign(&*self.system, vf.id, self.config.cluster_settings.vlan).inspect_err(|_| {
                let _ = self.release_vf(&handle).or_else(|_| self.remove_claim(&handle));
            })?;
            log::info!("{vm} has virtual function {} of {}, as {}", vf.pci, vf.port, vf.id);
            return Ok(Some(vf));
        }
        Err(errors.into_iter().next().unwrap_or_else(|| FabricError::Exhausted(vm.clone())))
    }

    /// Removes the ports that are on another network, such as a storage fabric. Keeps all if no GPU server answers.
    fn retain_ports_with_servers(&self, sources: &mut Vec<(&Port, &Adapter)>) {
        let has_server = |&(port, _): &(&Port, &Adapter)| {
            let interface = port.bond.as_ref().unwrap_or(&port.name);
            self.system.has_neighbor(interface, &self.config.list_server_addresses(port.medium))
        };
        if sources.len() > 1 && !self.config.gpu_servers.is_empty() {
            let reaching: Vec<_> = sources.iter().copied().filter(has_server).collect();
            if !reaching.is_empty() {
                *sources = reaching;
            }
        }
    }

    /// Releases the VF of `vm`, if it has one, and frees its MAC address or GUID for use on another host.
    pub fn release(&self, vm: &Name) -> Result<(), FabricError> {
        self.wait_until(VF_CLOSE_TIMEOUT, |inventory| {
            let handle = VfHandle::find_claimed(inventory, vm).filter(|handle| handle.function.busy)?;
            Some(FabricError::StillOpen { pci: handle.function.pci.clone(), vm: vm.clone() })
        })?;
        let (_lock, inventory) = (self.lock()?, self.scan_ports());
        // A process that was killed before it bound the VF has left only the claim file.
        let is_claimed = |handle: &VfHandle<'_>| {
            read_text(self.claims_directory().join(&handle.function.pci)).is_some_and(|owner| owner == vm.as_str())
        };
        let mut claimed = VfHandle::iter_all(&inventory).filter(|handle| is_claimed(handle) && !handle.function.busy);
        claimed.try_for_each(|handle| self.release_vf(&handle))
    }

    fn release_vf(&self, handle: &VfHandle<'_>) -> Result<(), FabricError> {
        let (NodeFabricConfig { cluster, node, .. }, pci) = (&self.config, &handle.function.pci);
        handle.reset(&*self.system, VfId::for_unassigned(cluster, node, pci, handle.port.medium))?;
        self.remove_claim(handle)
    }

    fn remove_claim(&self, handle: &VfHandle<'_>) -> Result<(), FabricError> {
        let pci = &handle.function.pci;
        fs::remove_file(self.claims_directory().join(pci))
            .map_err(FabricError::from_io(format!("remove the claim on {pci}")))
    }

    /// Returns the problems of this node's fabric, without changing anything or waiting.
    pub fn diagnose(&self) -> Vec<FabricError> {
        let inventory = self.scan_ports();
        let mut errors = self.plan_next_steps(&inventory).errors;
        for port in inventory.selected() {
            let first_key = port.rdma.as_ref().and_then(|rdma| rdma.pkey).filter(|_| port.medium == Medium::Infiniband);
            let keys = first_key.map(|key| key & 0x7fff).zip(self.config.cluster_settings.pkey);
            let mismatch = keys.filter(|&(actual, expected)| actual != u32::from(expected));
            let mismatch = mismatch.map(|(actual, expected)| FabricError::WrongPartition {
                port: port.name.clone(),
                actual,
                expected,
            });
            errors.extend(FabricError::for_inactive_port(port).or(mismatch));
        }
        for (port, adapter) in list_vf_sources(&self.config, &inventory) {
            errors.extend(
                VfHandle::iter_free(port, adapter).find_map(|handle| handle.find_iommu_conflict(&*self.system)),
            );
        }
        errors
    }

    pub(crate) fn scan_ports(&self) -> PortInventory {
        PortInventory::scan_system(&*self.system, &self.config)
    }

    fn claims_directory(&self) -> PathBuf {
        claims_directory(self.system.root())
    }

    fn lock(&self) -> Result<File, FabricError> {
        let directory = self.claims_directory();
        // The mode is 0700 because any user who can open the directory can lock it and block every VM start.
        let opened =
            DirBuilder::new().recursive(true).mode(0o700).create(&directory).and_then(|()| File::open(&directory));
        opened
            .and_then(|file| file.lock().map(|()| file))
            .map_err(FabricError::from_io(format!("lock {}", directory.display())))
    }

    /// Polls until `find_error` returns `None`. Returns its last error after `timeout`.
    fn wait_until<E>(&self, timeout: Duration, find_error: impl Fn(&PortInventory) -> Option<E>) -> Result<(), E> {
        let mut elapsed = Duration::ZERO;
        while let Some(error) = find_error(&self.scan_ports()) {
            if elapsed >= timeout {
                return Err(error);
            }
            self.system.sleep(POLL_INTERVAL);
            elapsed += POLL_INTERVAL;
        }
        Ok(())
    }

    fn describe_vf(&self, handle: &VfHandle<'_>, vm: &Name) -> Vf {
        let VfHandle { port, adapter, function } = handle;
        let id = VfId::for_vm(&self.config.cluster, vm, port.medium);
        Vf {
            pci: function.pci.clone(),
            numa_node: adapter.numa_node,
            port: port.name.clone(),
            id,
            address: id.address(&self.config.cluster),
            mtu: port.mtu,
            soft_roce: self.config.cluster_settings.soft_roce && port.rdma.as_ref().is_none_or(|rdma| rdma.is_software),
        }
    }

    fn plan_next_steps(&self, inventory: &PortInventory) -> Plan {
        let counts = read_text(self.system.root().join("sys/module/mlx4_core/parameters/num_vfs"));
        let files = list_directory(self.claims_directory());
        let attempts = Attempts {
            mlx4_vfs: counts.map(|counts| counts.split(',').filter_map(|count| count.parse::<usize>().ok()).sum()),
            settled: read_text(self.claims_directory().join(SETTLED_MARKER)),
            firmware: files
                .iter()
                .filter_map(|name| name.strip_prefix(FIRMWARE_MARKER_PREFIX))
                .map(Into::into)
                .collect(),
        };
        compute_plan(&self.config, inventory, &attempts)
    }

    /// Rescans after each step, because a step can change the set of ports. No step is attempted twice.
    fn prepare_locked(&self) -> Vec<FabricError> {
        let (mut attempted, mut failures) = (Vec::new(), Vec::new());
        loop {
            let Plan { steps, errors } = self.plan_next_steps(&self.scan_ports());
            let Some(step) = steps.into_iter().find(|step| !attempted.contains(step)) else {
                failures.extend(errors);
                return failures;
            };
            failures.extend(self.apply_step(&step).err());
            attempted.push(step);
        }
    }

    fn apply_step(&self, step: &Step) -> Result<(), FabricError> {
        let system = &*self.system;
        let (action, result) = match step {
            Step::BringUp { port, index } => {
                (format!("bring {port} up"), system.send_netlink(NETLINK_ROUTE, &netlink::encode_link_up(*index)))
            }
            Step::Settle { ports } => {
                // An uncabled port is normal, so a timeout is not an error and the wait is not repeated.
                let _ = self.wait_until(SETTLE_TIMEOUT, |inventory| (!is_settled(inventory)).then_some(()));
                ("select the fabric ports".into(), fs::write(self.claims_directory().join(SETTLED_MARKER), ports))
            }
            Step::AddSoftRoce { interface, index } => {
                let message = netlink::encode_add_rxe(&format!("rxe{index}"), interface);
                (format!("add soft RoCE (rdma_rxe) to {interface}"), system.send_netlink(NETLINK_RDMA, &message))
            }
            Step::Create { pci, count, replace } => {
                let write = |file, value: usize| {
                    system.write_sysfs(&pci_directory(system.root(), pci).join(file), &value.to_string())
                };
                let create = || {
                    // A host driver would spend seconds and memory on each VF, and then be unbound.
                    write("sriov_drivers_autoprobe", 0)?;
                    replace.then(|| write("sriov_numvfs", 0)).transpose()?;
                    write("sriov_numvfs", *count)
                };
                (format!("create {count} virtual functions on {pci}"), create())
            }
            Step::ReloadMlx4 { count } => {
                let is_loaded = |module: &&str| system.root().join("sys/module").join(module).exists();
                let modules: Vec<_> = ["mlx4_ib", "mlx4_en", "mlx4_core"].into_iter().filter(is_loaded).collect();
                // `modprobe -r` would also unload IPoIB, which other adapters use.
                let unloaded = modules.iter().try_for_each(|module| system.unload_module(module));
                // Reload even if unloading failed, because some modules may already be unloaded.
                let core = system.run_command(&[MODPROBE, "mlx4_core", &format!("num_vfs={count}"), "probe_vf=0"]);
                let others = system.run_command(&[&[MODPROBE, "--all"], &modules[..]].concat());
                (format!("reload mlx4_core with {count} virtual functions"), unloaded.and(core).and(others))
            }
            Step::SetFirmware { port, pci, count } => {
                let set = system.run_command(&[
                    MSTCONFIG,
                    "-y",
                    "-d",
                    pci,
                    "set",
                    "SRIOV_EN=1",
                    &format!("NUM_OF_VFS={count}"),
                ]);
                let marked = set.and_then(|()| {
                    fs::write(self.claims_directory().join(format!("{FIRMWARE_MARKER_PREFIX}{pci}")), "")
                });
                (format!("enable SR-IOV in the firmware of {port} with mstflint's {MSTCONFIG}"), marked)
            }
        };
        result.inspect(|()| log::info!("fabric: {action}")).map_err(FabricError::from_io(action))
    }
}
