//! Diagnostics that the driver delivers to listeners or writes to files.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use outboard_calls::{
    CStrPtr, InOut, Status,
    table::{
        cuDeviceRegisterAsyncNotification, cuGraphDebugDotPrint, cuLogsDumpToFile, cuLogsDumpToMemory,
        cuLogsRegisterCallback, outboardPrintGraph,
    },
};
use zerocopy::FromBytes;

use crate::{
    call::{call_context::CallContext, remote},
    error::CudaResult,
};

/// The documented maximum output of `cuLogsDumpToMemory`.
const MAX_LOG_BYTES: usize = 25_600;

/// Registers `listener`, and keeps the link's reader thread active so that events are delivered promptly.
fn register_listener(cx: &CallContext, listener: impl Fn(usize, &[u8]) + Send + Sync + 'static) -> usize {
    let reader_guard = cx.worker.session.keep_reader_active();
    cx.worker.listeners.register(move |argument, payload| {
        let _reader_guard = &reader_guard;
        listener(argument, payload);
    })
}

pub unsafe fn register_log_callback(cx: &CallContext, call: cuLogsRegisterCallback) -> CudaResult {
    let (function, user_data) = (call.function.ok_or(Status::INVALID_VALUE)?, call.data);
    let data = register_listener(cx, move |level, message| {
        function(user_data, level.try_into().unwrap_or(0), [message, b"\0"].concat().as_ptr(), message.len());
    });
    cx.call(cuLogsRegisterCallback { function: cx.worker.trampolines.log, data, ..call })
}

pub unsafe fn register_device_notification(cx: &CallContext, call: cuDeviceRegisterAsyncNotification) -> CudaResult {
    let (function, user_data) = (call.function.ok_or(Status::INVALID_VALUE)?, call.data);
    let data = register_listener(cx, move |handle, payload| {
        function(&FromBytes::read_from_bytes(payload).unwrap_or([0; 2]), user_data, handle);
    });
    cx.call(cuDeviceRegisterAsyncNotification { function: cx.worker.trampolines.notification, data, ..call })
}

unsafe fn write_file(path: CStrPtr, contents: &[u8]) -> CudaResult {
    std::fs::write(OsStr::from_bytes(path.read()?.to_bytes()), contents).map_err(|_| Status::OPERATING_SYSTEM)
}

pub unsafe fn dump_to_file(
    cx: &CallContext,
    cuLogsDumpToFile { iterator, path, flags }: cuLogsDumpToFile,
) -> CudaResult {
    let (mut text, mut size) = (vec![0u8; MAX_LOG_BYTES], MAX_LOG_BYTES);
    let buffer = InOut(text.as_mut_ptr().cast());
    cx.call(cuLogsDumpToMemory { iterator, buffer, size: (&mut size).into(), flags })?;
    write_file(path, &text[..size.min(MAX_LOG_BYTES)])
}

pub unsafe fn print_graph(
    cx: &CallContext,
    cuGraphDebugDotPrint { graph, path, flags }: cuGraphDebugDotPrint,
) -> CudaResult {
    let print_to_arena = |to, capacity| cx.query(|len| outboardPrintGraph { graph, flags, to, capacity, len });
    let buffer = cx.allocate_arena(print_to_arena(0, 0)?)?;
    let len = print_to_arena(buffer.address, buffer.len)?.min(buffer.len);
    write_file(path, &remote::read_array(cx, buffer.address, len)?)
}
