//! Builds the daemon's services, and runs their periodic maintenance.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_config::{ClusterFileWatcher, Name};
use outboard_identity::Identity;

use crate::accounts::AccountRegistry;
use crate::credentials::CredentialValidator;
use crate::gpus::{HealthMonitor, Inventory};
use crate::history::UsageRecorder;
use crate::leases::{
    DeviceAssigner, DrainController, LeaseManager, LeaseService, LeaseStore, ProgramController, Snapshot,
    StatusReporter, UnknownKeyPolicy, WaitQueue,
};
use crate::pool::{RunningWorkers, SpareWorker, WorkerPolicy, WorkerPool};
use crate::quotas::QuotaEnforcer;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
/// A maintenance interval longer than this means that the daemon was suspended, and could not process renewals.
const STALL_THRESHOLD: Duration = Duration::from_secs(3);
/// How long after a restart a queued request can reclaim its position.
const QUEUE_RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct PersistentState {
    pub directory: PathBuf,
    pub store: LeaseStore,
    pub snapshot: Snapshot,
}

/// The services that the network and D-Bus interfaces call.
pub struct Services {
    pub inventory: Arc<Inventory>,
    pub health: Arc<HealthMonitor>,
    pub workers: Arc<RunningWorkers>,
    pub pool: WorkerPool,
    pub manager: Arc<LeaseManager>,
    pub drains: Arc<DrainController>,
    pub status: Arc<StatusReporter>,
    pub leases: LeaseService,
    pub assigner: DeviceAssigner,
    pub programs: ProgramController,
    pub recorder: Arc<UsageRecorder>,
    pub validator: CredentialValidator,
}

impl Services {
    /// Without `state`, nothing outlives the daemon, and GPU health is not monitored.
    pub fn start(
        node: &Name,
        config: &ClusterFileWatcher,
        identity: &Identity,
        policy: WorkerPolicy,
        state: Option<PersistentState>,
    ) -> anyhow::Result<Arc<Self>> {
        let accounts = Arc::new(AccountRegistry::default());
        let health = Arc::new(HealthMonitor::new(state.is_some()));
        let inventory = Arc::new(Inventory::new(health.clone()));
        let (directory, stored) = state.map(|state| (state.directory, (state.store, state.snapshot))).unzip();
        let recorder = UsageRecorder::start(directory.as_deref(), inventory.clone())?;
        let spare = SpareWorker::start(accounts.clone(), inventory.clone(), policy);
        let manager = LeaseManager::start(accounts.clone(), inventory.clone(), spare.clone(), recorder.clone(), stored);
        let workers = RunningWorkers::restore(&accounts, recorder.clone(), directory.as_deref())?;
        manager.reconcile_accounts();
        let validator = CredentialValidator { config: config.clone(), revocations: identity.revocations().clone() };
        let unknown_keys =
            directory.map(|path| UnknownKeyPolicy::load(&path, &workers, &validator)).unwrap_or_default();
        let quota_manager = manager.clone();
        let count_leases = move |tenant: &str| quota_manager.lock_table().count_tenant_leases(tenant);
        let drains = Arc::new(DrainController::new(manager.clone(), accounts.clone()));
        let status = Arc::new(StatusReporter {
            node: node.clone(),
            config: config.clone(),
            started_at: Instant::now(),
            accounts: accounts.clone(),
            inventory: inventory.clone(),
            health: health.clone(),
            manager: manager.clone(),
            drains: drains.clone(),
        });
        let services = Arc::new(Self {
            pool: WorkerPool { accounts: accounts.clone(), spare, running: workers.clone(), policy },
            programs: ProgramController {
                accounts: accounts.clone(),
                workers: workers.clone(),
                manager: manager.clone(),
                unknown_keys,
            },
            recorder,
            validator,
            leases: LeaseService {
                config: config.clone(),
                accounts: accounts.clone(),
                manager: manager.clone(),
                status: status.clone(),
                quotas: QuotaEnforcer::new(
                    node.clone(),
                    config.clone(),
                    identity.client_config()?,
                    Box::new(count_leases),
                ),
            },
            assigner: DeviceAssigner {
                config: config.clone(),
                accounts,
                health: health.clone(),
                manager: manager.clone(),
                status: status.clone(),
            },
            inventory,
            health,
            workers,
            manager,
            drains,
            status,
        });
        tokio::spawn(services.clone().run_maintenance());
        Ok(services)
    }

    async fn run_maintenance(self: Arc<Self>) {
        loop {
            self.recorder.write_checkpoint_if_due();
            let sleep_start = Instant::now();
            tokio::time::sleep(MAINTENANCE_INTERVAL).await;
            if sleep_start.elapsed() > STALL_THRESHOLD {
                self.manager.lock_table().extend_expiry(sleep_start.elapsed());
            }
            self.manager.terminate_expired_leases();
            self.programs.kill_unauthorized(&self.validator);
            self.programs.end_revoked_leases(&self.validator);
            self.leases.quotas.run_maintenance();
            if self.status.started_at.elapsed() > QUEUE_RECONNECT_TIMEOUT {
                self.manager.edit_queue(WaitQueue::remove_disconnected);
            }
            if self.drains.advance_drains() || self.manager.needs_save() {
                let manager = self.manager.clone();
                tokio::spawn(async move { manager.save_table_or_warn().await });
            }
            self.workers.retry_record_writes();
        }
    }
}
