//! Table functions for modules, contexts, streams and the GPU's topology.

use std::sync::atomic::Ordering::Relaxed;

use outboard_calls::{
    Function, InOut, Out, Raw, Status, Stream, slot, sys,
    table::*,
    types::{Context, Device, Enum, Handle},
};

use crate::{
    api::{context, module},
    call::{call_context::CallContext, dispatch, remote},
    error::CudaResult,
    ffi::entry,
    loader::image,
    multi_worker::routing,
    rpc::request::Request,
};

pub const RUNTIME_TABLE: u128 = 0x6bd5fb6c_5bf4e74a_8987d939_12fd9df9;
pub const TOPOLOGY_TABLE: u128 = 0x1734dc26_800d4745_8726c0f1_e7dd8bca;

const FIRST_ARGUMENT: usize = slot!(outboardExportCall, first);
const SECOND_ARGUMENT: usize = slot!(outboardExportCall, second);

/// Builds a call of `slot` in the real driver's table `table_id`. The caller fills in the arguments.
unsafe fn build_slot_request<'a>(cx: &CallContext<'a>, table_id: u128, slot: usize) -> CudaResult<Request<'a>> {
    let (id_bytes, first, second, third) = (table_id.to_be_bytes(), Raw::NULL, Raw::NULL, Raw::NULL);
    cx.build_request(outboardExportCall { table: (&id_bytes).into(), slot, first, second, third })
}

/// For slots that have nothing to do or to report, such as whether a tool is attached.
pub extern "C" fn return_success() -> Status {
    Status::SUCCESS
}

/// Returns the primary context of `device` without retaining or activating it.
pub unsafe extern "C" fn get_primary_context(context: Out<Context>, device: Device) -> Status {
    entry::serve_table_function(|cx| {
        let cx = routing::route_call(cx, &mut cuDevicePrimaryCtxRetain { context, device })?;
        let mut request = build_slot_request(&cx, RUNTIME_TABLE, 2)?;
        request.frame.add_output(FIRST_ARGUMENT, context.0, 1)?;
        request.frame.set(SECOND_ARGUMENT, cx.workers.devices.to_local_ordinal(cx.worker.index, device));
        cx.wait(request)?;
        cx.worker.contexts.register(context.read()?, device, true);
        Ok(())
    })
}

/// Runtimes before CUDA 12 load code this way. The public calls reject the wrapper that `nvcc` puts around a fatbin.
pub unsafe extern "C" fn load_wrapped_module(module: Out<Handle>, wrapper: usize) -> Status {
    entry::serve_table_function(|cx| {
        let (uploaded, mut request) = (image::upload_image(cx, wrapper)?, build_slot_request(cx, RUNTIME_TABLE, 1)?);
        request.frame.add_output(FIRST_ARGUMENT, module.0, 1)?;
        request.frame.set(SECOND_ARGUMENT, uploaded.address);
        cx.wait(request)?;
        cx.worker.modules.insert_image(module.read()?, uploaded);
        Ok(())
    })
}

pub unsafe extern "C" fn load_fatbin(image: usize, module: Out<Handle>) -> Status {
    entry::serve_table_function(|cx| {
        module::load_data(cx, cuModuleLoadData { module, image }).inspect(|()| cx.reclaim_arenas())
    })
}

pub unsafe extern "C" fn get_current_context(context: Out<Context>) -> Status {
    entry::serve_table_function(|cx| context::get_current(cx, cuCtxGetCurrent { context }))
}

pub unsafe extern "C" fn check_context(_: Context, result: Out<u32>) -> Status {
    result.write(0).into()
}

pub unsafe extern "C" fn get_context_id(handle: Context, id: Out<u64>) -> Status {
    entry::serve_table_function(|cx| {
        let state = context::resolve_context(cx, handle)?;
        if state.id.load(Relaxed) == 0 {
            state.id.store(
                dispatch::query_cached(&cx.with_context(state), |id| cuCtxGetId { context: state.handle, id })?,
                Relaxed,
            );
        }
        id.write(state.id.load(Relaxed))
    })
}

/// Natively returns the driver's internal object for `stream`, which the caller only passes to [`get_stream_id`].
pub unsafe extern "C" fn get_internal_stream(
    _: Context,
    stream: Stream,
    internal: Out<Stream>,
    is_per_thread: u8,
) -> Status {
    let stream = if stream == Stream::DEFAULT && is_per_thread != 0 { Stream::PER_THREAD } else { stream };
    entry::serve_table_function(|cx| internal.write(cx.resolve_stream(stream)?))
}

pub unsafe extern "C" fn get_stream_id(_: Context, stream: Stream, id: Out<u64>) -> Status {
    entry::serve_table_function(|cx| {
        let mut call = cuStreamGetId { stream, id };
        dispatch::forward(&routing::route_call(cx, &mut call)?, call)
    })
}

/// Calls `visit` with each function of `module` and its name. Returns the number of functions, or 0 on failure.
pub unsafe extern "C" fn visit_functions(
    _: Context,
    module: Handle,
    visit: unsafe extern "C" fn(data: usize, function: Function, name: usize),
    data: usize,
) -> u32 {
    let mut count = 0;
    let status = entry::serve_table_function(|cx| {
        count = cx.query(|count| cuModuleGetFunctionCount { count, module })?;
        let mut functions = vec![Function::default(); count as usize];
        cx.call(cuModuleEnumerateFunctions { functions: InOut(functions.as_mut_ptr()), count, module })?;
        functions.into_iter().try_for_each(|function| {
            cx.call(cuFuncLoad { function })?;
            visit(data, function, remote::query_string(cx, |name| cuFuncGetName { name, function })?);
            Ok(())
        })
    });
    if status == Status::SUCCESS { count } else { 0 }
}

/// Returns two arrays with one byte for each pair of multiprocessors, which describe how the current GPU groups them.
pub unsafe extern "C" fn get_topology(first: Out<usize>, second: Out<usize>) -> Status {
    entry::serve_table_function(|cx| {
        let (mut remote_arrays, slots) = ([0usize; 2], [FIRST_ARGUMENT, SECOND_ARGUMENT]);
        let mut request = build_slot_request(cx, TOPOLOGY_TABLE, 4)?;
        for (slot, remote_array) in slots.into_iter().zip(&mut remote_arrays) {
            request.frame.add_output(slot, remote_array, 1)?;
        }
        cx.wait(request)?;
        let device = cx.require_context()?.device();
        let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as Enum;
        let multiprocessor_count =
            dispatch::query_cached(cx, |value| cuDeviceGetAttribute { value, attribute, device })?;
        let len = multiprocessor_count.unsigned_abs().div_ceil(2) as usize;
        for (output, remote_array) in [first, second].into_iter().zip(remote_arrays) {
            output.write(libc::calloc(len, 1) as usize)?;
            remote::read_bytes(cx, remote_array, output.read()? as _, len)?;
        }
        let mut request = build_slot_request(cx, TOPOLOGY_TABLE, 13)?;
        slots.into_iter().zip(remote_arrays).for_each(|(slot, remote_array)| request.frame.set(slot, remote_array));
        // The return value of the driver's free function has no known meaning.
        let _ = cx.wait(request);
        Ok(())
    })
}

pub unsafe extern "C" fn free_topology(first: *mut libc::c_void, second: *mut libc::c_void) -> Status {
    libc::free(first);
    libc::free(second);
    Status::SUCCESS
}
