//! Allocates the host resources for one run of a VM, and releases them afterwards.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use outboard_appliance::{modules, paths};
use outboard_config::vm::Vm;
use outboard_config::{Endpoint, Name, Node};
use outboard_dbus::fabric::fetch_peers;
use outboard_dbus::vm_storage::file_system;
use outboard_identity::append_revoked_keys;
use outboard_kit::{GuestNetwork, list_server_endpoints};
use outboard_link::ivshmem::{HOST_DIRECTORY, SLICE_SIZE, SLICES_PER_VM};
use outboard_sriov::{Vf, VfPool};
use procfs::{Current, Meminfo};
use tokio::process::Command;

use crate::guest::{Guest, RunRecord};
use crate::host::{Host, HostConfig};
use crate::leases::{GpuClaim, is_swappable, list_device_requests};
use crate::other_hosts::check_no_remote_disk;
use crate::placement::{self, Placement};
use crate::store::{DiskRequirement, Secrets, Store, VmOrigin};
use crate::util::{create_private_directory, ignore_not_found, run_blocking};
use crate::volumes::{GpuAccess, VolumeWriter};
use crate::{macvtap, nat, qemu};

/// Each QEMU runs as its own user, with an ID in `FIRST_UID..2 * FIRST_UID`.
const FIRST_UID: u32 = 1 << 30;
/// The address at which a guest behind QEMU's NAT reaches its host.
const NAT_HOST_ADDRESS: [u8; 4] = [10, 0, 2, 2];

/// Starts QEMU with the guest paused. After a failure, call [`clean_up`] to release what was allocated.
pub async fn start_vm(host: &Host, config: &Arc<HostConfig>, vm: &Vm, store: Store) -> Result<()> {
    prepare_disk(host, config, vm, store.clone()).await?;
    let (guest, root) = (Guest { name: vm.name.clone() }, store.locate_root(&vm.name)?);
    let vm_directory = root.vm_directory(&vm.name);
    let secrets = vm_directory.read_secrets(vm)?;
    ensure!(Path::new("/dev/kvm").exists(), "the host has no KVM; enable VT-x or AMD-V in its firmware");

    // There is no await between computing the sum and writing the record, so two guests cannot commit the same memory.
    let committed_bytes = Guest::list_all().iter().filter_map(Guest::read_record).map(|record| record.memory).sum();
    placement::check_memory(Meminfo::current()?.mem_total, committed_bytes, vm)?;
    let mut record = RunRecord {
        config_summary: RunRecord::summarize_config(vm),
        generation: vm.generation,
        memory: vm.memory.bytes(),
        warning: vm_directory.check_disk_size(vm).ok().flatten().unwrap_or_default(),
        is_on_state_partition: root.file_system == file_system::STATE_PARTITION,
        ..RunRecord::default()
    };
    guest.write_record(&record)?;
    if vm.huge_pages {
        placement::allow_huge_pages()?;
    }

    let (pool, entry) = (VfPool::new(&config.cluster, &config.node), vm.clone());
    let vf = run_blocking(move || claim_vf(&pool, &entry)).await?;
    match &vf {
        Some(vf) => (record.vf_pci_address, record.fabric_address) = (vf.pci.clone(), vf.address.0.addr().to_string()),
        None if vm.requests_vf() => record.warning = "no RDMA, because the host has no fabric port with SR-IOV".into(),
        None => {}
    }
    guest.write_record(&record)?;
    let placement = vf.as_ref().and_then(|vf| Placement::on_node(Path::new("/sys"), vf.numa_node?, vm));

    let servers = order_servers(config, vm, vf.as_ref(), &list_live_servers(host).await);
    if !vm.gpus.is_empty() {
        let (identity, devices) = (host.identity_path.clone(), list_device_requests(vm));
        let claim = GpuClaim {
            vm: vm.name.clone(),
            identity,
            servers: servers.iter().map(to_host_address).collect(),
            devices,
            is_swappable: is_swappable(vm),
        };
        record.gpus = Some(claim.clone());
        guest.write_record(&record)?;
        run_blocking(move || claim.acquire_leases()).await?;
    }

    let mac = vm.mac(config.cluster_name());
    let mut tap = None;
    if let Some(link) = &vm.link {
        run_blocking(|| Ok(modules::load_required("vhost_net")?)).await?;
        tap = Some(macvtap::attach(&vm.name, link, mac).await?);
    } else {
        let gpu_port = config.node.role.serves_gpus().then_some(config.node.gpu_port);
        nat::isolate_loopback(FIRST_UID..=FIRST_UID + (FIRST_UID - 1), gpu_port).await?;
    }
    // A macvtap carries nothing between a guest and its own host.
    let reaches_host = vf.is_some() || vm.link.is_none();
    let shares_memory = config.node.role.serves_gpus() && !vm.gpus.is_empty() && reaches_host;
    let slices = if shares_memory { create_slices(&vm.name)? } else { Vec::new() };
    let access = GpuAccess { servers, vf: vf.clone(), shared_memory: shares_memory };
    let (task_config, entry, directory) = (config.clone(), vm.clone(), guest.directory());
    let volumes = run_blocking(move || write_volumes(&task_config, &entry, &directory, &secrets, access)).await?;

    let [monitor, console] = guest.bind_sockets()?;
    let resources = qemu::RunResources {
        disk: vm_directory.disk_path(),
        uefi_variables: vm_directory.uefi_variables_path(),
        volumes,
        slices,
        mac,
        tap: tap.as_ref().map(AsRawFd::as_raw_fd),
        monitor: monitor.as_raw_fd(),
        console: console.as_raw_fd(),
        vf_pci_address: vf.map(|vf| vf.pci),
        numa_node: placement.as_ref().map(|placement| placement.node),
        uid: FIRST_UID + macvtap::hash_name(&vm.name) % FIRST_UID,
    };
    let mut command = Command::new(qemu::PROGRAM);
    command.args(qemu::build_arguments(vm, &resources));
    let cpus = placement.as_ref().map(Placement::to_cpu_set).transpose()?;
    guest.spawn(command, [monitor, console].into_iter().chain(tap).collect(), cpus)
}

