//! Selects the devices for a client's worker: those of its leases, or else the unleased ones.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use outboard_calls::Status;
use outboard_config::ClusterFileWatcher;
use outboard_identity::Peer;
use outboard_lease::LEASE_VARIABLE;
use outboard_protocol::Response;
use outboard_protocol::lease::{DeviceRequest, Gpu, Lease};

use super::access::Caller;
use super::manager::LeaseManager;
use super::status::StatusReporter;
use crate::accounts::{Account, AccountRegistry, AccountSpec};
use crate::gpus::HealthMonitor;
use crate::refusal::{refuse, refuse_not_permitted, refuse_unavailable};

pub struct DeviceAssigner {
    pub config: ClusterFileWatcher,
    pub accounts: Arc<AccountRegistry>,
    pub health: Arc<HealthMonitor>,
    pub manager: Arc<LeaseManager>,
    pub status: Arc<StatusReporter>,
}

impl DeviceAssigner {
    /// Returns an account for each device of the worker. `lease_ids` is comma-separated.
    pub async fn open_accounts(
        &self,
        peer: &Peer,
        lease_key: Option<&String>,
        lease_ids: Option<&str>,
    ) -> Response<Vec<Arc<Account>>> {
        self.manager.discover_devices().await?;
        let caller = Caller { peer, config: &self.config.current().config };
        let accounts: io::Result<Vec<_>> = match lease_ids {
            Some(ids) => self
                .resolve_leases(&caller, lease_key, ids)?
                .iter()
                .map(|lease| self.manager.open_account(lease))
                .collect(),
            None if lease_key.is_some() => {
                return Err(refuse_not_permitted(format!(
                    "this key is valid only for its own lease; set {LEASE_VARIABLE}"
                )));
            }
            None => self.select_unleased(&caller)?.into_iter().map(|spec| self.accounts.open_account(spec)).collect(),
        };
        accounts.map_err(|error| refuse_unavailable(format!("the server cannot create an accounting page: {error}")))
    }

    fn resolve_leases(&self, caller: &Caller, lease_key: Option<&String>, lease_ids: &str) -> Response<Vec<Lease>> {
        let leases = lease_ids.split(',').map(|lease_id| self.resolve_lease(caller, lease_key, lease_id));
        let leases = leases.collect::<Response<Vec<_>>>()?;
        if leases.len() > 1 && leases.iter().any(|lease| lease.kind != DeviceRequest::Whole) {
            return Err(refuse_not_permitted("only whole GPUs can share a worker"));
        }
        Ok(leases)
    }

    fn resolve_lease(&self, caller: &Caller, lease_key: Option<&String>, lease_id: &str) -> Response<Lease> {
        let table = self.manager.lock_table();
        let record = table
            .records
            .get(lease_id)
            .filter(|record| record.is_active() && record.admits_key(lease_key) && caller.can_use(&record.lease));
        let lease = &record.ok_or_else(|| refuse(Status::NO_DEVICE, "the lease has ended; request a new one"))?.lease;
        if let Some(fault) = self.health.get_fault(&lease.device) {
            return Err(refuse_unavailable(format!("the leased GPU is unusable ({fault}); lease another")));
        }
        if table
            .find_drains(&lease.device)
            .any(|drain| drain.is_complete || drain.must_kill_programs(SystemTime::now()))
        {
            return Err(refuse_unavailable("the leased GPU is drained; wait for `outboard gpu undrain`"));
        }
        Ok(lease.clone())
    }

    fn select_unleased(&self, caller: &Caller) -> Response<Vec<AccountSpec>> {
        if let Some(vm) = caller.find_vm() {
            let reason = format!("the VM {0} can use only its own `gpus`; set {LEASE_VARIABLE}={0}", vm.name);
            return Err(refuse_not_permitted(reason));
        }
        let tenant = caller.peer.name.to_string();
        if caller.config.find_tenant(&tenant).is_some_and(|limits| !limits.can_run_unleased()) {
            let reason = format!("{tenant} may run programs only under a lease; use `outboard run --gpus 1`");
            return Err(refuse_not_permitted(reason));
        }
        let gpus = self.status.list_gpus(None).0;
        let is_available = |gpu: &&Gpu| {
            gpu.unavailable_reason.is_none() && gpu.leased + gpu.oversubscribed < gpu.memory && gpu.reserved == 0
        };
        let available = || gpus.iter().filter(is_available);
        // CUDA shows a process at most one MIG instance, and no other device with it.
        let physical_gpus: Vec<_> = available().filter(|gpu| gpu.mig.is_none()).collect();
        let selected = if physical_gpus.is_empty() { available().take(1).collect() } else { physical_gpus };
        if selected.is_empty() {
            let reasons: BTreeSet<_> = gpus
                .iter()
                .map(|gpu| {
                    gpu.unavailable_reason.as_deref().unwrap_or(if gpu.reserved > 0 {
                        "leased or reserved"
                    } else {
                        "leased"
                    })
                })
                .collect();
            return Err(refuse_unavailable(format!(
                "no GPU is available without a lease ({}); wait for one with `outboard run --gpus 1 --wait`",
                Vec::from_iter(reasons).join("; ")
            )));
        }
        let create_spec = |device| AccountSpec {
            lease_id: None,
            tenant: tenant.clone(),
            device,
            limit_bytes: None,
            weight: 1,
            priority: 0,
            is_swappable: false,
        };
        Ok(selected.into_iter().map(|gpu| create_spec(gpu.uuid.clone())).collect())
    }
}
