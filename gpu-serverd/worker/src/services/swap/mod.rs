//! Moves a swappable lease's GPU memory to the host and back, at the same addresses.
//!
//! Only memory from `cuMemCreate` can be replaced behind its addresses. Large allocations and pools are therefore built
//! from it, and the program's own physical memory gets handles that outlive the driver's. Managed memory migrates.
//! Everything else is *fixed*: it stays on the GPU, and the daemon accounts for it.
//!
//! A swappable worker has exactly one device.

mod allocator;
mod free_list;
mod freed_memory;
mod gate;
mod host_buffer;
mod idle_detector;
pub mod inventory;
mod mover;
mod pools;
mod swapper;

use std::{sync::Arc, time::Duration};

use outboard_calls::{Status, types::Context};
use parking_lot::Mutex;

pub use self::swapper::Swapper;
use self::{allocator::Allocator, gate::Gate, idle_detector::IdleDetector, mover::Mover, pools::Pools};
use super::quota::Quota;
use crate::{
    daemon::{FdBrokerClient, Tenant, swap_account::ALLOWANCE_EXCEEDED},
    error::CudaResult,
};

pub struct Swap {
    pub allocator: Arc<Allocator>,
    pub pools: Pools,
    gate: Gate,
    idle_detector: Mutex<IdleDetector>,
    mover: Mutex<Mover>,
}

impl Swap {
    /// Returns `None` unless the lease of `tenant` is swappable.
    pub fn new(tenant: &Arc<Tenant>, quota: &Quota) -> Option<Arc<Self>> {
        let allocator = Arc::new(Allocator::new(tenant, quota.limiter.clone())?);
        Some(Arc::new(Self {
            pools: Pools::new(allocator.clone()),
            gate: Gate::default(),
            idle_detector: Mutex::default(),
            mover: Mover::new(allocator.clone()).into(),
            allocator,
        }))
    }

    /// Runs `call` once the memory is resident. A call that needs more memory waits outside the gate, so that its lease
    /// can be swapped out meanwhile.
    #[inline]
    pub fn run_call(&self, call: impl Fn() -> Status) -> Status {
        let (account, mut has_waited) = (self.allocator.swap_account(), false);
        loop {
            let status = self.gate.run_inside(&account.counters().is_waiting, || match call() {
                Status::OUT_OF_MEMORY if self.release_unused_memory() => call(),
                ALLOWANCE_EXCEEDED if self.allocator.release_freed_memory(Duration::ZERO) => {
                    account.cancel_request();
                    call()
                }
                status => status,
            });
            if status != ALLOWANCE_EXCEEDED {
                if has_waited {
                    account.cancel_request();
                }
                return status;
            }
            has_waited = true;
            account.wait_for_allowance();
        }
    }

    /// Returns `false` if there was none.
    fn release_unused_memory(&self) -> bool {
        self.pools.release_unused_memory() | self.allocator.release_freed_memory(Duration::ZERO)
    }

    /// Runs `destroy`, which may destroy a context, and frees the allocations of the contexts that no longer exist.
    /// `created_context` is one that the program created and that `destroy` is certain to destroy.
    pub fn run_context_destruction(
        &self,
        created_context: Option<Context>,
        broker: &FdBrokerClient,
        destroy: impl FnOnce() -> CudaResult,
    ) -> CudaResult {
        self.pools.wait_for_frees();
        self.idle_detector.lock().destroy_events();
        self.mover.lock().release_driver_objects();
        destroy()?;
        self.allocator.remove_context(created_context).into_iter().for_each(|key| _ = broker.revoke_fd(key));
        Ok(())
    }
}
