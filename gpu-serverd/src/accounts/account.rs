//! One tenant's use of one device, under one lease or without a lease.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use outboard_protocol::accounting::{MappedPage, WorkerCounters};
use outboard_protocol::lease::Usage;
use outboard_protocol::shared_page::PageMapping;
use outboard_protocol::swap::SwapPage;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::fair_share::SchedulerState;
use super::process::Process;

/// The key and the limits of an account.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccountSpec {
    /// `None` for the tenant's use of unleased memory.
    #[serde(rename = "lease")]
    pub lease_id: Option<String>,
    pub tenant: String,
    /// The device's UUID.
    pub device: String,
    /// The limit on GPU memory and, separately, on pinned host memory.
    #[serde(rename = "memory")]
    pub limit_bytes: Option<u64>,
    pub weight: u32,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub priority: u32,
    #[serde(default, rename = "swappable", skip_serializing_if = "std::ops::Not::not")]
    pub is_swappable: bool,
}

fn is_zero(value: &u32) -> bool {
    *value == 0
}

/// A swappable account must keep to `allowed_bytes` while such accounts together exceed `device_capacity`.
#[derive(Clone, Copy)]
pub(super) struct SwapLimit {
    pub allowed_bytes: u64,
    pub device_capacity: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct AccountWorker {
    /// `None` while the worker is starting.
    pub process: Option<Process>,
    /// The worker serves CUDA, and not NVML.
    pub is_cuda: bool,
    /// The worker's part of the account's busy time.
    pub busy_time: Duration,
    pub peak_memory: u64,
}

/// Link traffic, from the daemon's point of view.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    received_bytes: u64,
    sent_bytes: u64,
}

pub(super) struct AccountState {
    pub spec: AccountSpec,
    pub is_closed: bool,
    /// Keyed by slot index in the accounting page.
    pub workers: BTreeMap<usize, AccountWorker>,
    /// The last measurement of each worker's GPU memory, in bytes.
    pub memory_by_pid: BTreeMap<u32, u64>,
    busy_time: Duration,
    pub exited_worker_traffic: Traffic,
    pub scheduler: SchedulerState,
    pub swap_limit: Option<SwapLimit>,
}

pub struct Account {
    pub(super) state: Mutex<AccountState>,
    pub(super) page: MappedPage,
    pub(super) swap_page: Option<PageMapping<SwapPage>>,
    /// The number of CUDA workers.
    pub(super) process_count: watch::Sender<u32>,
}

/// The accounts that have workers on one device.
#[derive(Clone, Default)]
pub(super) struct DeviceAccounts {
    pub accounts: Vec<Arc<Account>>,
    /// The limit on the total memory of the unleased accounts.
    pub unleased_limit_bytes: Option<u64>,
}

impl Traffic {
    pub(super) fn add_counters(&mut self, counters: &WorkerCounters) {
        self.received_bytes = self.received_bytes.saturating_add(counters.received_bytes.load(Relaxed));
        self.sent_bytes = self.sent_bytes.saturating_add(counters.sent_bytes.load(Relaxed));
    }
}

impl AccountState {
    /// The GPU reports no time per process, so the CUDA workers get equal parts.
    pub fn add_busy_time(&mut self, duration: Duration) {
        self.busy_time += duration;
        let worker_count = self.workers.values().map(|worker| u32::from(worker.is_cuda)).sum::<u32>();
        self.workers
            .values_mut()
            .filter(|worker| worker.is_cuda)
            .for_each(|worker| worker.busy_time += duration / worker_count);
    }

    pub fn record_memory(&mut self, memory_by_pid: BTreeMap<u32, u64>) {
        for worker in self.workers.values_mut() {
            let bytes = worker.process.and_then(|process| memory_by_pid.get(&process.pid));
            worker.peak_memory = worker.peak_memory.max(bytes.copied().unwrap_or(0));
        }
        self.memory_by_pid = memory_by_pid;
    }
}

impl Account {
    pub(super) fn new(spec: AccountSpec) -> io::Result<Self> {
        let swap_page = spec.is_swappable.then(PageMapping::create).transpose()?;
        let state = AccountState {
            swap_limit: None,
            spec,
            is_closed: false,
            workers: BTreeMap::new(),
            memory_by_pid: BTreeMap::new(),
            busy_time: Duration::ZERO,
            exited_worker_traffic: Traffic::default(),
            scheduler: SchedulerState::default(),
        };
        Ok(Self { state: state.into(), page: MappedPage::create()?, swap_page, process_count: watch::Sender::new(0) })
    }

    pub fn spec(&self) -> AccountSpec {
        self.state.lock().spec.clone()
    }

    pub fn is_leased(&self) -> bool {
        self.state.lock().spec.lease_id.is_some()
    }

    pub fn process_count(&self) -> u32 {
        *self.process_count.borrow()
    }

    pub fn get_usage(&self) -> Usage {
        let (state, process_count) = (self.state.lock(), self.process_count());
        let mut traffic = state.exited_worker_traffic;
        state.workers.keys().for_each(|&slot_index| traffic.add_counters(&self.page.workers[slot_index]));
        Usage {
            process_count,
            memory: if process_count == 0 { 0 } else { state.memory_by_pid.values().sum() },
            pinned: self.sum_pinned_bytes(),
            busy_micros: state.busy_time.as_micros().try_into().unwrap_or(u64::MAX),
            received: traffic.received_bytes,
            sent: traffic.sent_bytes,
        }
    }

    /// Returns the counters of one worker, with its peak usage as `memory`.
    pub fn get_worker_usage(&self, slot_index: usize) -> Usage {
        let (worker, counters) = (self.state.lock().workers.get(&slot_index).copied(), &self.page.workers[slot_index]);
        let AccountWorker { busy_time, peak_memory, .. } = worker.unwrap_or_default();
        Usage {
            memory: peak_memory,
            busy_micros: busy_time.as_micros().try_into().unwrap_or(u64::MAX),
            received: counters.received_bytes.load(Relaxed),
            sent: counters.sent_bytes.load(Relaxed),
            ..Usage::default()
        }
    }

    /// Kills the account's workers, and rejects new ones.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.list_processes().into_iter().for_each(Process::kill);
    }

    /// Waits until every CUDA worker has exited, which frees the account's GPU memory.
    pub async fn wait_until_idle(&self) {
        let _ = self.process_count.subscribe().wait_for(|&count| count == 0).await;
    }

    pub(super) fn sum_pinned_bytes(&self) -> u64 {
        self.page.sum_counters(|counters| &counters.pinned_bytes)
    }

    pub(super) fn list_processes(&self) -> Vec<Process> {
        self.state.lock().workers.values().filter_map(|worker| worker.process).collect()
    }
}

impl DeviceAccounts {
    /// Returns the accounts that have a CUDA worker.
    pub fn iter_active(&self) -> impl Iterator<Item = &Arc<Account>> {
        self.accounts.iter().filter(|account| account.process_count() > 0)
    }

    pub fn list_unleased_pids(&self) -> Vec<u32> {
        let unleased = self.accounts.iter().filter(|account| !account.is_leased());
        unleased.flat_map(|account| account.list_processes()).map(|process| process.pid).collect()
    }
}
