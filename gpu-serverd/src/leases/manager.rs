//! Keeps the lease table, its file and the accounts consistent.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use outboard_common::warn_rate_limited;
use outboard_mig::Device;
use outboard_protocol::Response;
use outboard_protocol::lease::{Lease, Usage};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{broadcast, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use super::queue::WaitQueue;
use super::store::LeaseStore;
use super::table::{LeaseDetails, LeaseRecord, LeaseTable, Snapshot};
use crate::accounts::{Account, AccountRegistry, AccountSpec};
use crate::gpus::Inventory;
use crate::history::{Record, UsageRecorder, get_unix_millis};
use crate::pool::SpareWorker;
use crate::swap::{SwapController, SwappableLease};

const EVENT_QUEUE_LEN: usize = 256;
/// How long a status or drain request waits for the driver to initialize.
const DISCOVERY_TIMEOUT: Duration = Duration::from_millis(500);
/// Shorter than the timeouts of lease clients and of D-Bus calls, so that the caller learns the cause.
const SAVE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub enum LeaseEvent {
    Granted(Lease),
    Ended(Lease),
}

pub struct LeaseManager {
    pub events: broadcast::Sender<LeaseEvent>,
    /// Notifies the queued requests.
    pub(super) capacity_changed: watch::Sender<()>,
    pub(super) swap: Arc<SwapController>,
    table: Mutex<LeaseTable>,
    /// Locked during a write. A private server has none.
    store: Option<Arc<tokio::sync::Mutex<LeaseStore>>>,
    needs_save: AtomicBool,
    /// Keyed by lease ID. These references keep the usage counters for the lifetime of the lease.
    lease_accounts: Mutex<BTreeMap<String, Arc<Account>>>,
    accounts: Arc<AccountRegistry>,
    inventory: Arc<Inventory>,
    spare: Arc<SpareWorker>,
    recorder: Arc<UsageRecorder>,
    initial_limits: Once,
}

fn create_usage_record(LeaseRecord { lease, details, .. }: &LeaseRecord) -> Record {
    Record {
        id: lease.id.clone(),
        tenant: lease.tenant.clone(),
        holder: lease.holder.clone(),
        device: lease.device.clone(),
        memory: lease.memory,
        device_memory: details.device_bytes.unwrap_or(lease.memory),
        start: details.granted_at_millis.max(lease.granted_at.saturating_mul(1000)),
        ..Record::default()
    }
}

impl LeaseManager {
    /// Call [`Self::reconcile_accounts`] once the running workers have been adopted.
    pub fn start(
        accounts: Arc<AccountRegistry>,
        inventory: Arc<Inventory>,
        spare: Arc<SpareWorker>,
        recorder: Arc<UsageRecorder>,
        stored: Option<(LeaseStore, Snapshot)>,
    ) -> Arc<Self> {
        let (store, snapshot) = stored.unzip();
        let manager = Arc::new(Self {
            events: broadcast::Sender::new(EVENT_QUEUE_LEN),
            capacity_changed: watch::Sender::new(()),
            swap: Arc::default(),
            table: Mutex::new(LeaseTable::from_snapshot(snapshot.unwrap_or_default(), Instant::now())),
            store: store.map(|store| Arc::new(store.into())),
            needs_save: AtomicBool::new(false),
            lease_accounts: Mutex::default(),
            accounts,
            inventory,
            spare,
            recorder,
            initial_limits: Once::new(),
        });
        manager
            .lock_table()
            .iter_active()
            .for_each(|record| manager.recorder.start_record(create_usage_record(record)));
        manager.update_unleased_limits();
        let task_manager = manager.clone();
        tokio::spawn(async move { task_manager.discover_devices().await.map(drop) });
        manager
    }

    /// Links the accounts of adopted workers to their leases, and closes those whose lease no longer exists. While
    /// the server recovers from a corrupt lease file it grants nothing, so those workers may continue.
    pub fn reconcile_accounts(&self) {
        for account in self.accounts.list_accounts() {
            let Some(lease_id) = account.spec().lease_id else { continue };
            let table = self.lock_table();
            if !table.records.get(&lease_id).is_some_and(|record| record.lease.is_swappable) {
                account.disable_swap();
            }
            if table.records.get(&lease_id).is_some_and(LeaseRecord::is_active) {
                self.lease_accounts.lock().entry(lease_id).or_insert(account);
            } else if !table.is_recovering() {
                account.close();
            }
        }
        self.update_swappable_leases();
        self.swap.start();
    }

    /// Like [`Inventory::discover_devices`], but also applies the restored leases to the unleased limits.
    pub async fn discover_devices(&self) -> Response<&[Device]> {
        let devices = self.inventory.discover_devices().await?;
        self.initial_limits.call_once(|| self.update_unleased_limits());
        Ok(devices)
    }

    /// Like [`Self::discover_devices`], but returns `None` if the driver is still initializing after a short wait.
    pub(super) async fn wait_for_devices(&self) -> Option<Response<&[Device]>> {
        timeout(DISCOVERY_TIMEOUT, self.discover_devices()).await.ok()
    }

    pub fn lock_table(&self) -> MutexGuard<'_, LeaseTable> {
        self.table.lock()
    }

    /// Returns once the file contains every change that was made to the table before this call. Calls that wait for a
    /// write in progress share the next write.
    pub(super) async fn save_table(&self) -> io::Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let write = async {
            // The blocking task owns the lock, so a write that outlives the timeout still excludes the next one.
            let mut store = store.clone().lock_owned().await;
            self.needs_save.store(false, Relaxed);
            let snapshot = self.lock_table().to_snapshot();
            if store.contains(&snapshot) {
                return Ok(());
            }
            spawn_blocking(move || store.write_snapshot(snapshot)).await?
        };
        let result = timeout(SAVE_TIMEOUT, write).await.unwrap_or_else(|_| {
            Err(io::Error::new(io::ErrorKind::TimedOut, format!("cannot write the lease file within {SAVE_TIMEOUT:?}")))
        });
        self.needs_save.fetch_or(result.is_err(), Relaxed);
        result
    }

    pub async fn save_table_or_warn(&self) {
        if let Err(error) = self.save_table().await {
            warn_rate_limited!("{error}; retrying");
        }
    }

    /// Makes the next maintenance run save the table.
    pub(super) fn schedule_save(&self) {
        self.needs_save.store(true, Relaxed);
    }

    /// Whether the last save failed or one is scheduled, and no write is in progress.
    pub fn needs_save(&self) -> bool {
        self.needs_save.load(Relaxed) && self.store.as_ref().is_some_and(|store| store.try_lock().is_ok())
    }

    /// If `edit` adds or removes an entry, this notifies the others, and schedules a save.
    pub fn edit_queue<T>(&self, edit: impl FnOnce(&mut WaitQueue) -> T) -> T {
        let queue = &mut self.lock_table().queue;
        let count_entries = |queue: &WaitQueue| (queue.len(), queue.iter_connected().count());
        let (previous_counts, result) = (count_entries(queue), edit(queue));
        if count_entries(queue) != previous_counts {
            self.schedule_save();
            self.capacity_changed.send_replace(());
        }
        result
    }

    pub(super) fn open_account(&self, lease: &Lease) -> io::Result<Arc<Account>> {
        self.edit_queue(|queue| queue.remove_served(lease));
        let account = self.accounts.open_account(AccountSpec {
            lease_id: Some(lease.id.clone()),
            tenant: lease.tenant.clone(),
            device: lease.device.clone(),
            limit_bytes: lease.is_share().then_some(lease.memory),
            weight: lease.weight,
            priority: lease.priority,
            is_swappable: lease.is_swappable,
        })?;
        self.lease_accounts.lock().insert(lease.id.clone(), account.clone());
        if lease.is_swappable {
            self.update_swappable_leases();
        }
        Ok(account)
    }

    pub(super) fn get_usage(&self, lease_id: &str) -> Usage {
        self.lease_accounts.lock().get(lease_id).map(|account| account.get_usage()).unwrap_or_default()
    }

    /// Returns the limit on the total memory of unleased programs on the device `uuid`, if it has one.
    pub(super) fn compute_unleased_limit(&self, uuid: &str) -> Option<u64> {
        let table = self.lock_table();
        let records = table.records.values().filter(|record| record.lease.device == uuid);
        let stored_bytes = || records.filter_map(|record| record.details.device_bytes).next();
        let device = self.inventory.devices().iter().find(|device| device.uuid == uuid);
        let device_bytes = device.map(|device| device.memory).or_else(stored_bytes)?;
        let is_drained = table.find_drains(uuid).any(|drain| drain.is_complete);
        let reserved_bytes = if is_drained { u64::MAX } else { table.sum_leased_bytes(uuid) };
        (reserved_bytes > 0).then(|| device_bytes.saturating_sub(reserved_bytes))
    }

    /// Must be called after every change to the leased or drained memory of a device.
    pub(super) fn update_unleased_limits(&self) {
        // Until the driver has initialized, only the leases name devices.
        let mut uuids: BTreeSet<_> =
            self.lock_table().records.values().map(|record| record.lease.device.clone()).collect();
        uuids.extend(self.inventory.devices().iter().map(|device| device.uuid.clone()));
        uuids.iter().for_each(|uuid| self.accounts.set_unleased_limit(uuid, self.compute_unleased_limit(uuid)));
        self.update_swappable_leases();
        self.spare.evict_if_needed();
        self.capacity_changed.send_replace(());
    }

    /// Gives the swap controller the swappable leases, and the memory that ordinary leases leave for them.
    pub(super) fn update_swappable_leases(&self) {
        let (accounts, table) = (self.accounts.list_accounts(), self.lock_table());
        let (mut leases, mut capacities) = (Vec::new(), BTreeMap::new());
        for LeaseRecord { lease, details, .. } in table.records.values().filter(|record| record.lease.is_swappable) {
            let account = accounts.iter().find(|account| account.spec().lease_id.as_ref() == Some(&lease.id)).cloned();
            let &LeaseDetails { granted_at_millis, swap_reserve_bytes, is_suspended, .. } = details;
            let reserve_bytes = swap_reserve_bytes.unwrap_or(0);
            leases.push(SwappableLease {
                lease: lease.clone(),
                granted_at_millis,
                reserve_bytes,
                is_suspended,
                account,
            });
            capacities.insert(lease.device.clone(), details.device_bytes.unwrap_or(lease.memory));
        }
        for LeaseRecord { lease, .. } in table.records.values().filter(|record| !record.lease.is_swappable) {
            capacities.get_mut(&lease.device).into_iter().for_each(|bytes| *bytes = bytes.saturating_sub(lease.memory));
        }
        self.swap.set_leases(leases, capacities);
    }

    /// Turns the pending `leases` into granted ones. `owner_keys` is the certificate chain of their client.
    pub(super) fn confirm_leases(&self, leases: &[Lease], owner_keys: &[String]) {
        let mut table = self.lock_table();
        for lease @ Lease { id, tenant, holder, kind, device, .. } in leases {
            let Some(record) = table.records.get_mut(id).filter(|record| !record.is_terminating) else { continue };
            (record.is_pending, record.details.owner_keys) = (false, owner_keys.to_vec());
            record.renew(Instant::now());
            self.recorder.start_record(create_usage_record(record));
            log::info!("lease {id} gives {holder} of {tenant} a {kind} on {device}");
            let _ = self.events.send(LeaseEvent::Granted(lease.clone()));
        }
    }

    pub(super) fn remove_pending_leases(&self, leases: &[Lease]) {
        self.lock_table().records.retain(|id, _| !leases.iter().any(|lease| lease.id == *id));
        self.update_unleased_limits();
    }

    /// Returns the IDs of the granted leases for which `predicate` holds.
    pub(super) fn find_lease_ids(&self, predicate: impl Fn(&LeaseRecord) -> bool) -> Vec<String> {
        self.lock_table()
            .iter_active()
            .filter(|record| predicate(record))
            .map(|record| record.lease.id.clone())
            .collect()
    }

    /// Whether a lease of `tenant` lists the lease key with `fingerprint`.
    pub fn has_lease_key(&self, tenant: &str, fingerprint: &str) -> bool {
        let lists_key =
            |record: &LeaseRecord| record.lease.tenant == tenant && record.details.lease_keys.contains(fingerprint);
        self.lock_table().iter_active().any(lists_key)
    }

    pub fn terminate_expired_leases(self: &Arc<Self>) {
        let expired_ids = self.lock_table().find_expired(Instant::now());
        expired_ids.iter().for_each(|lease_id| drop(self.terminate_lease(lease_id, "expired")));
        let now = get_unix_millis();
        for lease_id in
            self.find_lease_ids(|record| record.details.ends_at_millis.is_some_and(|deadline| now >= deadline))
        {
            self.terminate_lease(&lease_id, "reached the tenant's max_lease_seconds");
        }
    }

    /// Ends a lease and kills its workers. The returned task completes when the memory can be leased again. `reason`
    /// completes the log line "lease ID of HOLDER …".
    pub(super) fn terminate_lease(self: &Arc<Self>, lease_id: &str, reason: &str) -> Option<JoinHandle<()>> {
        let lease = {
            let mut table = self.lock_table();
            let record = table.records.get_mut(lease_id).filter(|record| !record.is_terminating)?;
            record.is_terminating = true;
            record.lease.clone()
        };
        log::info!("lease {lease_id} of {} {reason}", lease.holder);
        self.recorder.finish_record(lease_id);
        let _ = self.events.send(LeaseEvent::Ended(lease.clone()));
        let (manager, account) = (self.clone(), self.lease_accounts.lock().remove(lease_id));
        account.iter().for_each(|account| account.close());
        Some(tokio::spawn(async move {
            manager.save_table_or_warn().await;
            if let Some(account) = account {
                account.wait_until_idle().await;
            }
            manager.lock_table().records.remove(&lease.id);
            manager.update_unleased_limits();
        }))
    }
}
