//! Hooks for the calls that allocate memory or report its size. Each names its minimum size and its rollback.

use std::mem::MaybeUninit;

use outboard_calls::{
    Call,
    table::{prelude::*, *},
};

use super::hook_table::HookTable;
use crate::{
    driver,
    error::CudaResult,
    services::{
        Services,
        quota::{
            Quota, pools,
            sizes::{ArrayDescriptor, BLOCK_BYTES, round_allocation_size},
        },
    },
};

pub fn register_hooks(hooks: &mut HookTable) {
    register_linear_memory_hooks(hooks);
    register_array_hooks(hooks);
    register_context_hooks(hooks);
    register_code_hooks(hooks);
    register_virtual_memory_hooks(hooks);
    register_pool_hooks(hooks);
    register_graph_hooks(hooks);
}

/// Returns the device in a `CUmemLocation`, or `None` for host memory.
///
/// # Safety
/// `location` is readable. Its type field may hold a value that cudarc's enum lacks.
unsafe fn read_device(location: *const sys::CUmemLocation) -> Option<Device> {
    // SAFETY: guaranteed by the caller.
    let Location { kind, id } = unsafe { location.cast::<Location>().read_unaligned() };
    (kind <= sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as Enum).then_some(id)
}

/// Charges `bytes` of host memory, in place of any earlier charge for the pool or allocation `handle`.
fn charge_host_memory(services: &Services, handle: Handle, bytes: usize) -> CudaResult {
    release_host_memory(services, handle);
    services.quota.pinned.pin_with_quota(driver::get_current_device().unwrap_or(0), handle, bytes, false, || Ok(()))
}

fn release_host_memory(services: &Services, handle: Handle) {
    services.quota.pinned.release_ranges(handle..handle + 1);
}

/// # Safety
/// The pointers in `call` are valid.
unsafe fn create_host_allocation(services: &Services, call: cuMemCreate) -> CudaResult {
    // The charge precedes the allocation, so at first its key is the address of the output.
    let (provisional_key, pinned) = (call.handle.0 as usize, &services.quota.pinned);
    charge_host_memory(services, provisional_key, call.size)?;
    // SAFETY: guaranteed by the caller.
    let handle = unsafe { driver::call(call).and_then(|()| call.handle.read()) };
    let handle = handle.inspect_err(|_| release_host_memory(services, provisional_key))?;
    pinned.move_charge(provisional_key, handle);
    services.quota.host_allocations.insert(handle);
    Ok(())
}

/// # Safety
/// The pointers in `call` are valid.
unsafe fn allocate_from_host_pool(services: &Services, call: cuMemAllocFromPoolAsync) -> CudaResult {
    let get_bytes =
        |get: fn(Handle) -> u64| usize::try_from(driver::with_relaxed_capture(|| get(call.pool))).unwrap_or(usize::MAX);
    let missing_bytes = call.size.saturating_sub(get_bytes(pools::get_unused_bytes));
    let result =
        charge_host_memory(services, call.pool, get_bytes(pools::get_reserved_bytes).saturating_add(missing_bytes));
    // SAFETY: guaranteed by the caller.
    let result = result.and_then(|()| unsafe { driver::call(call) });
    let _ = charge_host_memory(services, call.pool, get_bytes(pools::get_reserved_bytes));
    result
}

/// Runs `call`, which allocates at least `min_bytes` on the current device, and `build_rollback`'s call on the handle
/// in `output` if the limit is exceeded.
///
/// # Safety
/// The pointers in `call` are valid, and `output` is one of them.
unsafe fn allocate<R: Call>(
    services: &Services,
    call: impl Call,
    min_bytes: u64,
    output: Out<usize>,
    build_rollback: impl FnOnce(usize) -> R,
) -> CudaResult {
    // SAFETY: guaranteed by the caller. A rollback takes only the handle.
    unsafe {
        let roll_back = || driver::call(build_rollback(output.read()?));
        services.quota.limiter.run_on_current_device(|| min_bytes, || driver::call(call), roll_back)
    }
}

