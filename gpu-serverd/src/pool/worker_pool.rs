//! Provides a worker for a client's request.

use std::collections::BTreeSet;
use std::sync::Arc;

use outboard_calls::Status;
use outboard_common::warn_rate_limited;
use outboard_protocol::Response;
use outboard_protocol::accounting::MAX_WORKERS_PER_ACCOUNT;
use outboard_protocol::handshake::{Library, OpenRequest};

use super::environment::{Environment, filter_environment, select_visible_indices};
use super::launch::{IdleWorker, WorkerPolicy, WorkerSpec, get_jit_cache_bytes};
use super::running::{ReservedWorker, RunningWorkers};
use super::spare::SpareWorker;
use crate::accounts::{Account, AccountRegistry, refuse_too_many_workers};
use crate::refusal::refuse;

/// The descriptors of a worker's accounting pages must fit in one packet.
const MAX_DEVICES_PER_WORKER: usize = 16;

pub struct WorkerPool {
    pub accounts: Arc<AccountRegistry>,
    pub spare: Arc<SpareWorker>,
    pub running: Arc<RunningWorkers>,
    pub policy: WorkerPolicy,
}

impl WorkerPool {
    /// Returns a worker that has never served a client. Its devices are those of `accounts`, which belong to one tenant,
    /// filtered and ordered by the client's `CUDA_VISIBLE_DEVICES`.
    pub async fn reserve_worker(&self, request: OpenRequest, accounts: Vec<Arc<Account>>) -> Response<ReservedWorker> {
        let is_cuda = request.library == Library::Cuda;
        let environment = if is_cuda { request.environment } else { Environment::new() };
        let specs: Vec<_> = accounts.iter().map(|account| account.spec()).collect();
        let available_uuids: Vec<_> = specs.iter().map(|spec| spec.device.as_str()).collect();
        let indices = select_visible_indices(&environment, &available_uuids)?;
        let devices: Vec<_> = indices.iter().map(|&index| specs[index].device.clone()).collect();
        if devices.len() > MAX_DEVICES_PER_WORKER || devices.iter().collect::<BTreeSet<_>>().len() < devices.len() {
            let reason = format!("one connection can use up to {MAX_DEVICES_PER_WORKER} devices, and each only once");
            return Err(refuse(Status::INVALID_DEVICE, reason));
        }
        if self.running.count_workers(&specs[0].tenant) >= MAX_WORKERS_PER_ACCOUNT {
            return Err(refuse_too_many_workers());
        }
        let slots = indices.iter().map(|&index| self.accounts.reserve_slot(accounts[index].clone(), is_cuda, None));
        let slots = slots.collect::<Response<Vec<_>>>()?;
        if self.policy.has_tenant_storage
            && let Err(error) = gpu_worker::mount_tenant_storage(&specs[0].tenant, get_jit_cache_bytes())
        {
            warn_rate_limited!("{error:#}, so the size of a tenant's files is not limited; grant CAP_SYS_ADMIN");
        }

        let request = OpenRequest { environment: filter_environment(environment), assignment_id: None, ..request };
        let spare = if request == OpenRequest::default() { self.spare.take_worker(&devices).await } else { None };
        self.spare.evict_if_needed();
        let worker = match spare {
            Some(worker) => worker,
            None => IdleWorker::start(WorkerSpec { request, devices, is_warm: false }, self.policy).await?,
        };
        slots.iter().for_each(|slot| slot.set_process(worker.process));
        Ok(ReservedWorker { worker, slots, is_cuda })
    }
}
