//! Runs allocating calls under an account's GPU memory limit.

use std::{
    sync::{Arc, Once},
    time::Duration,
};

use outboard_calls::{
    Status, Stream,
    types::{Device, Handle},
};

use super::{
    pools::{self, PoolRegistry},
    sizes::BLOCK_BYTES,
    usage::{ProcessMemory, ProcessMemoryCache, QuotaUsage, compute_usage},
};
use crate::{
    daemon::{DeviceAccount, Reservation, Tenant, swap_account::Mobility},
    driver::{self, with_relaxed_capture},
    error::CudaResult,
};

/// Returns the process's memory in `usage`, with the buffers that the driver will allocate later.
fn sum_process_bytes(account: &DeviceAccount, usage: QuotaUsage) -> u64 {
    usage.process_bytes.unwrap_or(0) + account.get_reserved_bytes(Reservation::KernelBuffers)
}

/// Prevents two of an account's calls from both claiming the same free memory. The lock expires, because its holder
/// may die or block.
pub struct AllocationLock<'a>(&'a DeviceAccount);

impl<'a> AllocationLock<'a> {
    const POLL_INTERVAL: Duration = Duration::from_micros(50);

    pub fn acquire(account: &'a DeviceAccount) -> Self {
        while !account.page.allocation_lock.try_activate() {
            std::thread::sleep(Self::POLL_INTERVAL);
        }
        Self(account)
    }
}

impl Drop for AllocationLock<'_> {
    fn drop(&mut self) {
        self.0.page.allocation_lock.set_active(false);
    }
}

pub struct MemoryLimiter {
    tenant: Arc<Tenant>,
    pub pools: PoolRegistry,
    process_memory: ProcessMemoryCache,
    measurement_error_logged: Once,
}

impl MemoryLimiter {
    pub fn new(tenant: Arc<Tenant>) -> Self {
        Self {
            tenant,
            pools: PoolRegistry::default(),
            process_memory: ProcessMemoryCache::default(),
            measurement_error_logged: Once::new(),
        }
    }

    pub fn has_any_limit(&self) -> bool {
        self.tenant.accounts.iter().any(|account| account.page.memory_limit.get().is_some())
    }

    pub fn get_limit(&self, device: Device) -> Option<u64> {
        self.tenant.get_account(device)?.page.memory_limit.get()
    }

    /// Returns the account of `device` if it has a limit.
    pub fn get_limited_account(&self, device: Device) -> Option<&DeviceAccount> {
        self.tenant.get_account(device).filter(|account| account.page.memory_limit.get().is_some())
    }

    /// Returns `None` if `device` has no limit.
    pub fn measure_usage(&self, device: Device) -> CudaResult<Option<QuotaUsage>> {
        self.measure_usage_with(device, true)
    }

    fn measure_usage_with(&self, device: Device, may_use_cache: bool) -> CudaResult<Option<QuotaUsage>> {
        let Some((account, limit)) = self.tenant.get_account(device).zip(self.get_limit(device)) else {
            return Ok(None);
        };
        let free_bytes =
            (driver::get_current_device() == Ok(device)).then(driver::get_free_memory).and_then(Result::ok);
        let cached =
            free_bytes.filter(|_| may_use_cache).and_then(|free_bytes| self.process_memory.get(device, free_bytes));
        let usage = account.get_nvml_device().and_then(|nvml_device| {
            let store = |processes: &ProcessMemory| {
                _ = free_bytes.map(|bytes| self.process_memory.insert(device, bytes, processes.clone()))
            };
            let processes = cached.map_or_else(|| nvml_device.get_process_memory().inspect(store), Ok)?;
            compute_usage(account, nvml_device, &processes, limit)
        });
        usage.map(Some).map_err(|_| self.report_measurement_error())
    }

    /// Whether the account of `device` exceeds its limit by more than `margin_bytes`.
    pub fn exceeds_limit_by(&self, device: Device, margin_bytes: u64) -> CudaResult<bool> {
        Ok(self.measure_usage(device)?.is_some_and(|usage| usage.exceeds_limit_by(margin_bytes)))
    }

    /// Whether the current usage of `device` is within its limit, and within the allowances of a swappable lease.
    pub fn is_within_limits(&self, device: Device) -> bool {
        let _lock =
            self.get_limited_account(device).filter(|account| account.swap.is_some()).map(AllocationLock::acquire);
        let fits = |usage: QuotaUsage| {
            !usage.exceeds_limit_by(0) && self.claim_memory(device, usage, 0, Mobility::Fixed).is_ok()
        };
        self.measure_usage(device).is_ok_and(|usage| usage.is_none_or(fits))
    }

