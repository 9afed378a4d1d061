//! The tenant's view of NVML: its own devices in lease order, its memory limits, and its own processes.

use std::sync::{
    Arc,
    atomic::Ordering::{Acquire, Relaxed},
};

use outboard_calls::{
    nvml_list::NVML_INVALID_ARGUMENT,
    nvml_sys::{nvmlMemory_t, nvmlProcessInfo_t, nvmlProcessUtilizationSample_t},
    types::{ClientProcess, Handle, WorkerProcess},
};
use outboard_protocol::accounting::WorkerCounters;

use super::quota::compute_usage;
use crate::{
    daemon::{DeviceAccount, Tenant},
    driver::NvmlDevice,
    error::CudaResult,
};

pub struct NvmlView {
    tenant: Arc<Tenant>,
}

impl NvmlView {
    pub fn new(tenant: Arc<Tenant>) -> Self {
        Self { tenant }
    }

    pub fn device_count(&self) -> usize {
        self.tenant.accounts.len()
    }

    pub fn get_device(&self, index: usize) -> CudaResult<NvmlDevice> {
        NvmlDevice::from_uuid(&self.tenant.accounts.get(index).ok_or(NVML_INVALID_ARGUMENT)?.uuid)
    }

    /// Returns the index of the tenant's device that is `handle`, or is a MIG instance of it.
    pub fn find_index(&self, handle: Handle) -> Option<usize> {
        let matches = |device: NvmlDevice| device.0 == handle || device.get_parent_gpu().0 == handle;
        self.tenant.accounts.iter().position(|account| NvmlDevice::from_uuid(&account.uuid).is_ok_and(matches))
    }

    /// Returns the tenant's workers on the device.
    pub fn list_processes(&self, handle: Handle) -> CudaResult<Vec<nvmlProcessInfo_t>> {
        let account = self.find_account(handle)?;
        let mut processes = NvmlDevice::from_uuid(&account.uuid)?.list_processes()?;
        processes.retain(|process| account.page.has_worker(process.pid));
        Ok(processes)
    }

    /// Returns the tenant's workers on the device, each with the process that it serves.
    pub fn list_workers(&self, handle: Handle) -> CudaResult<Vec<WorkerProcess>> {
        let to_worker = |counters: &WorkerCounters| WorkerProcess {
            pid: counters.pid.load(Relaxed),
            client: ClientProcess {
                pid: counters.client_pid.load(Acquire),
                machine: counters.client_machine.load(Relaxed),
                pid_namespace: counters.client_pid_namespace.load(Relaxed),
            },
        };
        Ok(self.find_account(handle)?.page.workers.iter().map(to_worker).filter(|worker| worker.pid != 0).collect())
    }

    /// Returns the utilization samples of the tenant's workers that are newer than `since`.
    pub fn list_utilization(&self, handle: Handle, since: u64) -> CudaResult<Vec<nvmlProcessUtilizationSample_t>> {
        let account = self.find_account(handle)?;
        let mut samples = NvmlDevice(handle).list_process_utilization(since)?;
        samples.retain(|sample| account.page.has_worker(sample.pid));
        Ok(samples)
    }

    /// Returns the memory figures under the account's limit, or `None` if it has no limit.
    pub fn get_limited_memory(&self, handle: Handle, device_free_bytes: u64) -> CudaResult<Option<nvmlMemory_t>> {
        let account = self.find_account(handle)?;
        let Some(limit) = account.page.memory_limit.get() else { return Ok(None) };
        let device = NvmlDevice::from_uuid(&account.uuid)?;
        let usage = compute_usage(account, device, &device.get_process_memory()?, limit)?;
        let free = usage.free_bytes().min(device_free_bytes);
        Ok(Some(nvmlMemory_t { total: limit, free, used: limit - free }))
    }

    fn find_account(&self, handle: Handle) -> CudaResult<&DeviceAccount> {
        Ok(&self.tenant.accounts[self.find_index(handle).ok_or(NVML_INVALID_ARGUMENT)?])
    }
}
