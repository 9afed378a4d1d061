//! The set of accounts, and the workers' slots in them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use gpu_worker::driver::NvmlDevice;
use outboard_protocol::accounting::MAX_WORKERS_PER_ACCOUNT;
use outboard_protocol::{Refusal, Response};
use parking_lot::Mutex;

use super::account::{Account, AccountSpec, AccountWorker, DeviceAccounts};
use super::memory_limits::enforce_memory_limits;
use super::process::Process;
use super::scheduler::run_scheduler;
use crate::refusal::refuse_unavailable;

#[derive(Default)]
pub struct AccountRegistry(Mutex<RegistryState>);

#[derive(Default)]
struct RegistryState {
    accounts: Vec<Weak<Account>>,
    /// In bytes, keyed by device UUID.
    unleased_limits: BTreeMap<String, u64>,
    /// The devices that have workers. Removing an entry stops the device's threads.
    active_devices: BTreeMap<String, Arc<Mutex<DeviceAccounts>>>,
}

impl RegistryState {
    fn iter_accounts(&self) -> impl Iterator<Item = Arc<Account>> {
        self.accounts.iter().filter_map(Weak::upgrade)
    }

    /// Updates the accounting pages of `device`, and the account list that its threads read.
    fn publish_device(&mut self, device: &str) {
        let has_workers = |account: &Arc<Account>| {
            let state = account.state.lock();
            state.spec.device == device && !state.workers.is_empty()
        };
        let current = DeviceAccounts {
            accounts: self.iter_accounts().filter(has_workers).collect(),
            unleased_limit_bytes: self.unleased_limits.get(device).copied(),
        };
        let is_shared = current.iter_active().count() > 1;
        let unleased_pids = current.list_unleased_pids();
        for account in &current.accounts {
            let (spec, page) = (account.spec(), &account.page);
            if spec.lease_id.is_none() {
                let co_tenants: Vec<_> = unleased_pids.iter().copied().filter(|&pid| !page.has_worker(pid)).collect();
                page.set_co_tenants(&co_tenants);
            }
            page.memory_limit.set(if spec.lease_id.is_some() {
                spec.limit_bytes
            } else {
                current.unleased_limit_bytes
            });
            page.pinned_limit.set(spec.limit_bytes);
            page.shared.store(is_shared.into(), Relaxed);
        }
        if current.accounts.is_empty() {
            self.active_devices.remove(device);
        } else {
            *self.active_devices.entry(device.into()).or_insert_with(|| spawn_device_threads(device)).lock() = current;
        }
    }
}

/// The scheduler has its own thread, because NVML calls can block while the driver is busy or the GPU hangs. Both
/// threads exit after the result is dropped.
fn spawn_device_threads(device: &str) -> Arc<Mutex<DeviceAccounts>> {
    let shared_accounts = Arc::<Mutex<DeviceAccounts>>::default();
    let iter_snapshots = || {
        let weak_accounts = Arc::downgrade(&shared_accounts);
        std::iter::from_fn(move || Some(weak_accounts.upgrade()?.lock().clone()))
    };
    let (device, enforcer_snapshots, scheduler_snapshots) = (device.to_owned(), iter_snapshots(), iter_snapshots());
    std::thread::spawn(move || enforce_memory_limits(&device, enforcer_snapshots));
    std::thread::spawn(move || run_scheduler(scheduler_snapshots));
    shared_accounts
}

impl AccountRegistry {
    /// Returns the open account with the lease, tenant and device of `spec` and updates its limits, or creates it. An
    /// account exists while it has a reference or a worker.
    pub fn open_account(&self, spec: AccountSpec) -> io::Result<Arc<Account>> {
        let mut registry = self.0.lock();
        let existing = registry.iter_accounts().find(|account| {
            let state = account.state.lock();
            let AccountSpec { lease_id, tenant, device, .. } = &state.spec;
            !state.is_closed && (lease_id, tenant, device) == (&spec.lease_id, &spec.tenant, &spec.device)
        });
        if let Some(account) = existing {
            if std::mem::replace(&mut account.state.lock().spec, spec.clone()) != spec {
                registry.publish_device(&spec.device);
            }
            return Ok(account);
        }
        let account = Arc::new(Account::new(spec)?);
        registry.accounts.retain(|account| account.strong_count() > 0);
        registry.accounts.push(Arc::downgrade(&account));
        Ok(account)
    }

    pub fn list_accounts(&self) -> Vec<Arc<Account>> {
        self.0.lock().iter_accounts().collect()
    }

    /// Returns the last measurement of each worker's GPU memory, summed over its devices.
    pub fn sum_memory_by_pid(&self) -> BTreeMap<u32, u64> {
        let mut totals = BTreeMap::new();
        for account in self.list_accounts() {
            for (&pid, bytes) in &account.state.lock().memory_by_pid {
                *totals.entry(pid).or_default() += bytes;
            }
        }
        totals
    }

