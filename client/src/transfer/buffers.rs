//! Pins memory in the worker, and acquires staging buffers.

use outboard_calls::table::outboardPin;
use outboard_link::Direction;

use crate::{
    call::call_context::CallContext,
    error::CudaResult,
    memory::{
        host_memory::PIN_FLAGS,
        staging::{SEMAPHORES_PER_DIRECTION, StagingBuffer},
    },
    state::arena::ArenaAllocation,
};

/// Pins `len` bytes of the worker's memory at `address` for every context. `is_staging` means that the client uses the
/// memory for itself.
pub fn pin_memory(cx: &CallContext, address: usize, len: usize, is_staging: bool) -> CudaResult {
    let call = outboardPin { address, len, flags: PIN_FLAGS, staging: is_staging.into(), replaced: 0 };
    // SAFETY: the call takes no pointers into this process.
    let request = unsafe { cx.build_request(call) }?.without_pointer_scan();
    cx.wait(if is_staging { request.with_relaxed_capture() } else { request })
}

fn allocate_staging(cx: &CallContext, len: usize) -> CudaResult<ArenaAllocation> {
    let allocation = cx.allocate_arena(len)?;
    pin_memory(cx, allocation.address, len, true)?;
    Ok(allocation)
}

/// Returns a pinned buffer of at least `len` bytes from the context's pool.
pub fn acquire_staging_buffer(cx: &CallContext, len: usize) -> CudaResult<StagingBuffer> {
    cx.worker.staging.get_or_create(cx.require_context()?.handle).acquire(len, |size| allocate_staging(cx, size))
}

/// Returns the address of the semaphore word `index` for `direction`.
pub fn get_semaphore_address(cx: &CallContext, direction: Direction, index: usize) -> CudaResult<usize> {
    let (pool, count) = (cx.worker.staging.get_or_create(cx.require_context()?.handle), SEMAPHORES_PER_DIRECTION);
    if pool.semaphores.get().is_none() {
        // If another thread was first, this allocation is leaked, because unpinning it would wait for the GPU.
        let _ = pool.semaphores.set(allocate_staging(cx, 2 * size_of::<u32>() * count)?).map_err(std::mem::forget);
    }
    Ok(pool.semaphores.wait().address + size_of::<u32>() * (direction as usize * count + index))
}