/// Ensures that `vm` has its own disk on this host, creating one only if the VM has none anywhere.
async fn prepare_disk(host: &Host, config: &HostConfig, vm: &Vm, store: Store) -> Result<()> {
    // `check_disk` is safe without the record, and `maintenance` reports a failure.
    let _ = host.record_config().await;
    let status = host.fetch_config_status(config).await;
    let (task_store, entry) = (store.clone(), vm.clone());
    let requirement = run_blocking(move || task_store.check_disk(&entry, status)).await?;
    if let DiskRequirement::NotOnOtherHosts(origin) = requirement {
        if !matches!(origin, VmOrigin::Host(_)) {
            // A new VM that waits for its image need not query every host at each retry.
            store.images().check_available(vm)?;
        }
        check_no_remote_disk(config, &host.identity_path, vm, origin).await?;
    }
    let entry = vm.clone();
    run_blocking(move || store.prepare_disk(&entry, status)).await
}

/// Releases the resources of `guest`, which must not be running. Its disk is never touched.
pub async fn clean_up(config: &HostConfig, guest: &Guest) -> Result<()> {
    if !guest.directory().exists() {
        return Ok(());
    }
    macvtap::detach(&guest.name).await?;
    let (pool, guest) = (VfPool::new(&config.cluster, &config.node), guest.clone());
    run_blocking(move || {
        guest.release_gpus()?;
        pool.release(&guest.name)?;
        ignore_not_found(fs::remove_dir_all(Path::new(HOST_DIRECTORY).join(guest.name.as_str())))?;
        guest.remove()
    })
    .await
}

/// Returns `None` if `vm` requests no VF, or if the host has none and `vm` does not require one. Blocks.
pub fn claim_vf(pool: &VfPool, vm: &Vm) -> Result<Option<Vf>> {
    if !vm.requests_vf() {
        return Ok(None);
    }
    let vf = pool.claim(&vm.name)?;
    ensure!(vf.is_some() || vm.vf.is_none(), "the host has no fabric port with SR-IOV; add one, or remove `vf`");
    Ok(vf)
}