    /// Limits the total memory of the unleased accounts on `device`.
    pub fn set_unleased_limit(&self, device: &str, limit_bytes: Option<u64>) {
        let mut registry = self.0.lock();
        let previous_limit = match limit_bytes {
            Some(limit_bytes) => registry.unleased_limits.insert(device.into(), limit_bytes),
            None => registry.unleased_limits.remove(device),
        };
        if previous_limit != limit_bytes {
            registry.publish_device(device);
        }
    }

    /// Whether `bytes` of `device` are unleased, or belong to a lease that runs no program.
    pub fn has_unused_memory(&self, device: &str, bytes: u64) -> bool {
        let registry = self.0.lock();
        let idle_accounts =
            registry.iter_accounts().filter(|account| account.is_leased() && account.process_count() == 0);
        let mut idle_specs = idle_accounts.map(|account| account.spec());
        registry.unleased_limits.get(device).is_none_or(|&limit| limit >= bytes)
            || idle_specs.any(|spec| spec.device == device && spec.limit_bytes.is_none_or(|limit| limit >= bytes))
    }

    /// Queries NVML for the bytes that unleased workers hold on `device`. Returns `u64::MAX` if NVML fails.
    pub fn measure_unleased_memory(&self, device: &str) -> u64 {
        let current = self.0.lock().active_devices.get(device).map(|accounts| accounts.lock().clone());
        let current = current.unwrap_or_default();
        if current.iter_active().all(|account| account.is_leased()) {
            return 0;
        }
        let Some(usage) = NvmlDevice::open(device).ok().and_then(|nvml| nvml.get_process_memory().ok()) else {
            return u64::MAX;
        };
        let unleased_pids = current.list_unleased_pids();
        usage.iter().filter(|(pid, _)| unleased_pids.contains(pid)).map(|(_, bytes)| bytes).sum()
    }

    /// Reserves a worker slot in `account`. A worker that is being adopted passes its index as `required_index`.
    pub fn reserve_slot(
        self: &Arc<Self>,
        account: Arc<Account>,
        is_cuda: bool,
        required_index: Option<usize>,
    ) -> Response<WorkerSlot> {
        let index = {
            let mut state = account.state.lock();
            if state.is_closed {
                return Err(refuse_unavailable("the lease has ended; request a new one"));
            }
            let is_usable = |index: &usize| {
                required_index.is_none_or(|required| required == *index) && !state.workers.contains_key(index)
            };
            let index = (0..MAX_WORKERS_PER_ACCOUNT).find(is_usable).ok_or_else(refuse_too_many_workers)?;
            state.workers.insert(index, AccountWorker { is_cuda, ..AccountWorker::default() });
            index
        };
        account.process_count.send_modify(|count| *count += u32::from(is_cuda));
        let slot = WorkerSlot { registry: self.clone(), account, index };
        slot.publish_device();
        Ok(slot)
    }
}

pub fn refuse_too_many_workers() -> Refusal {
    refuse_unavailable(format!("a tenant may run {MAX_WORKERS_PER_ACCOUNT} programs on one server; end some first"))
}

/// A worker's slot in an account. Dropping it frees the slot.
pub struct WorkerSlot {
    registry: Arc<AccountRegistry>,
    pub account: Arc<Account>,
    pub index: usize,
}

impl WorkerSlot {
    /// Kills `process` if the account was closed while the worker was starting.
    pub fn set_process(&self, process: Process) {
        let mut state = self.account.state.lock();
        state.workers.entry(self.index).and_modify(|worker| worker.process = Some(process));
        if state.is_closed {
            process.kill();
        }
        drop(state);
        self.account.page.workers[self.index].pid.store(process.pid, Relaxed);
        self.publish_device();
    }

    pub fn page_fd(&self) -> BorrowedFd<'_> {
        self.account.page.file()
    }

    pub fn swap_page_fd(&self) -> Option<BorrowedFd<'_>> {
        self.account.swap_page.as_ref().map(|page| page.file())
    }

    fn publish_device(&self) {
        self.registry.0.lock().publish_device(&self.account.spec().device);
    }
}

impl Drop for WorkerSlot {
    fn drop(&mut self) {
        let (mut state, counters) = (self.account.state.lock(), &self.account.page.workers[self.index]);
        let was_cuda = state.workers.remove(&self.index).is_some_and(|worker| worker.is_cuda);
        state.exited_worker_traffic.add_counters(counters);
        counters.clear();
        self.account.swap_page.iter().for_each(|page| page.workers[self.index].clear());
        drop(state);
        self.account.process_count.send_modify(|count| *count -= u32::from(was_cuda));
        self.publish_device();
    }
}
