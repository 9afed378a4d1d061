//! The search for the best block size, which must run in this process when it calls a function of the application's.

use outboard_calls::{
    Status,
    sys::{CUdevice_attribute::*, CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK},
    table::{
        cuDeviceGetAttribute, cuFuncGetAttribute, cuKernelGetAttribute,
        cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cuOccupancyMaxPotentialBlockSize,
        cuOccupancyMaxPotentialBlockSizeWithFlags,
    },
    types::Enum,
};

use crate::{
    call::{call_context::CallContext, dispatch},
    error::CudaResult,
};

pub unsafe fn find_block_size(cx: &CallContext, call: cuOccupancyMaxPotentialBlockSize) -> CudaResult {
    let cuOccupancyMaxPotentialBlockSize { grid_size, block_size, function, shared_for, shared, limit } = call;
    let call = cuOccupancyMaxPotentialBlockSizeWithFlags {
        grid_size,
        block_size,
        function,
        shared_for,
        shared,
        limit,
        flags: 0,
    };
    find_block_size_with_flags(cx, call)
}

/// Selects the largest block size among those that keep the most threads resident, as the driver does.
pub unsafe fn find_block_size_with_flags(
    cx: &CallContext,
    call: cuOccupancyMaxPotentialBlockSizeWithFlags,
) -> CudaResult {
    let Some(get_shared_bytes) = call.shared_for else { return dispatch::forward(cx, call) };
    let cuOccupancyMaxPotentialBlockSizeWithFlags { function, flags, .. } = call;
    let device = cx.require_context()?.device();
    let get_device_attribute = |attribute| {
        dispatch::query_cached(cx, |value| cuDeviceGetAttribute { value, attribute: attribute as Enum, device })
    };
    let attribute = CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK as Enum;
    // The call also accepts a `CUkernel`.
    let query_kernel =
        || dispatch::query_cached(cx, |value| cuKernelGetAttribute { value, attribute, kernel: function, device });
    let kernel_limit = dispatch::query_cached(cx, |value| cuFuncGetAttribute { value, attribute, function })
        .or_else(|status| query_kernel().map_err(|_| status))?;
    let max_block_size = match call.limit {
        ..0 => return Err(Status::INVALID_VALUE),
        0 => kernel_limit,
        limit => kernel_limit.min(limit),
    };
    let warp_size = get_device_attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE)?;
    let max_resident_threads = get_device_attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
    let (mut best_size, mut best_block_count) = (0, 0);
    for warp_count in (1..=(max_block_size + warp_size - 1) / warp_size).rev() {
        let block_size = max_block_size.min(warp_count * warp_size);
        let shared = get_shared_bytes(block_size);
        let block_count = dispatch::query_cached(cx, |blocks| cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags {
            blocks,
            function,
            block_size,
            shared,
            flags,
        })?;
        if block_count * block_size > best_block_count * best_size {
            (best_size, best_block_count) = (block_size, block_count);
        }
        if best_block_count * best_size == max_resident_threads {
            break;
        }
    }
    call.grid_size.write(best_block_count * get_device_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?)?;
    call.block_size.write(best_size)
}
