//! Managed memory that can migrate to the GPU. NVML attributes it to no process, so all of it counts as resident.

use std::{collections::BTreeMap, sync::Arc};

use outboard_calls::{
    Status,
    table::{prelude::*, *},
};
use parking_lot::Mutex;

use super::{
    limiter::{AllocationLock, MemoryLimiter},
    usage::{DeviceBytes, sum_device_bytes},
};
use crate::{
    daemon::{Reservation, Tenant, swap_account::Mobility},
    driver,
    error::CudaResult,
};

pub struct ManagedMemory {
    tenant: Arc<Tenant>,
    limiter: Arc<MemoryLimiter>,
    /// By start address.
    allocations: Mutex<BTreeMap<Address, DeviceBytes>>,
}

impl ManagedMemory {
    pub fn new(tenant: Arc<Tenant>, limiter: Arc<MemoryLimiter>) -> Self {
        Self { tenant, limiter, allocations: Mutex::default() }
    }

    pub fn publish_counters(&self) {
        self.publish_allocations(&self.allocations.lock());
    }

    fn publish_allocations(&self, allocations: &BTreeMap<Address, DeviceBytes>) {
        for (device, account) in (0..).zip(&self.tenant.accounts) {
            let bytes = sum_device_bytes(device, allocations.values());
            account.set_reserved_bytes(Reservation::Managed, bytes);
            account.swap.iter().for_each(|swap| swap.update_sizes(|sizes| sizes.managed = bytes));
        }
    }

    /// Returns the address and the size of each allocation.
    pub fn list_allocations(&self) -> Vec<(Address, u64)> {
        self.allocations.lock().iter().map(|(&address, allocation)| (address, allocation.bytes)).collect()
    }

    /// Runs `call` if the memory fits under the account's limit and on the GPU. Oversubscription can hang a GPU, so the
    /// client uses pinned memory instead when this fails.
    ///
    /// # Safety
    /// `call.address` is writable.
    pub unsafe fn allocate(&self, call: cuMemAllocManaged) -> CudaResult {
        let (device, bytes) = (driver::get_current_device()?, call.size as u64);
        let mut allocations = self.allocations.lock();
        let _lock = self.limiter.get_limited_account(device).map(AllocationLock::acquire);
        self.limiter.ensure_capacity(device, || bytes, Mobility::Movable)?;
        // SAFETY: the pointers are to locals, or guaranteed by the caller.
        unsafe {
            let free_bytes = driver::query(|free| cuMemGetInfo_v2 { free, total: (&mut 0).into() })? as u64;
            if bytes.saturating_add(sum_device_bytes(device, allocations.values())) > free_bytes {
                return Err(Status::OUT_OF_MEMORY);
            }
            driver::call(call)?;
            allocations.insert(call.address.read()?, DeviceBytes { device, bytes });
        }
        self.publish_allocations(&allocations);
        Ok(())
    }

    /// Releases the reservation for the allocation at `address`, which is about to be freed.
    pub fn release(&self, address: Address) {
        let mut allocations = self.allocations.lock();
        if allocations.remove(&address).is_some() {
            self.publish_allocations(&allocations);
        }
    }
}
