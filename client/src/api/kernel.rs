//! Kernel attributes and names.

use outboard_calls::{
    Call, Function, sys,
    table::*,
    types::{Device, Enum},
};

use crate::{
    call::{call_context::CallContext, dispatch, kernel_info, remote},
    error::CudaResult,
    rpc::reply_cache::CacheScope,
    state::kernels::AttributeKey,
};

/// Attribute ids for the settings that have calls of their own. They are not values of `CUfunction_attribute`.
const CACHE_CONFIG: Enum = Enum::MAX;
const SHARED_MEMORY_CONFIG: Enum = Enum::MAX - 1;

/// Makes `call`, which sets `attribute` of `function` on `device` to `value`, unless it already has that value.
unsafe fn set_if_changed<C: Call>(
    cx: &CallContext,
    call: C,
    function: Function,
    (attribute, device): (Enum, Device),
    value: i64,
) -> CudaResult {
    let (worker, request) = (cx.worker, cx.build_request(call)?);
    let key = AttributeKey { function, call_id: C::INFO.id, attribute, device };
    if cx.can_skip_validation(&request) && worker.kernels.has_attribute_value(&key, value) {
        return Ok(());
    }
    let set_in_driver = || cx.wait(request.with_full_ordering());
    let Ok(family) = kernel_info::get_kernel(cx, function).map(|kernel| kernel.family) else {
        // The handle is probably invalid. If the driver accepts it, any kernel may have changed.
        return set_in_driver().inspect(|()| worker.invalidate_kernels());
    };
    for changed in worker.kernels.change_attribute(family, key, value, set_in_driver)? {
        worker.reply_cache.invalidate(CacheScope::Function(changed));
    }
    Ok(())
}

/// A `CUkernel` that is passed as a `CUfunction` means its function on this device.
fn get_current_device(cx: &CallContext) -> Device {
    cx.context().map_or(0, |context| context.device())
}

pub unsafe fn set_function_attribute(cx: &CallContext, call: cuFuncSetAttribute) -> CudaResult {
    set_if_changed(cx, call, call.function, (call.attribute, get_current_device(cx)), call.value.into())
}

pub unsafe fn set_function_cache_config(cx: &CallContext, call: cuFuncSetCacheConfig) -> CudaResult {
    set_if_changed(cx, call, call.function, (CACHE_CONFIG, get_current_device(cx)), call.config.into())
}

pub unsafe fn set_function_shared_config(cx: &CallContext, call: cuFuncSetSharedMemConfig) -> CudaResult {
    set_if_changed(cx, call, call.function, (SHARED_MEMORY_CONFIG, get_current_device(cx)), call.config.into())
}

pub unsafe fn set_kernel_attribute(cx: &CallContext, call: cuKernelSetAttribute) -> CudaResult {
    set_if_changed(cx, call, call.kernel, (call.attribute, call.device), call.value.into())
}

pub unsafe fn set_kernel_cache_config(cx: &CallContext, call: cuKernelSetCacheConfig) -> CudaResult {
    set_if_changed(cx, call, call.kernel, (CACHE_CONFIG, call.device), call.config.into())
}

/// Libraries query one attribute after another, so the first query fetches them all.
unsafe fn get_attribute<C: Call>(cx: &CallContext, attribute: Enum, make_call: impl Fn(Enum) -> C) -> CudaResult {
    let all_attributes = 0..sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX as Enum;
    let list_related = || all_attributes.filter_map(|other| cx.build_request(make_call(other)).ok()).collect();
    dispatch::wait_cached_with_prefetch(cx, cx.build_request(make_call(attribute))?, list_related)
}

pub unsafe fn get_function_attribute(cx: &CallContext, call: cuFuncGetAttribute) -> CudaResult {
    get_attribute(cx, call.attribute, |attribute| cuFuncGetAttribute { attribute, ..call })
}

pub unsafe fn get_kernel_attribute(cx: &CallContext, call: cuKernelGetAttribute) -> CudaResult {
    get_attribute(cx, call.attribute, |attribute| cuKernelGetAttribute { attribute, ..call })
}

pub unsafe fn get_function_name(cx: &CallContext, call: cuFuncGetName) -> CudaResult {
    call.name.write(remote::query_string(cx, |name| cuFuncGetName { name, ..call })?)
}

pub unsafe fn get_kernel_name(cx: &CallContext, call: cuKernelGetName) -> CudaResult {
    call.name.write(remote::query_string(cx, |name| cuKernelGetName { name, ..call })?)
}