    /// Does nothing unless the lease is swappable.
    fn claim_memory(&self, device: Device, usage: QuotaUsage, bytes: u64, mobility: Mobility) -> CudaResult {
        match self.tenant.get_account(device) {
            Some(account @ DeviceAccount { swap: Some(swap), .. }) => {
                swap.claim_memory(sum_process_bytes(account, usage), bytes, mobility)
            }
            _ => Ok(()),
        }
    }

    /// Updates a swappable worker's counter of fixed memory. `is_idle` tells whether no call is running.
    pub fn measure_fixed_memory(&self, is_idle: impl FnOnce() -> bool) {
        let Some(account @ DeviceAccount { swap: Some(swap), .. }) = self.tenant.get_account(0) else { return };
        let _lock = AllocationLock::acquire(account);
        if let Ok(Some(usage)) = self.measure_usage_with(0, false) {
            swap.record_measurement(sum_process_bytes(account, usage), is_idle());
        }
    }

    /// Returns the usage if `required_bytes` fit under the limit. Trims the device's pools if they do not fit at first.
    pub fn ensure_capacity(
        &self,
        device: Device,
        required_bytes: impl Fn() -> u64,
        mobility: Mobility,
    ) -> CudaResult<Option<QuotaUsage>> {
        let check_capacity = || {
            let (usage, required_bytes) = (self.measure_usage(device)?, with_relaxed_capture(&required_bytes));
            let fits = usage.is_none_or(|usage| required_bytes <= usage.free_bytes());
            if fits { Ok((usage, required_bytes)) } else { Err(Status::OUT_OF_MEMORY) }
        };
        let (usage, required_bytes) = check_capacity().or_else(|_| {
            with_relaxed_capture(|| self.pools.trim_pools(device));
            check_capacity()
        })?;
        if let Some(usage) = usage.filter(|_| required_bytes > 0) {
            self.claim_memory(device, usage, required_bytes, mobility)?;
        }
        Ok(usage)
    }

    /// Runs `allocate`, which takes at least `required_bytes` on `device`. Runs `roll_back` and fails if the account
    /// exceeds its limit afterwards.
    pub fn run_with_quota(
        &self,
        device: Device,
        required_bytes: impl Fn() -> u64,
        allocate: impl FnOnce() -> CudaResult,
        roll_back: impl FnOnce() -> CudaResult,
    ) -> CudaResult {
        self.run_allocation(device, Mobility::Fixed, required_bytes, allocate, roll_back)
    }

    /// [`Self::run_with_quota`] for memory of either `mobility`.
    pub fn run_allocation(
        &self,
        device: Device,
        mobility: Mobility,
        required_bytes: impl Fn() -> u64,
        allocate: impl FnOnce() -> CudaResult,
        roll_back: impl FnOnce() -> CudaResult,
    ) -> CudaResult {
        let Some(account) = self.get_limited_account(device) else { return allocate() };
        let lock = (with_relaxed_capture(&required_bytes) > 0).then(|| AllocationLock::acquire(account));
        let previous_bytes =
            self.ensure_capacity(device, required_bytes, mobility)?.and_then(|usage| usage.process_bytes);
        allocate()?;
        // An allocation of known size is always measured, since other processes use round sizes too.
        let usage = self.measure_usage_with(device, lock.is_none());
        drop(lock);
        let result = usage.and_then(|usage| match usage {
            Some(usage) if usage.process_bytes > previous_bytes && usage.exceeds_limit_by(BLOCK_BYTES) => {
                Err(Status::OUT_OF_MEMORY)
            }
            _ => Ok(()),
        });
        result.inspect_err(|_| _ = with_relaxed_capture(roll_back))
    }

    /// [`Self::run_with_quota`] for the current context's device. Without a context, `allocate` returns the error.
    pub fn run_on_current_device(
        &self,
        required_bytes: impl Fn() -> u64,
        allocate: impl FnOnce() -> CudaResult,
        roll_back: impl FnOnce() -> CudaResult,
    ) -> CudaResult {
        match self.has_any_limit().then(driver::get_current_device) {
            Some(Ok(device)) => self.run_with_quota(device, required_bytes, allocate, roll_back),
            _ => allocate(),
        }
    }

