//! Pools of pinned arena memory that the client uses for its own transfers. Each pool belongs to one context.

use std::{
    collections::VecDeque,
    mem::ManuallyDrop,
    sync::{Arc, OnceLock, Weak},
};

use outboard_calls::{Status, types::Context};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{error::CudaResult, state::arena::ArenaAllocation};

/// The size of one part of a pageable copy.
pub const STAGING_CHUNK_BYTES: usize = 4 << 20;
pub const MIN_STAGING_BYTES: usize = 64 << 10;
/// How many transfers in each direction can have a semaphore word of their own.
pub const SEMAPHORES_PER_DIRECTION: usize = 1 << 14;
// The GPU polls the semaphores, so an RDMA write to one must not pass the data that it signals.
const _: () = assert!(2 * size_of::<u32>() * SEMAPHORES_PER_DIRECTION < outboard_link::rdma::MIN_RELAXED_REGION_BYTES);

#[derive(Default)]
pub struct StagingPool {
    /// The 32-bit words through which the GPU and the link signal to each other that a transfer is complete.
    pub semaphores: OnceLock<ArenaAllocation>,
    /// How many upload semaphores have ever been used, and the index and last value of each that is idle again.
    semaphore_slots: Mutex<(usize, VecDeque<(usize, u32)>)>,
    /// Idle buffers, by size.
    idle_buffers: Mutex<FxHashMap<usize, Vec<ArenaAllocation>>>,
}

/// A pinned buffer for the exclusive use of one copy, so that no copy waits for another. Dropping it returns it to its
/// pool, because unpinning it would wait for the GPU.
pub struct StagingBuffer {
    pool: Weak<StagingPool>,
    allocation: ManuallyDrop<ArenaAllocation>,
}

/// The exclusive use of one upload semaphore. Its values count up by one, so the driver's cyclic comparison is correct
/// after any number of uses. Dropping it returns it to its pool.
pub struct SemaphoreSlot {
    pool: Weak<StagingPool>,
    pub index: usize,
    pub value: u32,
}

impl Drop for SemaphoreSlot {
    fn drop(&mut self) {
        self.pool.upgrade().inspect(|pool| pool.semaphore_slots.lock().1.push_back((self.index, self.value)));
    }
}

impl StagingPool {
    /// Returns the semaphore that has been idle longest, so that its last signal cannot still be on the link.
    pub fn acquire_semaphore(self: &Arc<Self>) -> Option<SemaphoreSlot> {
        let mut slots = self.semaphore_slots.lock();
        let (used_count, idle) = &mut *slots;
        let (index, last_value) = if *used_count < SEMAPHORES_PER_DIRECTION {
            (std::mem::replace(used_count, *used_count + 1), 0)
        } else {
            idle.pop_front()?
        };
        Some(SemaphoreSlot { pool: Arc::downgrade(self), index, value: last_value.wrapping_add(1) })
    }
    /// Returns a buffer of at least `len` bytes. `allocate_pinned` receives the size if no such buffer is idle.
    pub fn acquire(
        self: &Arc<Self>,
        len: usize,
        allocate_pinned: impl FnOnce(usize) -> CudaResult<ArenaAllocation>,
    ) -> CudaResult<StagingBuffer> {
        let size = len.max(MIN_STAGING_BYTES).checked_next_power_of_two().ok_or(Status::OUT_OF_MEMORY)?;
        let idle = self.idle_buffers.lock().get_mut(&size).and_then(Vec::pop);
        let allocation = ManuallyDrop::new(idle.map_or_else(|| allocate_pinned(size), Ok)?);
        Ok(StagingBuffer { pool: Arc::downgrade(self), allocation })
    }
}

impl StagingBuffer {
    pub fn address(&self) -> usize {
        self.allocation.address
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        // SAFETY: `self.allocation` is not used again.
        let allocation = unsafe { ManuallyDrop::take(&mut self.allocation) };
        if let Some(pool) = self.pool.upgrade() {
            pool.idle_buffers.lock().entry(allocation.len).or_default().push(allocation);
        }
    }
}

/// The pools of one worker's contexts.
#[derive(Default)]
pub struct StagingPools(Mutex<FxHashMap<Context, Arc<StagingPool>>>);

impl StagingPools {
    pub fn get_or_create(&self, context: Context) -> Arc<StagingPool> {
        self.0.lock().entry(context).or_default().clone()
    }

    /// Frees the pool of a destroyed context, whose buffers the driver has unpinned.
    pub fn remove_context(&self, context: Context) {
        self.0.lock().remove(&context);
    }
}

#[cfg(test)]
mod tests {
    use outboard_link::AddressWindow;

    use super::*;
    use crate::state::arena::Arena;

    fn acquire_buffer(pools: &StagingPools, arena: &Arc<Arena>, len: usize) -> StagingBuffer {
        pools.get_or_create(1).acquire(len, |size| Ok(arena.allocate(size).unwrap())).unwrap()
    }

    #[test]
    fn semaphore_value_follows_its_previous_value() {
        let pool = Arc::<StagingPool>::default();
        *pool.semaphore_slots.lock() = (SEMAPHORES_PER_DIRECTION, [(5, u32::MAX - 1)].into());
        let values = [(); 3].map(|()| pool.acquire_semaphore().map(|slot| (slot.index, slot.value)));
        assert_eq!(values, [u32::MAX, 0, 1].map(|value| Some((5, value))));
    }

    #[test]
    fn semaphore_in_use_is_not_shared() {
        let pool = Arc::<StagingPool>::default();
        let held: Vec<_> = std::iter::from_fn(|| pool.acquire_semaphore()).collect();
        assert!(held.iter().map(|slot| slot.index).eq(0..SEMAPHORES_PER_DIRECTION));
    }

    #[test]
    fn only_idle_buffer_is_reused() {
        let (pools, arena) = (StagingPools::default(), Arena::new(AddressWindow::default()));
        let address = acquire_buffer(&pools, &arena, 1).address();
        let reused = acquire_buffer(&pools, &arena, MIN_STAGING_BYTES);
        assert_eq!(reused.address(), address);
        assert_ne!(acquire_buffer(&pools, &arena, 1).address(), address);
    }

    #[test]
    fn buffer_of_a_destroyed_context_is_not_reused() {
        let (pools, arena) = (StagingPools::default(), Arena::new(AddressWindow::default()));
        let buffer = acquire_buffer(&pools, &arena, 1);
        let address = buffer.address();
        pools.remove_context(1);
        drop(buffer);
        assert_ne!(acquire_buffer(&pools, &arena, 1).address(), address);
    }
}
