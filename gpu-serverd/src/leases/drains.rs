//! Starts, advances and ends drains.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use outboard_calls::Status;
use outboard_identity::{Peer, Role};
use outboard_protocol::Response;
use outboard_protocol::lease::{DrainState, DrainStatus};

use super::manager::LeaseManager;
use super::table::{Drain, LeaseRecord, WHOLE_SERVER};
use crate::accounts::{Account, AccountRegistry};
use crate::refusal::{refuse, refuse_not_permitted, refuse_unavailable};

/// In its methods, `target` is a device UUID or [`WHOLE_SERVER`].
pub struct DrainController {
    manager: Arc<LeaseManager>,
    accounts: Arc<AccountRegistry>,
}

/// The programs and leases that a drain waits for.
struct DrainBlockers {
    /// The accounts that have programs.
    accounts: Vec<Arc<Account>>,
    /// The leases that a forced drain ends. It does not end those of VMs.
    job_lease_ids: Vec<String>,
    /// The number of terminating leases, and of VM leases that may still migrate.
    other_lease_count: usize,
}

impl DrainBlockers {
    fn is_empty(&self) -> bool {
        self.accounts.is_empty() && self.job_lease_ids.is_empty() && self.other_lease_count == 0
    }

    fn describe(&self) -> String {
        let program_count = self.accounts.iter().map(|account| account.process_count() as usize).sum();
        let counts = [(program_count, "program"), (self.job_lease_ids.len() + self.other_lease_count, "lease")];
        let format_count = |(count, noun)| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        counts.into_iter().filter(|&(count, _)| count > 0).map(format_count).collect::<Vec<_>>().join(" and ")
    }
}

impl DrainController {
    pub fn new(manager: Arc<LeaseManager>, accounts: Arc<AccountRegistry>) -> Self {
        Self { manager, accounts }
    }

    /// With `force`, the programs and job leases that remain after `timeout_seconds` are ended.
    pub async fn start_drain(&self, peer: &Peer, target: String, timeout_seconds: u32, force: bool) -> Response<()> {
        self.validate_request(peer, &target).await?;
        log::info!("{peer} drains {}", describe_target(&target));
        let deadline = SystemTime::now() + Duration::from_secs(timeout_seconds.into());
        let is_recovery = target == WHOLE_SERVER && self.manager.lock_table().is_recovering();
        self.manager.lock_table().drains.insert(target, Drain { deadline, force, is_complete: false, is_recovery });
        self.apply_change().await
    }

    pub async fn end_drain(&self, peer: &Peer, target: &str) -> Response<()> {
        self.validate_request(peer, target).await?;
        log::info!("{peer} undrains {}", describe_target(target));
        self.manager.lock_table().drains.remove(target);
        self.manager.reconcile_accounts();
        self.apply_change().await
    }

    async fn validate_request(&self, peer: &Peer, target: &str) -> Response<()> {
        if peer.role != Role::Admin {
            return Err(refuse_not_permitted(format!("a {} may not drain GPUs; use an admin's identity", peer.role)));
        }
        if target == WHOLE_SERVER || self.manager.lock_table().drains.contains_key(target) {
            return Ok(());
        }
        let devices = self.manager.wait_for_devices().await.unwrap_or(Ok(&[])).unwrap_or_default();
        if devices.iter().any(|device| device.uuid == target) {
            return Ok(());
        }
        let reason = format!("the server has no GPU {target:.80}; `outboard gpu list --json` shows the UUIDs");
        Err(refuse(Status::INVALID_VALUE, reason))
    }

    async fn apply_change(&self) -> Response<()> {
        self.advance_drains();
        self.manager.update_unleased_limits();
        let result = self.manager.save_table().await;
        result.map_err(|error| refuse_unavailable(format!("the change is in effect, but is not stored yet: {error}")))
    }

    fn find_blockers(&self, target: &str) -> DrainBlockers {
        let is_covered = |device: &str| target == WHOLE_SERVER || target == device;
        let is_blocking_account = |account: &Arc<Account>| {
            let (spec, usage) = (account.spec(), account.get_usage());
            // An unleased program sees every GPU, but does not need one on which it has no memory.
            let needs_device = target == WHOLE_SERVER || spec.lease_id.is_some() || usage.memory > 0;
            is_covered(&spec.device) && usage.process_count > 0 && needs_device
        };
        let accounts = self.accounts.list_accounts().into_iter().filter(is_blocking_account).collect();
        let is_blocking_lease = |record: &&LeaseRecord| {
            is_covered(&record.lease.device) && (record.is_terminating || !record.migration_blocked)
        };
        let table = self.manager.lock_table();
        let records = table.records.values().filter(is_blocking_lease);
        let (jobs, others): (Vec<_>, Vec<_>) =
            records.partition(|record| record.lease.host.is_none() && !record.is_terminating);
        let job_lease_ids = jobs.into_iter().map(|record| record.lease.id.clone()).collect();
        DrainBlockers { accounts, job_lease_ids, other_lease_count: others.len() }
    }

    /// Completes the drains that have no blockers, and enforces expired deadlines. Returns whether a drain completed.
    pub fn advance_drains(&self) -> bool {
        let (drains, mut has_completed) = (self.manager.lock_table().drains.clone(), false);
        for (target, drain) in drains.into_iter().filter(|(_, drain)| !drain.is_complete) {
            let blockers = self.find_blockers(&target);
            if blockers.is_empty() {
                log::info!("{} is drained", describe_target(&target));
                self.manager.lock_table().drains.insert(target, Drain { is_complete: true, ..drain });
                self.manager.update_unleased_limits();
                has_completed = true;
            } else if drain.must_kill_programs(SystemTime::now()) {
                for lease_id in &blockers.job_lease_ids {
                    self.manager.terminate_lease(lease_id, "was ended by a drain");
                }
                blockers.accounts.iter().for_each(|account| account.close());
            }
        }
        has_completed
    }

    pub fn list_drains(&self) -> Vec<DrainStatus> {
        let drains = self.manager.lock_table().drains.clone();
        let to_status = |(target, drain): (String, Drain)| {
            let state = match drain {
                Drain { is_complete: true, .. } => DrainState::Drained,
                Drain { force: false, deadline, .. } if SystemTime::now() >= deadline => DrainState::Overdue,
                _ => DrainState::Draining,
            };
            let blockers = if drain.is_complete { String::new() } else { self.find_blockers(&target).describe() };
            DrainStatus { gpu: target, state, blockers }
        };
        drains.into_iter().map(to_status).collect()
    }
}

fn describe_target(target: &str) -> &str {
    if target == WHOLE_SERVER { "this server" } else { target }
}