/// Measuring takes a hundred times as long as an allocation that shares a block, so that is recognized afterwards.
///
/// # Safety
/// The pointer in `call` is valid.
unsafe fn allocate_linear(services: &Services, call: cuMemAlloc_v2) -> CudaResult {
    let Quota { limiter, small_allocations, .. } = &services.quota;
    let (bytes, free) = (round_allocation_size(call.size), |address| cuMemFree_v2 { address });
    // SAFETY: guaranteed by the caller.
    unsafe {
        if bytes < BLOCK_BYTES && limiter.has_any_limit() {
            let address = driver::call(call).and_then(|()| call.address.read())?;
            let fits = || driver::get_current_device().is_ok_and(|device| limiter.is_within_limits(device));
            if small_allocations.insert(address) || fits() {
                return Ok(());
            }
            small_allocations.remove(address);
            driver::with_relaxed_capture(|| driver::call(free(address)))?;
        }
        allocate(services, call, bytes, call.address, free)
    }
}

fn register_linear_memory_hooks(hooks: &mut HookTable) {
    let to_size = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
    let free = |address| cuMemFree_v2 { address };
    // SAFETY: see `HookTable` for the pointers that a hook receives.
    unsafe {
        hooks.intercept(|services, call| allocate_linear(services, call));
        hooks.intercept(move |services, call: cuMemAllocPitch_v2| {
            allocate(services, call, round_allocation_size(call.width.saturating_mul(call.height)), call.address, free)
        });
        hooks.intercept(|services, call: cuMemAllocManaged| services.quota.managed.allocate(call));
        hooks.intercept(|services, call: cuMemFree_v2| {
            services.quota.managed.release(call.address);
            services.quota.small_allocations.remove(call.address);
            driver::call(call)
        });
        hooks.intercept(|services, call: cuMemHostUnregister| {
            driver::call(call).inspect(|()| services.quota.pinned.release_ranges(call.address..call.address + 1))
        });
        hooks.intercept(move |services, call: cuDeviceTotalMem_v2| {
            driver::call(call)?;
            let limit = services.quota.limiter.get_limit(call.device);
            limit.map_or(Ok(()), |limit| call.bytes.write(call.bytes.read()?.min(to_size(limit))))
        });
        hooks.intercept(move |services, call: cuMemGetInfo_v2| {
            driver::call(call)?;
            if let Some(usage) = services.quota.limiter.measure_usage(driver::get_current_device()?)? {
                for (output, max_bytes) in [(call.free, usage.free_bytes()), (call.total, usage.limit_bytes)] {
                    output.write_if_non_null(output.read().unwrap_or(0).min(to_size(max_bytes)));
                }
            }
            Ok(())
        });
    }
}

fn register_array_hooks(hooks: &mut HookTable) {
    let destroy = |array| cuArrayDestroy { array };
    // SAFETY: see `HookTable` for the pointers that a hook receives. Descriptors are read as integers.
    unsafe {
        let get_min_bytes = |descriptor: In<sys::CUDA_ARRAY3D_DESCRIPTOR>| {
            In(descriptor.0.cast()).read().map_or(0, ArrayDescriptor::compute_min_bytes)
        };
        hooks.intercept(move |services, call: cuArrayCreate_v2| {
            let [width, height] = In(call.shape.0.cast::<[usize; 2]>()).read()?;
            let [.., format, channel_count] = In(call.shape.0.cast::<[u32; 6]>()).read()?;
            let descriptor = ArrayDescriptor { extent: [width, height, 0], format, channel_count, flags: 0 };
            allocate(services, call, descriptor.compute_min_bytes(), call.array, destroy)
        });
        hooks.intercept(move |services, call: cuArray3DCreate_v2| {
            allocate(services, call, get_min_bytes(call.shape), call.array, destroy)
        });
        hooks.intercept(move |services, call: cuMipmappedArrayCreate| {
            allocate(services, call, get_min_bytes(call.shape), call.array, |array| cuMipmappedArrayDestroy { array })
        });
    }
}

