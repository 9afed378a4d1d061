//! Reads and writes the worker's memory.

use outboard_calls::{
    Call, Out, Raw, slot,
    table::{outboardGetStringLength, outboardRead},
    wire::MAX_INLINE_BYTES,
};
use outboard_link::{Direction, TransferRange};
use zerocopy::FromBytes;

use crate::{
    call::{call_context::CallContext, dispatch},
    error::CudaResult,
    rpc::connection,
    state::arena::ArenaAllocation,
};

/// Returns an arena allocation whose copy in the worker holds `bytes`.
pub fn upload_bytes(cx: &CallContext, bytes: &[u8]) -> CudaResult<ArenaAllocation> {
    let allocation = cx.allocate_arena(bytes.len())?;
    // SAFETY: the allocation is `bytes.len()` long.
    unsafe { connection::write_arena(cx.worker.session, allocation.address, bytes) }?;
    Ok(allocation)
}

/// Copies `len` bytes from `address`, which may be anywhere in the worker, to `destination`.
pub unsafe fn read_bytes(cx: &CallContext, address: usize, destination: *mut u8, len: usize) -> CudaResult {
    let range = TransferRange { direction: Direction::ToClient, local: destination as usize, remote: address, len };
    if len > MAX_INLINE_BYTES && cx.worker.window.arena().contains(&address) {
        return connection::transfer_blocking(cx.worker.session, range, None);
    }
    range.split(8 * MAX_INLINE_BYTES).try_for_each(|part| {
        let mut request = cx.build_request(outboardRead { to: Raw::NULL, from: part.remote, len: part.len })?;
        request.frame.add_trailing_output(slot!(outboardRead, to), part.local as _, part.len)?;
        cx.wait(request)
    })
}

/// Copies `count` values from `address`, which may be anywhere in the worker.
///
/// # Safety
/// The worker has `count` values at `address`.
pub unsafe fn read_array<T: FromBytes>(cx: &CallContext, address: usize, count: usize) -> CudaResult<Vec<T>> {
    let mut values = Vec::<T>::with_capacity(count);
    read_bytes(cx, address, values.as_mut_ptr().cast(), count * size_of::<T>())?;
    values.set_len(count);
    Ok(values)
}

/// Copies the driver's string at `address`, and returns the address of a permanent copy in this process.
pub unsafe fn read_string(cx: &CallContext, address: usize) -> CudaResult<usize> {
    let len = cx.query(|len| outboardGetStringLength { text: address, len })?;
    Ok(cx.workers.process.intern_string(&read_array(cx, address, len)?))
}

/// Makes the cached call that `make_call` builds, whose output is one of the driver's strings, and copies that string.
pub unsafe fn query_string<C: Call>(cx: &CallContext, make_call: impl FnOnce(Out<usize>) -> C) -> CudaResult<usize> {
    read_string(cx, dispatch::query_cached(cx, make_call)?)
}
