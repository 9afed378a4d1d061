//! Keeps one idle worker that has initialized the driver and created a context, so that a client starts faster.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use outboard_protocol::Response;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::launch::{IdleWorker, WorkerPolicy, WorkerSpec};
use crate::accounts::AccountRegistry;
use crate::gpus::{Inventory, list_uuids};

/// Creating a context takes kernel driver locks, which would slow the first calls of the client that took the spare.
const REPLACEMENT_DELAY: Duration = Duration::from_secs(1);
/// An upper bound on the size of a context. The spare has no account, so it must fit in memory that no program uses.
const CONTEXT_BYTES: u64 = 1 << 30;

pub struct SpareWorker {
    accounts: Arc<AccountRegistry>,
    inventory: Arc<Inventory>,
    policy: WorkerPolicy,
    current: Mutex<Option<StartingWorker>>,
}

struct StartingWorker {
    /// The same as [`WorkerSpec::devices`].
    devices: Vec<String>,
    start_task: JoinHandle<Response<IdleWorker>>,
}

impl SpareWorker {
    pub fn start(accounts: Arc<AccountRegistry>, inventory: Arc<Inventory>, policy: WorkerPolicy) -> Arc<Self> {
        let spare = Arc::new(Self { accounts, inventory, policy, current: Mutex::default() });
        tokio::spawn(spare.clone().start_first_worker());
        spare
    }

    async fn start_first_worker(self: Arc<Self>) {
        // The client of a private server is already waiting, so its worker starts before discovery. That requires the
        // device files, which the daemon's driver initialization can create and a sandboxed worker cannot.
        if !self.policy.replace_spare && Path::new("/dev/nvidia-uvm").exists() {
            return self.start_worker(Vec::new());
        }
        match self.inventory.discover_devices().await {
            Ok(devices) => self.start_worker(list_uuids(devices)),
            Err(refusal) if self.policy.replace_spare => log::warn!("{refusal}"),
            Err(_) => {}
        }
    }

    /// A context on a MIG instance would block layout changes, so only physical GPUs get a spare.
    fn is_allowed_on(&self, devices: &[String]) -> bool {
        devices.first().is_none_or(|uuid| self.accounts.has_unused_memory(uuid, CONTEXT_BYTES))
            && devices.iter().all(|uuid| uuid.starts_with("GPU-"))
    }

    fn start_worker(&self, devices: Vec<String>) {
        let mut current = self.current.lock();
        if current.as_ref().is_none_or(|worker| worker.devices != devices) && self.is_allowed_on(&devices) {
            let spec = WorkerSpec { devices: devices.clone(), is_warm: true, ..WorkerSpec::default() };
            *current = Some(StartingWorker { devices, start_task: tokio::spawn(IdleWorker::start(spec, self.policy)) });
        }
    }

    /// Stops the spare if its device no longer has unused memory for it.
    pub fn evict_if_needed(&self) {
        self.current.lock().take_if(|worker| !self.is_allowed_on(&worker.devices));
    }

    /// Returns the spare if it has exactly `devices`. The replacement is for `devices` in either case, because the next
    /// program or share is likely to use them.
    pub(super) async fn take_worker(self: &Arc<Self>, devices: &[String]) -> Option<IdleWorker> {
        if self.policy.replace_spare {
            let (spare, devices) = (self.clone(), devices.to_vec());
            tokio::spawn(async move {
                tokio::time::sleep(REPLACEMENT_DELAY).await;
                spare.start_worker(devices);
            });
        }
        let is_all_devices = list_uuids(self.inventory.devices()) == devices;
        let is_match =
            |worker: &mut StartingWorker| worker.devices == devices || (worker.devices.is_empty() && is_all_devices);
        let worker = self.current.lock().take_if(is_match)?;
        worker.start_task.await.ok()?.ok().filter(IdleWorker::is_usable)
    }
}
