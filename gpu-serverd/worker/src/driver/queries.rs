//! Safe wrappers for the driver calls that several services make.

use outboard_calls::table::{prelude::*, *};

use super::library::{call, query};
use crate::error::CudaResult;

pub fn get_current_context() -> CudaResult<Context> {
    // SAFETY: `context` is the only pointer.
    unsafe { query(|context| cuCtxGetCurrent { context }) }
}

pub fn set_current_context(context: Context) -> CudaResult {
    // SAFETY: the call takes no pointers.
    unsafe { call(cuCtxSetCurrent { context }) }
}

pub fn get_current_device() -> CudaResult<Device> {
    // SAFETY: `device` is the only pointer.
    unsafe { query(|device| cuCtxGetDevice { device }) }
}

/// Returns the free bytes of the current context's device.
pub fn get_free_memory() -> CudaResult<usize> {
    let mut total = 0;
    // SAFETY: the other pointer refers to a local.
    with_relaxed_capture(|| unsafe { query(|free| cuMemGetInfo_v2 { free, total: (&mut total).into() }) })
}

pub fn get_stream_device(stream: Stream) -> CudaResult<Device> {
    // Drivers before CUDA 12.8 lack this call. A stream almost always belongs to the current context.
    // SAFETY: `device` is the only pointer.
    unsafe { query(|device| cuStreamGetDevice { stream, device }) }.or_else(|_| get_current_device())
}

pub fn get_device_attribute(device: Device, attribute: sys::CUdevice_attribute) -> CudaResult<i32> {
    // SAFETY: `value` is the only pointer.
    unsafe { query(|value| cuDeviceGetAttribute { value, attribute: attribute as Enum, device }) }
}

pub fn get_function_attribute(function: Function, attribute: Enum) -> CudaResult<i32> {
    // SAFETY: `value` is the only pointer.
    unsafe { query(|value| cuFuncGetAttribute { value, attribute, function }) }
}

pub fn get_kernel_attribute(kernel: Function, attribute: Enum, device: Device) -> CudaResult<i32> {
    // SAFETY: `value` is the only pointer.
    unsafe { query(|value| cuKernelGetAttribute { value, attribute, kernel, device }) }
}

/// Whether work submitted to `stream` would execute on the GPU, and not be captured or fail.
pub fn is_stream_executing(stream: Stream) -> bool {
    // SAFETY: `state` is the only pointer.
    let state = unsafe { query(|state| cuStreamIsCapturing { stream, state }) };
    state == Ok(sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as Enum)
}

/// Sets the calling thread's stream capture mode, and returns the previous mode.
pub fn exchange_capture_mode(mut mode: Enum) -> Enum {
    // SAFETY: the pointer refers to a local.
    let _ = unsafe { call(cuThreadExchangeStreamCaptureMode { mode: (&mut mode).into() }) };
    mode
}

/// Runs the worker's own driver calls in relaxed capture mode, so that they cannot invalidate a client's capture.
pub fn with_relaxed_capture<T>(run: impl FnOnce() -> T) -> T {
    let previous_mode = exchange_capture_mode(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as Enum);
    let result = run();
    exchange_capture_mode(previous_mode);
    result
}

/// Runs `run` with `context` current.
pub fn with_context<T>(context: Context, run: impl FnOnce() -> CudaResult<T>) -> CudaResult<T> {
    // SAFETY: the call takes no pointers.
    unsafe { call(cuCtxPushCurrent_v2 { context }) }?;
    let result = run();
    // SAFETY: `context` is the only pointer.
    let _ = unsafe { query(|context| cuCtxPopCurrent_v2 { context }) };
    result
}

/// Creates an event without timing in the current context.
pub fn create_event() -> CudaResult<Event> {
    let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
    // SAFETY: `created` is the only pointer.
    unsafe { query(|created| cuEventCreate { created, flags }) }
}

pub fn query_event(event: Event) -> CudaResult {
    // SAFETY: the call takes no pointers.
    unsafe { call(cuEventQuery { event }) }
}

pub fn destroy_event(event: Event) {
    // SAFETY: the call takes no pointers.
    let _ = unsafe { call(cuEventDestroy_v2 { event }) };
}

pub fn synchronize_stream(stream: Stream) -> CudaResult {
    // SAFETY: the call takes no pointers.
    unsafe { call(cuStreamSynchronize { stream }) }
}

pub fn synchronize_context() -> CudaResult {
    // SAFETY: the call takes no pointers.
    unsafe { call(cuCtxSynchronize {}) }
}