/// Intercepts the call `C`, which creates a context. `get_arguments` returns its device and its output.
fn intercept_context_creation<C: Call + 'static>(
    hooks: &mut HookTable,
    get_arguments: fn(C) -> (Device, Out<Context>),
) {
    // SAFETY: see `HookTable` for the pointers that a hook receives.
    hooks.intercept(move |services, call: C| unsafe {
        let (device, context) = get_arguments(call);
        let destroy = || driver::call(cuCtxDestroy_v2 { context: context.read()? });
        services.quota.limiter.create_context(device, || driver::call(call), destroy)
    });
}

fn register_context_hooks(hooks: &mut HookTable) {
    intercept_context_creation(hooks, |call: cuCtxCreate_v2| (call.device, call.context));
    intercept_context_creation(hooks, |call: cuCtxCreate_v3| (call.device, call.context));
    intercept_context_creation(hooks, |call: cuCtxCreate_v4| (call.device, call.context));
    hooks.intercept_with_header(|services, header, call: cuCtxSetLimit| {
        services.quota.kernels.set_context_limit(header.context, call.limit, call.value)
    });
    // SAFETY: see `HookTable` for the pointers that a hook receives.
    unsafe {
        hooks.intercept(|services, call: cuGreenCtxCreate| {
            let destroy = || driver::call(cuGreenCtxDestroy { green: call.green.read()? });
            services.quota.limiter.create_context(call.device, || driver::call(call), destroy)
        });
        hooks.intercept(|services, call: cuDevicePrimaryCtxRetain| {
            let release = || driver::call(cuDevicePrimaryCtxRelease_v2 { device: call.device });
            services.quota.limiter.create_context(call.device, || driver::call(call), release)
        });
    }
}

/// Intercepts the call `C`, which may make the driver load code lazily.
fn intercept_lazy_load<C: Call>(hooks: &mut HookTable) {
    hooks.intercept(|services, call: C| {
        // SAFETY: see `HookTable` for the pointers that a hook receives.
        unsafe { driver::call(call) }?;
        services.quota.kernels.check_after_lazy_load()
    });
}

fn register_code_hooks(hooks: &mut HookTable) {
    let unload = |module| cuModuleUnload { module };
    // SAFETY: see `HookTable` for the pointers that a hook receives.
    unsafe {
        hooks.intercept(move |services, call: cuModuleLoadData| allocate(services, call, 0, call.module, unload));
        hooks.intercept(move |services, call: cuModuleLoadDataEx| allocate(services, call, 0, call.module, unload));
        hooks.intercept(|services, call: cuLibraryLoadData| {
            allocate(services, call, 0, call.library, |library| cuLibraryUnload { library })
        });
    }
    intercept_lazy_load::<cuFuncLoad>(hooks);
    intercept_lazy_load::<cuKernelGetFunction>(hooks);
    intercept_lazy_load::<cuLibraryGetGlobal>(hooks);
    intercept_lazy_load::<cuLibraryGetManaged>(hooks);
    intercept_lazy_load::<cuLibraryGetModule>(hooks);
    intercept_lazy_load::<cuModuleGetFunction>(hooks);
    intercept_lazy_load::<cuModuleGetGlobal_v2>(hooks);
}

