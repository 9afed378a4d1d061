//! Rejects a call that would exceed its account's memory limit, as the driver rejects one that exceeds the GPU's memory.
//!
//! GPU memory is measured through NVML and not summed from calls, so a dead process's memory is
//! released automatically. A call is checked beforehand against its known minimum size, and rolled back if it turns out
//! to have allocated more than fits.

mod graphs;
mod host_allocations;
mod imports;
mod kernels;
mod limiter;
mod managed;
mod pinned;
pub mod pools;
pub mod sizes;
mod small_allocations;
mod usage;

use std::sync::Arc;

use self::{
    graphs::GraphMemory, host_allocations::HostAllocations, imports::ImportedMemory, kernels::KernelMemory,
    managed::ManagedMemory, pinned::PinnedMemory, small_allocations::SmallAllocations,
};
pub use self::{
    limiter::{AllocationLock, MemoryLimiter},
    usage::compute_usage,
};
use crate::daemon::Tenant;

pub struct Quota {
    pub limiter: Arc<MemoryLimiter>,
    pub graphs: GraphMemory,
    pub host_allocations: HostAllocations,
    pub imports: ImportedMemory,
    pub kernels: KernelMemory,
    pub managed: ManagedMemory,
    pub pinned: PinnedMemory,
    pub small_allocations: SmallAllocations,
}

impl Quota {
    pub fn new(tenant: &Arc<Tenant>) -> Self {
        let limiter = Arc::new(MemoryLimiter::new(tenant.clone()));
        Self {
            graphs: GraphMemory::new(limiter.clone()),
            host_allocations: HostAllocations::default(),
            managed: ManagedMemory::new(tenant.clone(), limiter.clone()),
            imports: ImportedMemory::new(tenant.clone()),
            kernels: KernelMemory::new(tenant.clone(), limiter.clone()),
            pinned: PinnedMemory::new(tenant.clone()),
            small_allocations: SmallAllocations::default(),
            limiter,
        }
    }

    /// Writes all of this worker's memory counters, which are zero in a restarted daemon's accounting pages.
    pub fn publish_counters(&self) {
        self.pinned.publish_counters();
        self.managed.publish_counters();
        self.kernels.publish_counters();
        self.imports.publish_counters();
    }
}
