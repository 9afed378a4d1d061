//! Hooks that restrict CUDA IPC handles to the tenant that created them.

use outboard_calls::{
    Call,
    table::{prelude::*, *},
};

use super::hook_table::HookTable;
use crate::{
    driver,
    error::CudaResult,
    services::{Services, ipc_imports::ExportedAllocation},
};

/// # Safety
/// The pointers in `call` are valid, and `handle` is its output.
unsafe fn export_handle(services: &Services, call: impl Call, handle: Out<IpcHandle>) -> CudaResult {
    // SAFETY: guaranteed by the caller.
    unsafe {
        driver::call(call)?;
        handle.write(services.tenant.mask_ipc_handle(handle.read()?))
    }
}

pub fn register_hooks(hooks: &mut HookTable) {
    // SAFETY: see `HookTable` for the pointers that a hook receives.
    unsafe {
        hooks.intercept(|services, call: cuIpcGetMemHandle| export_handle(services, call, call.handle));
        hooks.intercept(|services, call: cuIpcGetEventHandle| export_handle(services, call, call.handle));
        hooks.intercept(|services, call: cuIpcOpenMemHandle_v2| {
            let handle = services.tenant.mask_ipc_handle(call.handle);
            match ExportedAllocation::from_handle(handle) {
                Some(_) if call.address.0.is_null() => Err(Status::INVALID_VALUE),
                Some(allocation) => {
                    call.address.write(services.ipc_imports.open(allocation, &services.broker, &services.quota)?)
                }
                None => driver::call(cuIpcOpenMemHandle_v2 { handle, ..call }),
            }
        });
        hooks.intercept(|services, call: cuIpcCloseMemHandle| {
            services.ipc_imports.close(call.address, &services.quota).unwrap_or_else(|| driver::call(call))
        });
        hooks.intercept(|services, call: cuIpcOpenEventHandle| {
            driver::call(cuIpcOpenEventHandle { handle: services.tenant.mask_ipc_handle(call.handle), ..call })
        });
    }
}
