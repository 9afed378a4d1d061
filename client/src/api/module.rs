//! Modules and libraries: loading them, and looking up their kernels and variables.

use outboard_calls::{
    Call, Out,
    table::*,
    types::{Address, Handle},
};

use crate::{
    api::{device_memory, managed, pointer},
    call::{call_context::CallContext, dispatch, remote},
    error::CudaResult,
    loader::{image, jit, loading},
    memory::regions::RegionKind,
    multi_worker::libraries,
    state::allocations::AllocationKind,
};

pub unsafe fn load_data(cx: &CallContext, call: cuModuleLoadData) -> CudaResult {
    let uploaded = image::upload_image(cx, call.image)?;
    cx.call(cuModuleLoadData { image: uploaded.address, ..call })
}

pub unsafe fn load_file(cx: &CallContext, call: cuModuleLoad) -> CudaResult {
    let uploaded = remote::upload_bytes(cx, &image::read_image_file(call.path)?)?;
    cx.call(cuModuleLoadData { module: call.module, image: uploaded.address })
}

pub unsafe fn load_data_with_options(cx: &CallContext, call: cuModuleLoadDataEx) -> CudaResult {
    let uploaded = image::upload_image(cx, call.image)?;
    let jit_options = jit::upload_options(cx, call.count, call.options, call.values)?;
    let (options, values) = jit_options.addresses();
    jit::call_with_options(cx, &jit_options, cuModuleLoadDataEx { image: uploaded.address, options, values, ..call })
}

pub unsafe fn load_library_data(cx: &CallContext, call: cuLibraryLoadData) -> CudaResult {
    loading::load_library(cx, image::upload_image(cx, call.image)?, call)
}

pub unsafe fn load_library_file(cx: &CallContext, call: cuLibraryLoadFromFile) -> CudaResult {
    let cuLibraryLoadFromFile { library, path, options, values, count, library_options, library_values, library_count } =
        call;
    let call =
        cuLibraryLoadData { library, image: 0, options, values, count, library_options, library_values, library_count };
    loading::load_library(cx, remote::upload_bytes(cx, &image::read_image_file(path)?)?, call)
}

pub unsafe fn unload(cx: &CallContext, call: cuModuleUnload) -> CudaResult {
    loading::unload(cx, call.module, call)
}

pub unsafe fn unload_library(cx: &CallContext, call: cuLibraryUnload) -> CudaResult {
    libraries::unload_copies(cx, call.library).and(loading::unload(cx, call.library, call))
}

pub unsafe fn get_kernel(cx: &CallContext, call: cuLibraryGetKernel) -> CudaResult {
    cx.call(call)?;
    libraries::register_kernels(cx, call.library, call.kernel.slice(1)?);
    Ok(())
}

pub unsafe fn enumerate_kernels(cx: &CallContext, call: cuLibraryEnumerateKernels) -> CudaResult {
    cx.call(call)?;
    let count = cx.query(|count| cuLibraryGetKernelCount { count, library: call.library })?;
    libraries::register_kernels(cx, call.library, call.kernels.slice(count.min(call.count) as usize)?);
    Ok(())
}

pub unsafe fn get_kernel_library(cx: &CallContext, call: cuKernelGetLibrary) -> CudaResult {
    dispatch::forward(cx, call)?;
    call.library.write(cx.workers.library_copies.get_original(call.library.read()?))
}

/// Looks up a variable of the module or library `owner` with the call that `make_call` builds, and registers its memory.
unsafe fn get_variable<C: Call>(
    cx: &CallContext,
    owner: Handle,
    (address, size): (Out<Address>, Out<usize>),
    make_call: impl FnOnce(Out<Address>, Out<usize>) -> C,
) -> CudaResult {
    let (mut start, mut len) = (0, 0);
    cx.call(make_call((&mut start).into(), (&mut len).into()))?;
    let is_registered = cx.worker.allocations.get(start).is_some() || cx.worker.regions.get(start).is_some();
    if !is_registered && len > 0 {
        if pointer::is_managed(cx, start) {
            libraries::bind_to_worker(cx, owner)?;
            managed::add_driver_region(cx, RegionKind::Variable(owner), start..start + len)?;
        } else {
            device_memory::register_allocation(cx, start, len, AllocationKind::Variable(owner))?;
        }
    }
    address.write_if_non_null(start);
    size.write_if_non_null(len);
    Ok(())
}

pub unsafe fn get_global(cx: &CallContext, call: cuModuleGetGlobal_v2) -> CudaResult {
    get_variable(cx, call.module, (call.address, call.size), |address, size| cuModuleGetGlobal_v2 {
        address,
        size,
        ..call
    })
}

pub unsafe fn get_library_global(cx: &CallContext, call: cuLibraryGetGlobal) -> CudaResult {
    get_variable(cx, call.library, (call.address, call.size), |address, size| cuLibraryGetGlobal {
        address,
        size,
        ..call
    })
}

pub unsafe fn get_library_managed(cx: &CallContext, call: cuLibraryGetManaged) -> CudaResult {
    get_variable(cx, call.library, (call.address, call.size), |address, size| cuLibraryGetManaged {
        address,
        size,
        ..call
    })
}