    /// Creates a context under the limit. This is the first point at which NVML must list the process.
    pub fn create_context(
        &self,
        device: Device,
        create: impl FnOnce() -> CudaResult,
        destroy: impl Fn() -> CudaResult,
    ) -> CudaResult {
        if let Some(DeviceAccount { swap: Some(swap), .. }) = self.tenant.get_account(device)
            && let Some(usage @ QuotaUsage { process_bytes: None, .. }) = self.measure_usage(device)?
        {
            self.claim_memory(device, usage, swap.estimate_context_bytes().min(usage.free_bytes()), Mobility::Fixed)?;
        }
        self.run_with_quota(device, || 0, create, &destroy)?;
        match self.measure_usage(device)? {
            Some(QuotaUsage { process_bytes: None, .. }) => destroy().and(Err(self.report_measurement_error())),
            _ => Ok(()),
        }
    }

    /// [`Self::run_with_quota`] for an allocation from a pool that holds `reserved_bytes` and lacks `missing_bytes`.
    /// These calls are frequent, so NVML is not queried unless the pool grows.
    pub fn run_with_pool(
        &self,
        device: Device,
        reserved_bytes: impl Fn() -> u64,
        missing_bytes: impl Fn() -> u64,
        allocate: impl FnOnce() -> CudaResult,
        roll_back: impl FnOnce() -> CudaResult,
    ) -> CudaResult {
        let roll_back = || roll_back().inspect(|()| self.pools.trim_pools(device));
        let (previous_bytes, must_grow) = with_relaxed_capture(|| (reserved_bytes(), missing_bytes() > 0));
        if must_grow {
            return self.run_with_quota(device, missing_bytes, allocate, roll_back);
        }
        allocate()?;
        // The pool grows anyway if its unused memory is fragmented or pending on another stream.
        if with_relaxed_capture(reserved_bytes) > previous_bytes && self.exceeds_limit_by(device, BLOCK_BYTES)? {
            let _ = with_relaxed_capture(roll_back);
            return Err(Status::OUT_OF_MEMORY);
        }
        Ok(())
    }

    /// Runs a stream-ordered allocation of `size` bytes from `pool`, or from the current pool of the stream's device.
    pub fn allocate_async(
        &self,
        pool: Option<Handle>,
        size: usize,
        stream: Stream,
        allocate: impl FnOnce() -> CudaResult,
        roll_back: impl FnOnce() -> CudaResult,
    ) -> CudaResult {
        let find_pool = || match pool {
            Some(pool) => Some((pool, self.pools.find_device(pool, self.tenant.accounts.len())?)),
            None => {
                let device = driver::get_stream_device(stream).ok()?;
                Some((pools::get_current_pool(device).ok()?, device))
            }
        };
        // A captured allocation takes its memory when the graph is launched.
        let needs_check = self.has_any_limit() && driver::is_stream_executing(stream);
        let target = needs_check.then(|| with_relaxed_capture(find_pool)).flatten();
        let Some((pool, device)) = target.filter(|&(_, device)| self.get_limit(device).is_some()) else {
            return allocate();
        };
        let missing_bytes = || (size as u64).saturating_sub(pools::get_unused_bytes(pool));
        self.run_with_pool(device, || pools::get_reserved_bytes(pool), missing_bytes, allocate, roll_back)
    }

    /// Logs the cause once and returns the error for the call. A limit that cannot be enforced must not be ignored.
    fn report_measurement_error(&self) -> Status {
        self.measurement_error_logged.call_once(|| {
            log::error!(
                "NVML does not report this worker's memory, so its limit cannot be enforced; \
                 update NVIDIA's driver, or run gpu-serverd in the host's PID namespace"
            );
        });
        Status::NOT_SUPPORTED
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unlimited_account_skips_measurement() {
        let limiter = MemoryLimiter::new(Tenant::new_for_test("ada", 1));
        assert_eq!(limiter.run_with_quota(0, || u64::MAX, || Ok(()), || panic!("rolled back")), Ok(()));
    }

    /// NVML is not loaded in unit tests.
    #[test]
    fn unmeasurable_limit_rejects_allocation() {
        let tenant = Tenant::new_for_test("ada", 1);
        tenant.accounts[0].page.memory_limit.set(Some(1 << 30));
        let result = MemoryLimiter::new(tenant.clone()).run_with_quota(0, || 1, || panic!("allocated"), || Ok(()));
        assert_eq!(result, Err(Status::NOT_SUPPORTED));
        assert!(!tenant.accounts[0].page.allocation_lock.is_active());
    }
}
