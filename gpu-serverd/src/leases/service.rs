//! Handles the requests that acquire, find, renew and release leases.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_calls::Status;
use outboard_config::ClusterFileWatcher;
use outboard_config::revoked::is_fingerprint;
use outboard_config::tenant::Tenant;
use outboard_identity::Peer;
use outboard_protocol::Response;
use outboard_protocol::lease::{
    AcquireResponse, DeviceRequest, Gpu, Holder, Lease, LeaseRequest, LeaseStatus, QuotaAmount,
};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::access::{Caller, can_view_tenant};
use super::manager::LeaseManager;
use super::status::StatusReporter;
use super::swapping::{set_suspended, wait_for_eviction};
use super::table::Grantee;
use super::waiting::QueueEntry;
use crate::accounts::{Account, AccountRegistry};
use crate::history::get_unix_millis;
use crate::quotas::QuotaEnforcer;
use crate::refusal::{refuse, refuse_not_permitted, refuse_unavailable};

/// After a lookup a lease counts as in use for this long, because the program is about to request a worker.
const LOOKUP_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// The timeout of an NVML measurement. It must be shorter than the grace period of the memory limits.
const MEASUREMENT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a release waits for the workers to exit. It must be shorter than the client's request timeout.
const WORKER_EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a release waits for the replicas of a quota.
const COUNT_UPDATE_TIMEOUT: Duration = Duration::from_millis(500);
/// The most lease keys that one lease can list: one for each node of a large job.
const MAX_LEASE_KEYS: usize = 1024;

pub struct LeaseService {
    pub config: ClusterFileWatcher,
    pub accounts: Arc<AccountRegistry>,
    pub manager: Arc<LeaseManager>,
    pub status: Arc<StatusReporter>,
    pub quotas: QuotaEnforcer,
}

impl LeaseService {
    /// Returns the owner of the requested leases, and the owner's limits if it has a quota.
    fn authorize_request(&self, peer: &Peer, request: &LeaseRequest) -> Response<(Grantee, Option<Tenant>)> {
        request.validate().map_err(|error| refuse(Status::INVALID_VALUE, error.to_string()))?;
        let config = &self.config.current().config;
        let grantee = Caller { peer, config }.authorize_request(request).map_err(refuse_not_permitted)?;
        let quota = config.find_tenant(&grantee.tenant).filter(|limits| limits.has_quota());
        if let Some(limits) = quota {
            let get_min_bytes = |(_, device): &(u32, DeviceRequest)| match device {
                DeviceRequest::Share { memory } => *memory,
                _ => {
                    let gpus = self.status.list_gpus(None).0.into_iter().filter(|gpu| device.accepts(gpu));
                    gpus.map(|gpu| gpu.memory).min().unwrap_or(0)
                }
            };
            let memory = request.devices.iter().map(get_min_bytes).fold(0, u64::saturating_add);
            QuotaEnforcer::check_request_size(limits, QuotaAmount { devices: request.device_count.into(), memory })?;
        }
        Ok((grantee, quota.cloned()))
    }

    pub fn join_queue(&self, peer: &Peer, request: &LeaseRequest) -> Response<QueueEntry> {
        let (grantee, _) = self.authorize_request(peer, request)?;
        QueueEntry::join(self.status.clone(), &grantee.tenant, request)
    }

    /// `keys` is the certificate chain of `peer`, as key fingerprints.
    pub async fn acquire_leases(
        &self,
        peer: &Peer,
        keys: &[String],
        request: &LeaseRequest,
    ) -> Response<AcquireResponse> {
        let (grantee, quota) = self.authorize_request(peer, request)?;
        let grant_guard = match &quota {
            Some(limits) => Some(self.quotas.lock_grants(limits).await),
            None => None,
        };
        let mut status = self.status.get_server_status().await;
        let leases = loop {
            let Some(leases) = self.reserve_leases(request, &grantee, &status.gpus)? else {
                status.gpus = self.manager.lock_table().annotate_gpus(&status.gpus, request, &grantee.tenant);
                return Ok(AcquireResponse::Full(status));
            };
            let Some((uuid, unleased_bytes)) = self.find_unleased_conflict(&leases).await else {
                let Err((uuid, reason)) = wait_for_eviction(&self.manager, &leases).await else { break leases };
                self.manager.remove_pending_leases(&leases);
                status
                    .gpus
                    .iter_mut()
                    .filter(|gpu| gpu.uuid == uuid)
                    .for_each(|gpu| gpu.unavailable_reason = Some(reason.clone()));
                continue;
            };
            self.manager.remove_pending_leases(&leases);
            for gpu in status.gpus.iter_mut().filter(|gpu| gpu.uuid == uuid) {
                gpu.unleased = unleased_bytes.min(gpu.memory);
            }
        };
        if let Some(limits) = &quota {
            let approval = self.quotas.request_approval(limits, &leases).await;
            approval.inspect_err(|_| self.manager.remove_pending_leases(&leases))?;
        }
        self.manager.confirm_leases(&leases, keys);
        drop(grant_guard);
        self.save_table().await.inspect_err(|_| self.cancel_grant(&leases, "could not be stored"))?;
        Ok(AcquireResponse::Granted(leases))
    }

