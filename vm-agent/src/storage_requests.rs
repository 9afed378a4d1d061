//! Handlers for the methods of `org.outboard.VmStorage1`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use outboard_config::Name;
use outboard_dbus::vm_storage::{DiskFile, Request, SnapshotAction};
use tokio::sync::OwnedMutexGuard;

use crate::agent::Agent;
use crate::guest::Guest;
use crate::monitor::DesiredPowerState;
use crate::requests::send_reply;
use crate::store::{DiskImport, Store, VmDirectory};
use crate::util::run_blocking;

pub async fn handle_request(agent: Arc<Agent>, request: Request) {
    agent.catch_up_with_config().await;
    match request {
        Request::ListFileSystems(reply) => {
            send_reply(reply, with_store(&agent, |store| store.list_file_systems())).await
        }
        Request::ListDisks(reply) => {
            let config = agent.host.config();
            send_reply(reply, with_store(&agent, move |store| store.list_disks(&Vec::from_iter(config.vms())))).await;
        }
        Request::ListImages(reply) => send_reply(reply, with_store(&agent, |store| store.list_images())).await,
        Request::HasDisk { vm, reply } => {
            send_reply(reply, with_store(&agent, move |store| store.has_disk(&vm.parse()?))).await;
        }
        Request::DeleteImage { name, reply } => {
            send_reply(reply, with_store(&agent, move |store| store.delete_image(&name.parse()?))).await;
        }
        Request::AttachDisk { vm, reply } => send_reply(reply, attach_disk(&agent, &vm)).await,
        Request::DeleteDisk { vm, reply } => send_reply(reply, delete_disk(&agent, &vm)).await,
        Request::ResetDisk { vm, reply } => send_reply(reply, reset_disk(&agent, &vm)).await,
        Request::ListSnapshots { vm, reply } => {
            send_reply(reply, with_store(&agent, move |store| store.require_disk(&vm.parse()?)?.list_snapshots()))
                .await;
        }
        Request::Snapshot { vm, name, action, reply } => {
            let operation = move |directory: VmDirectory| match action {
                SnapshotAction::Create => directory.create_snapshot(&name.parse()?),
                SnapshotAction::Restore => directory.restore_snapshot(&name.parse()?),
                SnapshotAction::Delete => directory.delete_snapshot(&name.parse()?),
            };
            send_reply(reply, with_idle_disk(&agent, &vm, operation)).await;
        }
        Request::ListDiskFiles { vm, reply } => {
            send_reply(reply, with_idle_disk(&agent, &vm, |directory| directory.list_disk_files())).await;
        }
        Request::ReadDiskFile { vm, name, version, offset, reply } => {
            let operation = move |directory: VmDirectory| directory.read_disk_file(&name, version, offset);
            send_reply(reply, with_idle_disk(&agent, &vm, operation)).await;
        }
        Request::BeginImport { vm, files, reply } => send_reply(reply, begin_import(&agent, &vm, files)).await,
        Request::WriteImport { import, name, offset, bytes, reply } => {
            let write = move || agent.imports.update(import, |import| import.write(&name, offset, &bytes));
            send_reply(reply, run_blocking(write)).await;
        }
        Request::FinishImport { import, reply } => send_reply(reply, finish_import(&agent, import)).await,
    }
}

async fn with_store<T: Send + 'static>(
    agent: &Agent,
    operation: impl FnOnce(Store) -> Result<T> + Send + 'static,
) -> Result<T> {
    let store = agent.host.open_store().await?;
    run_blocking(move || operation(store)).await
}

/// Fails if QEMU has the disk of `vm` open, and keeps the VM from starting until the guard is dropped.
async fn lock_idle_disk(agent: &Agent, vm: &Name) -> Result<OwnedMutexGuard<()>> {
    let guard = agent.host.try_lock_disk(vm).await?;
    ensure!(!Guest { name: vm.clone() }.is_alive(), "{vm} is running; stop it first with `outboard vm stop {vm}`");
    Ok(guard)
}

async fn with_idle_disk<T: Send + 'static>(
    agent: &Agent,
    vm: &str,
    operation: impl FnOnce(VmDirectory) -> Result<T> + Send + 'static,
) -> Result<T> {
    let name = vm.parse()?;
    let _guard = lock_idle_disk(agent, &name).await?;
    with_store(agent, move |store| operation(store.require_disk(&name)?)).await
}

async fn attach_disk(agent: &Agent, vm: &str) -> Result<()> {
    let config = agent.host.config();
    let (entry, status) = (config.require_vm(vm)?.clone(), agent.host.fetch_config_status(&config).await);
    with_store(agent, move |store| store.attach_disk(&entry, status)).await?;
    agent.wake_all();
    Ok(())
}

async fn delete_disk(agent: &Agent, vm: &str) -> Result<()> {
    let name: Name = vm.parse()?;
    let _guard = lock_idle_disk(agent, &name).await?;
    let is_configured = agent.host.config().find_vm(&name).is_some();
    with_store(agent, move |store| store.delete_disk(&name, is_configured)).await?;
    if is_configured {
        // Otherwise the VM would immediately get a new disk.
        agent.get_supervisor(vm)?.set_power_state(DesiredPowerState::ShutDown).await?;
    }
    Ok(())
}

async fn reset_disk(agent: &Agent, vm: &str) -> Result<()> {
    let entry = agent.host.config().require_vm(vm)?.clone();
    let _guard = lock_idle_disk(agent, &entry.name).await?;
    with_store(agent, move |store| store.reset_disk(&entry)).await?;
    agent.wake_all();
    Ok(())
}

async fn begin_import(agent: &Agent, vm: &str, files: Vec<DiskFile>) -> Result<u64> {
    let name = agent.host.config().require_vm(vm)?.name.clone();
    agent.imports.insert(with_store(agent, move |store| DiskImport::begin(store, name, &files)).await?)
}

async fn finish_import(agent: &Agent, id: u64) -> Result<()> {
    let (import, config) = (agent.imports.remove(id)?, agent.host.config());
    let entry = config.require_vm(import.vm.as_str())?.clone();
    let status = agent.host.fetch_config_status(&config).await;
    let _guard = lock_idle_disk(agent, &entry.name).await?;
    run_blocking(move || import.commit(&entry, status)).await?;
    agent.wake_all();
    Ok(())
}
