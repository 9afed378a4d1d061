//! Device memory that processes share.

use std::os::fd::{IntoRawFd, RawFd};

use outboard_calls::{
    Call, Out, Raw, Status, slot, sys,
    table::*,
    types::{Address, Enum},
};
use outboard_protocol::Secret;

use crate::{
    api::{device_memory, managed, pointer},
    call::call_context::CallContext,
    error::CudaResult,
    memory::{exported_fds, regions::RegionKind},
    state::allocations::AllocationKind,
};

pub const HANDLE_TYPE_FD: Enum = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR.0;
const HANDLE_TYPE_FABRIC: Enum = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC.0;

fn validate_handle_type(cx: &CallContext, handle_type: Enum) -> CudaResult {
    match handle_type {
        HANDLE_TYPE_FD => Ok(()),
        HANDLE_TYPE_FABRIC => {
            Err(cx.report_unsupported("sharing memory by fabric handle", "use a file descriptor instead"))
        }
        _ => Err(Status::INVALID_VALUE),
    }
}

/// Makes `call`, whose argument at `slot` receives a file descriptor, and writes a proxy for that to `output`.
unsafe fn export_fd(cx: &CallContext, call: impl Call, slot: usize, output: Raw<u8>, handle_type: Enum) -> CudaResult {
    validate_handle_type(cx, handle_type).and(output.slice(1))?;
    let (key, mut remote_fd, mut request) = (*Secret::random().as_bytes(), -1, cx.build_request(call)?);
    request.frame.add_output(slot, &mut remote_fd, 1)?;
    cx.wait(request)?;
    cx.call(outboardExportFd { key: (&key).into(), file: remote_fd })?;
    let session = cx.worker.session;
    let proxy =
        cx.worker.exported_fds.create_proxy(key, move |key| _ = session.call(outboardRevokeFd { key: key.into() }));
    Out(output.0.cast()).write(proxy.map_err(|_| Status::OPERATING_SYSTEM)?.into_raw_fd())
}

/// Makes the call that `make_call` builds for the worker's duplicate of the descriptor behind `proxy`.
unsafe fn import_fd<C: Call>(
    cx: &CallContext,
    proxy: usize,
    handle_type: Enum,
    make_call: impl FnOnce(usize) -> C,
) -> CudaResult {
    validate_handle_type(cx, handle_type)?;
    let key = RawFd::try_from(proxy).ok().and_then(exported_fds::peek_key).ok_or(Status::UNKNOWN)?;
    let remote_fd = cx.query(|file| outboardImportFd { key: (&key).into(), file })?;
    cx.call(make_call(remote_fd.unsigned_abs() as usize)).and(cx.call(outboardCloseFd { file: remote_fd }))
}

pub unsafe fn export_memory(cx: &CallContext, call: cuMemExportToShareableHandle) -> CudaResult {
    export_fd(cx, call, slot!(cuMemExportToShareableHandle, shared), call.shared, call.kind)
}

pub unsafe fn export_pool(cx: &CallContext, call: cuMemPoolExportToShareableHandle) -> CudaResult {
    export_fd(cx, call, slot!(cuMemPoolExportToShareableHandle, shared), call.shared, call.kind)
}

pub unsafe fn import_memory(cx: &CallContext, call: cuMemImportFromShareableHandle) -> CudaResult {
    import_fd(cx, call.shared, call.kind, |shared| cuMemImportFromShareableHandle { shared, ..call })
}

pub unsafe fn import_pool(cx: &CallContext, call: cuMemPoolImportFromShareableHandle) -> CudaResult {
    import_fd(cx, call.shared, call.kind, |shared| cuMemPoolImportFromShareableHandle { shared, ..call })
}

/// Makes `call`, which writes an `address` in another process's allocation, and registers that allocation.
unsafe fn import_allocation(cx: &CallContext, call: impl Call, address: Out<Address>) -> CudaResult {
    cx.call(call)?;
    let (address, mut base, mut size) = (address.read()?, 0, 0);
    // `cuMemGetAddressRange` does not find host memory.
    if let Some(addresses) = pointer::find_host_allocation(cx, address) {
        return managed::add_driver_region(cx, RegionKind::DriverHost, addresses);
    }
    if cx.context().is_some() {
        cx.call(cuMemGetAddressRange_v2 { base: (&mut base).into(), size: (&mut size).into(), address })?;
    } else {
        // A pool's allocation can be imported without a context.
        (base, size) = (address, pointer::query_allocation_size(cx, address)?);
    }
    device_memory::register_allocation(cx, base, size, AllocationKind::Plain)
}

pub unsafe fn import_pointer(cx: &CallContext, call: cuMemPoolImportPointer) -> CudaResult {
    import_allocation(cx, call, call.address)
}

pub unsafe fn open_memory_handle(cx: &CallContext, call: cuIpcOpenMemHandle_v2) -> CudaResult {
    import_allocation(cx, call, call.address)
}

pub unsafe fn close_memory_handle(cx: &CallContext, call: cuIpcCloseMemHandle) -> CudaResult {
    device_memory::unregister_allocation(cx, call.address);
    cx.call(call)
}