    async fn save_table(&self) -> Response<()> {
        let result = self.manager.save_table().await;
        result.map_err(|error| refuse_unavailable(format!("{error}; check the state directory on the server")))
    }

    /// Ends `leases`, which their holder never received. `reason` is for the log.
    pub fn cancel_grant(&self, leases: &[Lease], reason: &str) {
        leases.iter().for_each(|lease| drop(self.manager.terminate_lease(&lease.id, reason)));
    }

    /// Returns `None` if `request` does not fit on `gpus`.
    fn reserve_leases(&self, request: &LeaseRequest, grantee: &Grantee, gpus: &[Gpu]) -> Response<Option<Vec<Lease>>> {
        let is_duplicate = |lease: &Lease| {
            // A VM's lease may migrate to another GPU of this server.
            let is_device_unavailable =
                gpus.iter().any(|gpu| gpu.uuid == lease.device && gpu.unavailable_reason.is_some());
            let is_migrating = lease.host.is_some() && is_device_unavailable;
            !is_migrating && request.devices.iter().any(|&(ordinal, _)| ordinal == lease.ordinal)
        };
        let (mut table, holder) = (self.manager.lock_table(), &request.holder.name);
        let mut leases = table.records.values().filter(|record| !record.is_terminating).map(|record| &record.lease);
        if leases.any(|lease| lease.tenant == grantee.tenant && lease.holder == *holder && is_duplicate(lease)) {
            return Err(refuse_not_permitted(outboard_lease::Error::HolderExists(holder.clone()).to_string()));
        }
        Ok(table.reserve_leases(request, grantee, gpus, Instant::now(), get_unix_millis()))
    }

    /// Returns a device on which unleased programs have allocated memory of `leases` since the last measurement, with
    /// their total in bytes. The new limits apply first, so that usage cannot grow after it is measured.
    async fn find_unleased_conflict(&self, leases: &[Lease]) -> Option<(String, u64)> {
        self.manager.update_unleased_limits();
        for Lease { device, .. } in leases {
            let is_unleased_user = |account: &Arc<Account>| {
                !account.is_leased() && account.process_count() > 0 && account.spec().device == *device
            };
            if self.accounts.list_accounts().iter().any(is_unleased_user) {
                let (accounts, uuid) = (self.accounts.clone(), device.clone());
                let measurement = spawn_blocking(move || accounts.measure_unleased_memory(&uuid));
                let used_bytes = timeout(MEASUREMENT_TIMEOUT, measurement).await.ok().and_then(Result::ok);
                let used_bytes = used_bytes.unwrap_or(u64::MAX);
                if self.manager.compute_unleased_limit(device).is_some_and(|limit| used_bytes > limit) {
                    return Some((device.clone(), used_bytes));
                }
            }
        }
        None
    }

    pub fn find_leases(&self, peer: &Peer, lease_key: Option<&String>, holder: &Holder) -> Vec<LeaseStatus> {
        let caller = Caller { peer, config: &self.config.current().config };
        let mut leases = Vec::new();
        for record in self
            .manager
            .lock_table()
            .find_by_holder(caller.resolve_tenant(holder), &holder.name)
            .filter(|record| record.admits_key(lease_key))
        {
            if caller.can_use(&record.lease) {
                record.last_lookup_at = Some(Instant::now());
            }
            leases.extend(can_view_tenant(peer, &record.lease.tenant).then(|| record.lease.clone()));
        }
        leases.into_iter().map(|lease| self.status.get_lease_status(lease)).collect()
    }

