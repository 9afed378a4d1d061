//! An initialized NVML session, and the functions that it provides.

use libloading::Library;
use nvml_wrapper_sys::bindings as sys;

use crate::error::{Error, check_status};
use crate::loader::load_library;
use crate::output::{Handle, ListBuffer, One, StringBuffer, encode_string, query_value};

/// Dropping the session calls `nvmlShutdown`.
pub struct Nvml(&'static Library);

/// Declares functions as `nvml.h` does, but with references instead of pointers, which makes them safe to call.
macro_rules! declare_functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        impl Nvml {$(
            pub fn $name(&self, $($argument: $type),*) -> Result<(), Error> {
                // SAFETY: the signature matches `nvml.h`, and each reference covers all that the function can write.
                let status = unsafe {
                    let function = self.0.get::<unsafe extern "C" fn($($type),*) -> u32>(stringify!($name));
                    function.map_err(Error::Load)?($($argument),*)
                };
                check_status(stringify!($name), status)
            }
        )*}
    };
}

declare_functions! {
    nvmlInit_v2();
    nvmlShutdown();
    nvmlDeviceGetCount_v2(count: &mut u32);
    nvmlDeviceGetHandleByIndex_v2(index: u32, device: &mut Handle);
    nvmlDeviceGetName(device: Handle, name: &mut StringBuffer, capacity: u32);
    nvmlDeviceGetUUID(device: Handle, uuid: &mut StringBuffer, capacity: u32);
    nvmlDeviceGetMemoryInfo(device: Handle, memory: &mut sys::nvmlMemory_t);
    nvmlDeviceGetComputeRunningProcesses_v3(
        device: Handle, count: &mut u32, list: &mut ListBuffer<sys::nvmlProcessInfo_t>);
    nvmlDeviceGetMigMode(device: Handle, current: &mut u32, pending: &mut u32);
    nvmlDeviceSetMigMode(device: Handle, mode: u32, activation: &mut u32);
    nvmlDeviceGetGpuInstanceProfileInfoV(device: Handle, kind: u32, info: &mut sys::nvmlGpuInstanceProfileInfo_v2_t);
    nvmlDeviceGetGpuInstancePossiblePlacements_v2(
        device: Handle, profile: u32, list: &mut ListBuffer<sys::nvmlGpuInstancePlacement_t>, count: &mut u32);
    nvmlDeviceGetGpuInstanceById(device: Handle, id: u32, instance: &mut Handle);
    nvmlDeviceGetGpuInstances(device: Handle, profile: u32, list: &mut ListBuffer<Handle>, count: &mut u32);
    nvmlDeviceCreateGpuInstanceWithPlacement(
        device: Handle, profile: u32, placement: &sys::nvmlGpuInstancePlacement_t, instance: &mut Handle);
    nvmlGpuInstanceGetInfo(instance: Handle, info: &mut sys::nvmlGpuInstanceInfo_t);
    nvmlGpuInstanceDestroy(instance: Handle);
    nvmlGpuInstanceGetComputeInstanceProfileInfo(
        instance: Handle, kind: u32, engines: u32, info: &mut sys::nvmlComputeInstanceProfileInfo_t);
    nvmlGpuInstanceGetComputeInstances(instance: Handle, profile: u32, list: &mut ListBuffer<Handle>, count: &mut u32);
    nvmlGpuInstanceCreateComputeInstance(instance: Handle, profile: u32, compute: &mut Handle);
    nvmlComputeInstanceDestroy(compute: Handle);
    nvmlDeviceGetMaxMigDeviceCount(device: Handle, count: &mut u32);
    nvmlDeviceGetMigDeviceHandleByIndex(device: Handle, index: u32, mig_device: &mut Handle);
    nvmlDeviceGetGpuInstanceId(mig_device: Handle, id: &mut u32);
    nvmlDeviceGetDeviceHandleFromMigDeviceHandle(mig_device: Handle, device: &mut Handle);
    nvmlDeviceGetHandleByUUID(uuid: &StringBuffer, device: &mut Handle);
    nvmlDeviceGetPciInfo_v3(device: Handle, info: &mut sys::nvmlPciInfo_t);
    nvmlDeviceGetUtilizationRates(device: Handle, rates: &mut sys::nvmlUtilization_t);
    nvmlDeviceGetTemperature(device: Handle, sensor: u32, celsius: &mut u32);
    nvmlDeviceGetPowerUsage(device: Handle, milliwatts: &mut u32);
    nvmlDeviceGetCurrentClocksThrottleReasons(device: Handle, reasons: &mut u64);
    nvmlDeviceGetTotalEccErrors(device: Handle, error_type: u32, counter_type: u32, count: &mut u64);
    nvmlDeviceGetRemappedRows(
        device: Handle, corrected: &mut u32, uncorrected: &mut u32, is_pending: &mut u32, has_failed: &mut u32);
    nvmlDeviceGetGpuFabricInfo(device: Handle, info: &mut sys::nvmlGpuFabricInfo_t);
    nvmlDeviceGetFieldValues(device: Handle, count: One, value: &mut sys::nvmlFieldValue_t);
    nvmlEventSetCreate(set: &mut Handle);
    nvmlDeviceRegisterEvents(device: Handle, event_types: u64, set: Handle);
    nvmlEventSetWait_v2(set: Handle, event: &mut sys::nvmlEventData_t, timeout_milliseconds: u32);
}

impl Nvml {
    pub fn open() -> Result<Self, Error> {
        // NVML counts its sessions, so a shutdown after a failed initialization would end another one in this process.
        let nvml = std::mem::ManuallyDrop::new(Self(load_library()?));
        nvml.nvmlInit_v2()?;
        Ok(std::mem::ManuallyDrop::into_inner(nvml))
    }

    /// Returns the GPU that has `uuid`, or that has a MIG instance with `uuid`.
    pub fn find_physical_gpu(&self, uuid: &str) -> Result<Handle, Error> {
        let device = query_value(|device| self.nvmlDeviceGetHandleByUUID(&encode_string(uuid), device))?;
        Ok(query_value(|parent| self.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device, parent)).unwrap_or(device))
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        let _ = self.nvmlShutdown();
    }
}
