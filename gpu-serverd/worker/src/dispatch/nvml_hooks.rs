//! Hooks that answer NVML calls from the tenant's [`NvmlView`].

use outboard_calls::{
    Call,
    nvml_list::{NVML_INVALID_ARGUMENT, write_nvml_list, write_nvml_output},
    table::{prelude::*, *},
};

use super::hook_table::HookTable;
use crate::{driver, error::CudaResult, services::nvml_view::NvmlView};

const NVML_NOT_SUPPORTED: Status = Status(nvml_sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED.cast_signed());
const NVML_NOT_FOUND: Status = Status(nvml_sys::nvmlReturn_enum_NVML_ERROR_NOT_FOUND.cast_signed());
const MAX_LISTED_DEVICES: u32 = 64;

/// Runs a call that looks up a device, and fails unless the device belongs to the tenant.
///
/// # Safety
/// The pointers in `call` are valid, and `device` is its output.
unsafe fn find_device(view: &NvmlView, call: impl Call, device: *mut Handle) -> CudaResult {
    // SAFETY: guaranteed by the caller.
    unsafe {
        driver::call(call)?;
        if view.find_index(device.read_unaligned()).is_none() {
            device.write_unaligned(0);
            return Err(NVML_NOT_FOUND);
        }
    }
    Ok(())
}

/// Runs a call that lists devices, and returns only the tenant's. A `count` of 0 requests only their number.
///
/// # Safety
/// As for [`write_nvml_list`]. `build_call` returns a call whose only pointers are the count and list that it receives.
unsafe fn list_devices<C: Call>(
    view: &NvmlView,
    count: InOut<u32>,
    list: InOut<Handle>,
    build_call: impl Fn(InOut<u32>, InOut<Handle>) -> C,
) -> CudaResult {
    let (mut devices, mut length) = (vec![0; MAX_LISTED_DEVICES as usize], MAX_LISTED_DEVICES);
    // SAFETY: `devices` has `length` elements. The caller guarantees the rest.
    unsafe {
        driver::call(build_call((&mut length).into(), InOut(devices.as_mut_ptr())))?;
        devices.truncate(length as usize);
        devices.retain(|&device| view.find_index(device).is_some());
        let is_count_query = count.read() == Ok(0);
        write_nvml_list(count, list, &devices).or_else(|status| if is_count_query { Ok(()) } else { Err(status) })
    }
}

pub fn register_hooks(hooks: &mut HookTable) {
    register_device_hooks(hooks);
    register_memory_hooks(hooks);
    register_process_hooks(hooks);
}

fn register_device_hooks(hooks: &mut HookTable) {
    let to_u32 = |value: usize| u32::try_from(value).unwrap_or(u32::MAX);
    // SAFETY: see `HookTable` for the pointers that a hook receives.
    unsafe {
        hooks.intercept(move |services, call: nvmlDeviceGetCount_v2| {
            driver::call(call)?;
            write_nvml_output(call.count.0, to_u32(services.nvml_view.device_count()))
        });
        hooks.intercept(move |services, call: nvmlDeviceGetIndex| {
            write_nvml_output(
                call.index.0,
                to_u32(services.nvml_view.find_index(call.device).ok_or(NVML_INVALID_ARGUMENT)?),
            )
        });
        hooks.intercept(|services, call: nvmlDeviceGetHandleByIndex_v2| {
            write_nvml_output(call.device.0, services.nvml_view.get_device(call.index as usize)?.0)
        });
        hooks.intercept(|services, call: nvmlDeviceGetHandleByUUID| {
            find_device(&services.nvml_view, call, call.device.0)
        });
        hooks.intercept(|services, call: nvmlDeviceGetHandleByPciBusId_v2| {
            find_device(&services.nvml_view, call, call.device.0)
        });
        hooks.intercept(|services, call: nvmlDeviceGetHandleBySerial| {
            find_device(&services.nvml_view, call, call.device.0)
        });
        hooks.intercept(|services, call: nvmlDeviceGetMigDeviceHandleByIndex| {
            find_device(&services.nvml_view, call, call.mig_device.0)
        });
        hooks.intercept(|services, call: nvmlSystemGetTopologyGpuSet| {
            let build_call = |count, device_array| nvmlSystemGetTopologyGpuSet { count, device_array, ..call };
            list_devices(&services.nvml_view, call.count, call.device_array, build_call)
        });
        hooks.intercept(|services, call: nvmlDeviceGetTopologyNearestGpus| {
            let build_call = |count, device_array| nvmlDeviceGetTopologyNearestGpus { count, device_array, ..call };
            list_devices(&services.nvml_view, call.count, call.device_array, build_call)
        });
    }
}

fn register_memory_hooks(hooks: &mut HookTable) {
    // SAFETY: see `HookTable` for the pointers that a hook receives.
    unsafe {
        hooks.intercept(|services, call: nvmlDeviceGetMemoryInfo| {
            driver::call(call)?;
            let limited = services.nvml_view.get_limited_memory(call.device, call.info.read()?.free)?;
            limited.map_or(Ok(()), |memory| write_nvml_output(call.info.0, memory))
        });
        hooks.intercept(|services, call: nvmlDeviceGetMemoryInfo_v2| {
            driver::call(call)?;
            let physical = call.info.read()?;
            let limited = services.nvml_view.get_limited_memory(call.device, physical.free)?;
            limited.map_or(Ok(()), |nvml_sys::nvmlMemory_t { total, free, used }| {
                write_nvml_output(call.info.0, nvml_sys::nvmlMemory_v2_t { total, free, used, reserved: 0, ..physical })
            })
        });
    }
}

fn register_process_hooks(hooks: &mut HookTable) {
    // SAFETY: see `HookTable` for the pointers that a hook receives.
    unsafe {
        hooks.intercept(|services, call: nvmlDeviceGetComputeRunningProcesses_v3| {
            write_nvml_list(call.count, call.processes, &services.nvml_view.list_processes(call.device)?)
        });
        hooks.intercept(|services, call: nvmlDeviceGetProcessUtilization| {
            write_nvml_list(call.count, call.samples, &services.nvml_view.list_utilization(call.device, call.since)?)
        });
        // The client never sends these, and the driver would describe other tenants' processes.
        hooks.intercept(|_, _: nvmlDeviceGetComputeRunningProcesses| Err(NVML_NOT_SUPPORTED));
        hooks.intercept(|_, _: nvmlDeviceGetProcessesUtilizationInfo| Err(NVML_NOT_SUPPORTED));
        hooks.intercept(|_, _: nvmlDeviceGetRunningProcessDetailList| Err(NVML_NOT_SUPPORTED));
        hooks.intercept(|_, _: nvmlSystemGetProcessName| Err(NVML_NOT_SUPPORTED));
        // A worker is never a graphics process, an MPS client or an encoder or capture session.
        hooks.intercept(|_, call: nvmlDeviceGetGraphicsRunningProcesses| write_nvml_output(call.count.0, 0));
        hooks.intercept(|_, call: nvmlDeviceGetGraphicsRunningProcesses_v3| write_nvml_output(call.count.0, 0));
        hooks.intercept(|_, call: nvmlDeviceGetMPSComputeRunningProcesses| write_nvml_output(call.count.0, 0));
        hooks.intercept(|_, call: nvmlDeviceGetMPSComputeRunningProcesses_v3| write_nvml_output(call.count.0, 0));
        hooks.intercept(|_, call: nvmlDeviceGetFBCSessions| write_nvml_output(call.count.0, 0));
        hooks.intercept(|_, call: nvmlDeviceGetEncoderSessions| write_nvml_output(call.session_count.0, 0));
    }
}
