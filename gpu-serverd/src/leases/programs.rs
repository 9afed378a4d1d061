//! Lists and kills individual programs, with or without a lease. On the server, a program is its CUDA worker.

use std::sync::Arc;
use std::time::Duration;

use outboard_calls::Status;
use outboard_identity::{Peer, Role};
use outboard_protocol::Response;
use outboard_protocol::lease::{PROGRAM_PAGE_SIZE, Program};
use tokio::time::{sleep, timeout};

use super::access::can_view_tenant;
use super::manager::LeaseManager;
use super::table::LeaseRecord;
use super::unknown_keys::UnknownKeyPolicy;
use crate::accounts::AccountRegistry;
use crate::credentials::CredentialValidator;
use crate::pool::{RunningWorker, RunningWorkers};
use crate::refusal::{refuse, refuse_not_permitted, refuse_unavailable};

const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct ProgramController {
    pub accounts: Arc<AccountRegistry>,
    pub workers: Arc<RunningWorkers>,
    pub manager: Arc<LeaseManager>,
    pub unknown_keys: UnknownKeyPolicy,
}

impl ProgramController {
    /// Sorted by ID.
    pub fn list_programs(&self) -> Vec<Program> {
        let (memory_by_pid, table) = (self.accounts.sum_memory_by_pid(), self.manager.lock_table());
        let to_program = |worker: &Arc<RunningWorker>| {
            let (record, specs) = (&worker.record, worker.record.slots.iter().map(|(spec, _)| spec));
            let lease_record = specs.clone().find_map(|spec| table.records.get(spec.lease_id.as_ref()?));
            Program {
                id: worker.pid(),
                tenant: record.tenant().into(),
                holder: lease_record.map(|lease_record| lease_record.lease.holder.clone()),
                devices: specs.map(|spec| spec.device.clone()).collect(),
                memory: memory_by_pid.get(&worker.pid()).copied().unwrap_or(0),
                client_address: record.client.address.clone(),
                started_at: record.client.connected_at,
            }
        };
        let workers = self.workers.list_workers();
        let mut programs: Vec<_> = workers.iter().filter(|worker| worker.record.is_cuda).map(to_program).collect();
        programs.sort_by_key(|program| program.id);
        programs
    }

    /// Returns the first page of the programs that `peer` may see and whose ID is greater than `after_id`.
    pub fn get_program_page(&self, peer: &Peer, after_id: u32) -> Vec<Program> {
        let programs = self.list_programs().into_iter().filter(|program| program.id > after_id);
        programs.filter(|program| can_view_tenant(peer, &program.tenant)).take(PROGRAM_PAGE_SIZE).collect()
    }

    /// Returns once the program's memory is free. Its lease, and the other programs under that lease, continue.
    pub async fn kill_program(&self, peer: &Peer, id: u32) -> Response<()> {
        if peer.role != Role::Admin {
            return Err(refuse_not_permitted(format!(
                "a {} may not kill programs; use an admin's identity",
                peer.role
            )));
        }
        let find_worker = || self.workers.list_workers().into_iter().find(|worker| worker.pid() == id);
        let Some(worker) = find_worker() else {
            let reason = format!("the server has no program {id}; see `outboard gpu programs`");
            return Err(refuse(Status::INVALID_VALUE, reason));
        };
        log::info!("{peer} kills worker {id} of {}", worker.record.tenant());
        worker.record.process.kill();
        let wait_for_exit = async {
            while find_worker().is_some() {
                sleep(EXIT_POLL_INTERVAL).await;
            }
        };
        timeout(EXIT_TIMEOUT, wait_for_exit).await.map_err(|_| {
            refuse_unavailable(format!("worker {id} was killed, but has not exited after {EXIT_TIMEOUT:?}; read dmesg"))
        })
    }

    /// Kills the workers whose client's credentials are no longer valid.
    pub fn kill_unauthorized(&self, validator: &CredentialValidator) {
        for worker in self.workers.list_workers() {
            let (credentials, tenant) = (&worker.record.client.credentials, worker.record.tenant());
            let reason = if credentials.is_unknown() {
                let key = self.unknown_keys.find_revoked_key(tenant, validator);
                key.map(|key| format!("release 0.1.0 did not record its key, which may be the revoked key {key:.16}"))
            } else {
                validator.validate(credentials).err().map(|refusal| refusal.reason)
            };
            if let Some(reason) = reason {
                log::warn!("killing worker {} of {tenant}: {reason}", worker.pid());
                worker.record.process.kill();
            }
        }
    }

    /// Ends the leases whose owner's key is revoked. One continues while it runs programs with another identity of its
    /// tenant, but not with a lease key, whose authority came from the owner.
    pub fn end_revoked_leases(&self, validator: &CredentialValidator) {
        let must_end = |LeaseRecord { lease, details, .. }: &LeaseRecord| {
            validator.revocations.is_any_revoked(&details.owner_keys)
                && (!details.lease_keys.is_empty() || self.manager.get_usage(&lease.id).process_count == 0)
        };
        for lease_id in self.manager.find_lease_ids(must_end) {
            self.manager.terminate_lease(&lease_id, "was ended because its owner's key is revoked");
        }
    }
}
