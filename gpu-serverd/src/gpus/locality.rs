//! Where each GPU is attached, and the cores that are nearest to it.

use std::collections::BTreeSet;
use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use outboard_mig::Device;
use outboard_nvml::{Nvml, query_value};
use outboard_topology::{Gpu, PciDevice, Topology, list_local_cpus, list_rdma_ports};
use tokio::process::Command;

/// A worker has several busy threads, so with fewer local cores than this it may use all cores.
const MIN_LOCAL_CPUS: usize = 4;

fn read_pci_address(uuid: &str) -> Option<String> {
    let nvml = Nvml::open().ok()?;
    let gpu = nvml.find_physical_gpu(uuid).ok()?;
    let info = query_value(|info| nvml.nvmlDeviceGetPciInfo_v3(gpu, info)).ok()?;
    Some(format!("{:04x}:{:02x}:{:02x}.0", info.domain, info.bus, info.device))
}

pub(super) fn read_pci_device(uuid: &str) -> Option<PciDevice> {
    PciDevice::read("/".as_ref(), &read_pci_address(uuid)?)
}

pub fn read_topology(devices: &[Device]) -> Topology {
    let to_gpu = |device: &Device| Gpu {
        uuid: device.uuid.clone(),
        name: device.name.clone(),
        pci: read_pci_device(&device.uuid),
    };
    Topology { gpus: devices.iter().map(to_gpu).collect(), ports: list_rdma_ports("/".as_ref()) }
}

/// Restricts the process of `command` to the NUMA nodes of the devices `uuids`. Its memory then comes from them too.
pub fn bind_to_nearest_cpus(command: &mut Command, uuids: &[String]) {
    let has_several_nodes = Path::new("/sys/devices/system/node/node1").exists();
    let Some(allowed) = sched_getaffinity(Pid::from_raw(0)).ok().filter(|_| has_several_nodes) else { return };
    let addresses: Vec<_> = uuids.iter().filter_map(|uuid| read_pci_address(uuid)).collect();
    if let Some(cpus) = select_cpus("/".as_ref(), &addresses, &allowed) {
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || Ok(sched_setaffinity(Pid::from_raw(0), &cpus)?)) };
    }
}

fn select_cpus(root: &Path, gpu_addresses: &[String], allowed: &CpuSet) -> Option<CpuSet> {
    let local_cpus = gpu_addresses.iter().flat_map(|address| list_local_cpus(root, address));
    let cpus: BTreeSet<_> = local_cpus.filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
    let mut selected = CpuSet::new();
    cpus.iter().try_for_each(|&cpu| selected.set(cpu)).ok()?;
    (cpus.len() >= MIN_LOCAL_CPUS).then_some(selected)
}

#[cfg(test)]
mod tests {
    use outboard_test_support::SysfsModel;

    use super::*;

    #[test]
    fn worker_gets_allowed_cpus_of_its_gpus() {
        let model = SysfsModel::with_eight_gpus();
        let create_set = |cpus: std::ops::Range<usize>| {
            let mut set = CpuSet::new();
            cpus.for_each(|cpu| set.set(cpu).unwrap());
            set
        };
        let select = |gpus: &[u8], allowed| {
            let addresses: Vec<_> = gpus.iter().copied().map(SysfsModel::format_gpu_address).collect();
            select_cpus(model.root(), &addresses, &create_set(allowed))
        };
        assert_eq!(select(&[5], 0..16), Some(create_set(8..16)));
        assert_eq!(select(&[0, 5], 2..14), Some(create_set(2..14)));
        assert_eq!(select(&[5], 0..10), None);
    }
}
