//! Loads a library from an uploaded image, and unloads modules and libraries.

use outboard_calls::{
    Call, In, Status,
    sys::CUlibraryOption::*,
    table::cuLibraryLoadData,
    types::{Enum, Handle},
};

use crate::{
    call::call_context::CallContext,
    error::CudaResult,
    loader::jit,
    memory::regions::RegionKind,
    rpc::reply_cache::CacheScope,
    state::{allocations::AllocationKind, arena::ArenaAllocation},
};

/// Makes `call` with `image` in place of `call.image`.
pub unsafe fn load_library(cx: &CallContext, image: ArenaAllocation, call: cuLibraryLoadData) -> CudaResult {
    let option_count = call.library_count as usize;
    // cuBLASLt passes a null value array for options that need no value.
    let given_values = call.library_values.slice(option_count).unwrap_or_default().iter().chain(std::iter::repeat(&0));
    let given_options = call.library_options.slice(option_count)?.iter().zip(given_values);
    // The image stays in the arena until the library is unloaded, so the driver need not copy it.
    let (mut option_ids, mut option_values) = (vec![CU_LIBRARY_BINARY_IS_PRESERVED as Enum], vec![1]);
    for (&id, &value) in given_options.filter(|&(&id, _)| id != CU_LIBRARY_BINARY_IS_PRESERVED as Enum) {
        if id != CU_LIBRARY_HOST_UNIVERSAL_FUNCTION_AND_DATA_TABLE as Enum {
            option_ids.push(id);
            option_values.push(value);
        } else if In(value as *mut [usize; 4]).read().is_ok_and(|[_, functions, _, data]| functions != 0 || data != 0) {
            return Err(cx.report_unsupported(
                "a library with unified function pointers",
                "host and device code are in different processes",
            ));
        }
    }
    let jit_options = jit::upload_options(cx, call.count, call.options, call.values)?;
    let (options, values) = jit_options.addresses();
    let remote_call = cuLibraryLoadData {
        image: image.address,
        options,
        values,
        library_options: option_ids[..].into(),
        library_values: option_values[..].into(),
        library_count: option_ids.len().try_into().map_err(|_| Status::INVALID_VALUE)?,
        ..call
    };
    jit::call_with_options(cx, &jit_options, remote_call)?;
    let library = call.library.read()?;
    if cx.workers.connections.len() > 1 {
        cx.workers.library_copies.insert_library(library, jit::get_compiler_settings(&jit_options));
    }
    cx.worker.modules.insert_image(library, image);
    Ok(())
}

/// Makes `call`, which unloads the module or library `handle`, and removes the client's state for it.
pub unsafe fn unload(cx: &CallContext, handle: Handle, call: impl Call) -> CudaResult {
    let worker = cx.worker;
    worker.remove_regions(|region| region.kind == RegionKind::Variable(handle));
    let image = worker.modules.remove_image(handle);
    for address in worker.allocations.remove_if(|allocation| allocation.kind == AllocationKind::Variable(handle)) {
        worker.reply_cache.invalidate(CacheScope::Memory(address));
    }
    // Both before and after the call, because the driver can give the kernels' handles to another thread at once.
    worker.invalidate_kernels();
    let result = cx.call(call);
    worker.invalidate_kernels();
    if result.is_err() {
        // The driver may still read it.
        std::mem::forget(image);
    }
    result
}
