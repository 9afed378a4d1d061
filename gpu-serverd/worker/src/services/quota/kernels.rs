//! Memory that kernels need implicitly: code and globals, thread stacks, the device heap and the `printf` buffer.

use std::{collections::BTreeMap, sync::Arc};

use outboard_calls::{
    table::{prelude::*, *},
    wire::{RequestHeader, flag},
};
use outboard_protocol::daemon::QUOTA_MARGIN_BYTES;
use parking_lot::Mutex;
use sys::{CUdevice_attribute::*, CUlimit::*};

use super::{
    limiter::{AllocationLock, MemoryLimiter},
    usage::{DeviceBytes, sum_device_bytes},
};
use crate::{
    daemon::{Reservation, Tenant, swap_account::Mobility},
    driver,
    error::CudaResult,
};

/// The context limits whose buffers the driver allocates only when a kernel first needs them.
const LAZY_LIMITS: [Enum; 2] = [CU_LIMIT_MALLOC_HEAP_SIZE as Enum, CU_LIMIT_PRINTF_FIFO_SIZE as Enum];

pub struct KernelMemory {
    tenant: Arc<Tenant>,
    limiter: Arc<MemoryLimiter>,
    /// The buffers of [`LAZY_LIMITS`] that are configured and not yet allocated, by context and limit.
    reservations: Mutex<BTreeMap<(Context, Enum), DeviceBytes>>,
}

impl KernelMemory {
    pub fn new(tenant: Arc<Tenant>, limiter: Arc<MemoryLimiter>) -> Self {
        Self { tenant, limiter, reservations: Mutex::default() }
    }

    pub fn publish_counters(&self) {
        let reservations = self.reservations.lock();
        for (device, account) in (0..).zip(&self.tenant.accounts) {
            account.set_reserved_bytes(Reservation::KernelBuffers, sum_device_bytes(device, reservations.values()));
        }
    }

    /// Removes the reservations of `destroyed_context`, and of a primary context that was released or reset. That keeps its
    /// handle but not its limits, whereas the driver crashes on the handle of any other context that has been destroyed.
    pub fn remove_stale_reservations(&self, destroyed_context: Option<Context>) {
        self.reservations.lock().retain(|&(context, limit), reservation| {
            Some(context) != destroyed_context
                && driver::with_context(context, || get_context_limit(limit)).unwrap_or(0) as u64 >= reservation.bytes
        });
        self.publish_counters();
    }

    /// Runs `cuCtxSetLimit` under the memory limit. `context` is the current context.
    pub fn set_context_limit(&self, context: Context, limit: Enum, value: usize) -> CudaResult {
        // SAFETY: the call takes no pointers.
        let set_value = |value| unsafe { driver::call(cuCtxSetLimit { limit, value }) };
        let device = driver::get_current_device().ok();
        let Some((device, account)) = device.zip(device.and_then(|device| self.limiter.get_limited_account(device)))
        else {
            return set_value(value);
        };
        let bytes = value as u64;
        if !LAZY_LIMITS.contains(&limit) {
            let previous_value = get_context_limit(limit);
            let is_stack_size = limit == CU_LIMIT_STACK_SIZE as Enum;
            let required_bytes = || if is_stack_size { compute_stack_growth(device, bytes) } else { 0 };
            return self.limiter.run_on_current_device(
                required_bytes,
                || set_value(value),
                || set_value(previous_value?),
            );
        }
        let _lock = AllocationLock::acquire(account);
        let reserved_bytes = self.reservations.lock().get(&(context, limit)).map_or(0, |reservation| reservation.bytes);
        self.limiter.ensure_capacity(device, || bytes.saturating_sub(reserved_bytes), Mobility::Fixed)?;
        set_value(value)?;
        self.reservations.lock().insert((context, limit), DeviceBytes { device, bytes });
        self.publish_counters();
        Ok(())
    }

    /// Runs `launch` under the limit. Only a kernel's first launch can allocate, and the client never posts that one.
    #[inline]
    pub fn run_launch(
        &self,
        header: &RequestHeader,
        function: Function,
        launch: impl FnOnce() -> CudaResult,
    ) -> CudaResult {
        if !header.has_flag(flag::REPLY) || !self.limiter.has_any_limit() {
            return launch();
        }
        let baseline = self.prepare_launch(header.context, function)?;
        launch()?;
        if let Some(baseline) = baseline {
            self.remove_fulfilled_reservations(header.context, baseline);
        }
        Ok(())
    }

    /// Checks the limit after a call that made the driver load code lazily. Only the client can roll that back, by
    /// unloading the library, so it gets an error before the daemon would kill the worker.
    pub fn check_after_lazy_load(&self) -> CudaResult {
        match self.limiter.has_any_limit().then(driver::get_current_device) {
            Some(Ok(device)) if self.limiter.exceeds_limit_by(device, QUOTA_MARGIN_BYTES)? => {
                Err(Status::OUT_OF_MEMORY)
            }
            _ => Ok(()),
        }
    }

    /// Checks that the kernel's stacks fit. If `context` has a reservation, returns the memory that this process will
    /// hold after the launch if the driver allocates no reserved buffer.
    fn prepare_launch(&self, context: Context, function: Function) -> CudaResult<Option<DeviceBytes>> {
        let device = driver::get_current_device().ok().filter(|&device| self.limiter.get_limit(device).is_some());
        let Some(device) = device else { return Ok(None) };
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES as Enum;
        let stack_growth = driver::with_relaxed_capture(|| {
            let local_bytes = driver::get_function_attribute(function, attribute)
                .or_else(|_| driver::get_kernel_attribute(function, attribute, device));
            compute_stack_growth(device, local_bytes.unwrap_or(0).unsigned_abs().into())
        });
        let has_reservation = self.reservations.lock().keys().any(|&(owner, _)| owner == context);
        if stack_growth == 0 && !has_reservation {
            return Ok(None);
        }
        let process_bytes = self
            .limiter
            .ensure_capacity(device, || stack_growth, Mobility::Fixed)?
            .and_then(|usage| usage.process_bytes);
        Ok(process_bytes.filter(|_| has_reservation).map(|bytes| DeviceBytes { device, bytes: bytes + stack_growth }))
    }

    /// Removes the reservations of `context` that the process's growth beyond `baseline` accounts for.
    fn remove_fulfilled_reservations(&self, context: Context, baseline: DeviceBytes) {
        let usage = self.limiter.measure_usage(baseline.device).ok().flatten();
        let mut growth = usage.and_then(|usage| usage.process_bytes).unwrap_or(0).saturating_sub(baseline.bytes);
        self.reservations.lock().retain(|&(owner, _), reservation| {
            let is_fulfilled = owner == context && reservation.bytes <= growth;
            if is_fulfilled {
                growth -= reservation.bytes;
            }
            !is_fulfilled
        });
        self.publish_counters();
    }
}

fn get_context_limit(limit: Enum) -> CudaResult<usize> {
    // SAFETY: `value` is the only pointer.
    unsafe { driver::query(|value| cuCtxGetLimit { value, limit }) }
}

/// Returns the additional memory needed to give each of the device's resident threads a stack of `stack_bytes`.
fn compute_stack_growth(device: Device, stack_bytes: u64) -> u64 {
    let get_count = |attribute| u64::from(driver::get_device_attribute(device, attribute).unwrap_or(0).unsigned_abs());
    let thread_count = get_count(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        * get_count(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
    let current_bytes = get_context_limit(CU_LIMIT_STACK_SIZE as Enum).unwrap_or(0) as u64;
    stack_bytes.saturating_sub(current_bytes).saturating_mul(thread_count)
}