    /// Returns the leases of `holder`, if `peer` may renew and release them.
    fn find_managed_leases(&self, peer: &Peer, holder: &Holder) -> Response<Vec<LeaseStatus>> {
        let caller = Caller { peer, config: &self.config.current().config };
        let tenant = caller.resolve_tenant(holder);
        let (managed, others): (Vec<_>, Vec<_>) = {
            let mut table = self.manager.lock_table();
            let leases = table.find_by_holder(tenant, &holder.name).map(|record| record.lease.clone());
            leases.partition(|lease| caller.can_manage(lease))
        };
        if !can_view_tenant(peer, tenant) || managed.is_empty() && !others.is_empty() {
            let reason = format!("{peer} may not renew or release these leases; use an admin's identity");
            return Err(refuse_not_permitted(reason));
        }
        Ok(managed.into_iter().map(|lease| self.status.get_lease_status(lease)).collect())
    }

    pub fn renew_leases(
        &self,
        peer: &Peer,
        keys: &[String],
        holder: &Holder,
        migration_blocked: bool,
    ) -> Response<Vec<LeaseStatus>> {
        let statuses = self.find_managed_leases(peer, holder)?;
        let mut table = self.manager.lock_table();
        for LeaseStatus { lease, needs_migration, .. } in &statuses {
            if let Some(record) = table.records.get_mut(&lease.id) {
                record.renew(Instant::now());
                record.migration_blocked = migration_blocked && *needs_migration && lease.host.is_some();
                if record.details.owner_keys != keys {
                    record.details.owner_keys = keys.to_vec();
                    self.manager.schedule_save();
                }
            }
        }
        Ok(statuses)
    }

    pub async fn set_suspended(&self, peer: &Peer, holder: &Holder, is_suspended: bool) -> Response<Vec<LeaseStatus>> {
        let statuses = self.find_managed_leases(peer, holder)?;
        set_suspended(&self.manager, &statuses, is_suspended).await.map(|()| statuses)
    }

    /// Lets the lease key with `fingerprint` use the leases of `holder`. It renews them, so that `peer` is their owner.
    pub async fn add_key(
        &self,
        peer: &Peer,
        keys: &[String],
        holder: &Holder,
        fingerprint: &str,
    ) -> Response<Vec<LeaseStatus>> {
        if !is_fingerprint(fingerprint) {
            return Err(refuse(Status::INVALID_VALUE, "a key's fingerprint must be 64 hexadecimal digits"));
        }
        let statuses = self.renew_leases(peer, keys, holder, false)?;
        for LeaseStatus { lease, .. } in &statuses {
            let mut table = self.manager.lock_table();
            let Some(record) = table.records.get_mut(&lease.id) else { continue };
            if record.details.lease_keys.len() >= MAX_LEASE_KEYS {
                return Err(refuse_not_permitted(format!(
                    "{} has {MAX_LEASE_KEYS} keys, which is the limit",
                    holder.name
                )));
            }
            record.details.lease_keys.insert(fingerprint.to_ascii_lowercase());
        }
        self.save_table().await.map(|()| statuses)
    }

    /// With `if_idle`, releases only the leases with those IDs, and none of them if one is in use.
    pub async fn release_leases(
        &self,
        peer: &Peer,
        holder: &Holder,
        if_idle: Option<Vec<String>>,
    ) -> Response<Vec<LeaseStatus>> {
        let mut statuses = self.find_managed_leases(peer, holder)?;
        if let Some(lease_ids) = if_idle {
            statuses.retain(|status| lease_ids.contains(&status.lease.id));
            if statuses.iter().any(|status| self.is_in_use(status)) {
                return Ok(Vec::new());
            }
        }
        let terminate = |status: &LeaseStatus| self.manager.terminate_lease(&status.lease.id, "was released");
        let tasks: Vec<_> = statuses.iter().filter_map(terminate).collect();
        // Wait, so that the caller's next request finds the memory free.
        let wait_for_tasks = async {
            for task in tasks {
                let _ = task.await;
            }
        };
        let publish_release = async {
            if let Some(status) = statuses.first() {
                self.quotas.publish_release(&status.lease.tenant).await;
            }
        };
        let _ =
            tokio::join!(timeout(WORKER_EXIT_TIMEOUT, wait_for_tasks), timeout(COUNT_UPDATE_TIMEOUT, publish_release));
        Ok(statuses)
    }

    fn is_in_use(&self, status: &LeaseStatus) -> bool {
        let last_lookup_at = self.manager.lock_table().records[&status.lease.id].last_lookup_at;
        status.process_count > 0 || last_lookup_at.is_some_and(|time| time.elapsed() < LOOKUP_GRACE_PERIOD)
    }
}