fn create_slices(vm: &Name) -> Result<Vec<PathBuf>> {
    let directory = Path::new(HOST_DIRECTORY).join(vm.as_str());
    let paths: Vec<_> = (0..SLICES_PER_VM).map(|index| directory.join(index.to_string())).collect();
    create_private_directory(&directory)?;
    let result = paths.iter().try_for_each(|path| File::create(path)?.set_len(SLICE_SIZE as u64));
    result.map(|()| paths).with_context(|| format!("cannot write in {}", directory.display()))
}

/// Returns the peers that currently have GPUs. They only determine an order, so a failed query yields an empty list.
async fn list_live_servers(host: &Host) -> Vec<String> {
    let peers = fetch_peers(&host.bus).await.unwrap_or_default();
    peers.into_iter().filter(|peer| !peer.gpus.is_empty()).map(|peer| peer.name).collect()
}

/// Orders the GPU servers for a guest: its own host, then the `live` servers, then the others.
fn order_servers(config: &HostConfig, vm: &Vm, vf: Option<&Vf>, live: &[String]) -> Vec<Endpoint> {
    let host = &config.node;
    let mut nodes: Vec<&Node> = config.cluster.gpu_servers().collect();
    nodes.sort_by_key(|node| (node.name != host.name, !live.iter().any(|name| name == node.name.as_str())));
    let mut list = list_server_endpoints(&config.cluster, &nodes, vf.map(|vf| vf.id.medium()));
    if host.role.serves_gpus() && vf.is_none() {
        list.retain(|server| *server != host.gpu_endpoint());
        if vm.link.is_none() {
            // QEMU maps this address to the host's loopback, so the guest needs no name server.
            list.insert(0, Endpoint { host: std::net::IpAddr::from(NAT_HOST_ADDRESS).into(), port: host.gpu_port });
        }
    }
    list
}

/// Converts one of a guest's server addresses to the address at which the host reaches that server.
fn to_host_address(server: &Endpoint) -> String {
    match server.host.ip() {
        Some(ip) if ip == std::net::IpAddr::from(NAT_HOST_ADDRESS) => format!("127.0.0.1:{}", server.port),
        _ => server.to_string(),
    }
}

/// Writes the seed, and the kit if the guest has GPUs.
fn write_volumes(
    config: &HostConfig,
    vm: &Vm,
    directory: &Path,
    secrets: &Secrets,
    access: GpuAccess,
) -> Result<Vec<PathBuf>> {
    let writer = VolumeWriter { cluster: config.cluster_name(), vm, directory };
    let mut paths = vec![writer.write_seed(&secrets.user_data, Some(GuestNetwork::for_vm(vm, &config.cluster)))?];
    if let Some(identity) = &secrets.identity {
        let identity = append_revoked_keys(identity, config.cluster.revoked_server_keys());
        paths.push(writer.write_kit(&identity, access, paths::CLIENT_DIR.into())?);
    }
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use outboard_config::Config;

    use super::*;
    use crate::testing::parse_vm;

    #[test]
    fn own_host_and_live_servers_come_first() {
        let nodes =
            "{ name = 'off', role = 'gpu-server' }, { name = 'on', role = 'both' }, { name = 'h', role = 'both' }";
        let config = Config::parse(&format!("cluster.name = 'lab'\nnode = [{nodes}]")).unwrap();
        let host_config =
            HostConfig { node: config.nodes[2].clone(), cluster: config, text: String::new(), is_removed: false };
        let list = |keys| {
            let servers = order_servers(&host_config, &parse_vm(keys), None, &["on".into()]);
            servers.iter().map(|server| server.host.to_string()).collect::<Vec<_>>()
        };
        assert_eq!(list(""), ["10.0.2.2", "on", "off"]);
        assert_eq!(list("link = 'lan'"), ["on", "off"]);
    }
}