fn register_virtual_memory_hooks(hooks: &mut HookTable) {
    // SAFETY: see `HookTable` for the pointers that a hook receives. Properties are read as integers.
    unsafe {
        hooks.intercept(|services, call: cuMemCreate| {
            if call.properties.0.is_null() {
                return Err(Status::INVALID_VALUE);
            }
            let Some(device) = read_device(&raw const (*call.properties.0).location) else {
                return create_host_allocation(services, call);
            };
            let release = || driver::call(cuMemRelease { handle: call.handle.read()? });
            services.quota.limiter.run_with_quota(device, || call.size as u64, || driver::call(call), release)
        });
        hooks.intercept(|services, call: cuMemImportFromShareableHandle| {
            driver::call(call)?;
            let (handle, mut buffer) = (call.handle.read()?, MaybeUninit::zeroed());
            let properties = Out(buffer.as_mut_ptr());
            if driver::call(cuMemGetAllocationPropertiesFromHandle { properties, handle }).is_ok()
                && let Some(device) = read_device(&raw const (*properties.0).location)
            {
                services.quota.imports.add_handle(handle, device);
            }
            Ok(())
        });
        hooks.intercept(|services, call: cuMemRelease| {
            services.quota.imports.remove_handle(call.handle);
            services
                .quota
                .host_allocations
                .release(call.handle)
                .into_iter()
                .for_each(|handle| release_host_memory(services, handle));
            driver::call(call)
        });
        hooks.intercept(|services, call: cuMemRetainAllocationHandle| {
            driver::call(call)?;
            services.quota.host_allocations.add_use(call.handle.read()?, None);
            Ok(())
        });
        hooks.intercept(|services, call: cuMemMap| {
            driver::call(call)?;
            services.quota.imports.add_mapping(call.handle, call.address, call.size);
            services.quota.host_allocations.add_use(call.handle, Some(call.address));
            Ok(())
        });
        hooks.intercept(|services, call: cuMemUnmap| {
            driver::call(call)?;
            let addresses = call.address..call.address + call.size;
            services.quota.imports.remove_mappings(addresses.clone());
            services
                .quota
                .host_allocations
                .unmap(addresses)
                .into_iter()
                .for_each(|handle| release_host_memory(services, handle));
            Ok(())
        });
    }
}

fn register_pool_hooks(hooks: &mut HookTable) {
    // SAFETY: see `HookTable` for the pointers that a hook receives. Properties are read as integers.
    unsafe {
        // A pool can release the memory only after the stream has executed the free.
        let free = |address: Out<Address>, stream| {
            let result = driver::call(cuMemFreeAsync { address: address.read()?, stream });
            result.and(driver::call(cuStreamSynchronize { stream }))
        };
        hooks.intercept(move |services, call @ cuMemAllocAsync { address, size, stream }| {
            services.quota.limiter.allocate_async(None, size, stream, || driver::call(call), || free(address, stream))
        });
        hooks.intercept(move |services, call @ cuMemAllocFromPoolAsync { address, size, pool, stream }| {
            let limiter = &services.quota.limiter;
            if limiter.has_any_limit() && limiter.pools.find_device(pool, services.tenant.accounts.len()).is_none() {
                return allocate_from_host_pool(services, call);
            }
            limiter.allocate_async(Some(pool), size, stream, || driver::call(call), || free(address, stream))
        });
        hooks.intercept(|services, call: cuMemPoolCreate| {
            driver::call(call)?;
            if let Some(device) = read_device(&raw const (*call.properties.0).location) {
                services.quota.limiter.pools.insert(call.pool.read()?, device);
            }
            Ok(())
        });
        hooks.intercept(|services, call: cuMemPoolDestroy| {
            services.quota.limiter.pools.remove(call.pool);
            release_host_memory(services, call.pool);
            driver::call(call)
        });
    }
}

/// # Safety
/// The pointers in `call` are valid, and `exec` is its output.
unsafe fn instantiate_graph(services: &Services, call: impl Call, graph: Handle, exec: Out<Handle>) -> CudaResult {
    // SAFETY: guaranteed by the caller.
    unsafe {
        allocate(services, call, 0, exec, |exec| cuGraphExecDestroy { exec })?;
        services.quota.graphs.add_exec(exec.read()?, graph);
    }
    Ok(())
}

fn register_graph_hooks(hooks: &mut HookTable) {
    // SAFETY: see `HookTable` for the pointers that a hook receives.
    unsafe {
        hooks.intercept(|services, call: cuGraphInstantiate_v2| {
            instantiate_graph(services, call, call.graph, call.exec)
        });
        hooks.intercept(|services, call: cuGraphInstantiateWithFlags| {
            instantiate_graph(services, call, call.graph, call.exec)
        });
        hooks.intercept(|services, call: cuGraphInstantiateWithParams| {
            instantiate_graph(services, call, call.graph, call.exec)
        });
        hooks.intercept(|services, call: cuGraphUpload| {
            services.quota.graphs.upload_with_quota(call.exec, call.stream).unwrap_or_else(|| driver::call(call))
        });
        hooks.intercept(|services, call: cuGraphExecDestroy| {
            services.quota.graphs.remove_exec(call.exec);
            driver::call(call)
        });
    }
}
