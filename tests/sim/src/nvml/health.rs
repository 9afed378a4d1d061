//! NVML's PCI information, sensors and events. The sensors have constant values.

use std::sync::Mutex;

use super::handles::decode_gpu_handle;
use super::status::*;
use crate::abi::{Handle, Out};
use crate::error::{Status, require};
use crate::machine::list_gpus;

/// For each event set, the index of its GPU and the last fault that it has seen.
static EVENT_SETS: Mutex<Vec<(usize, String)>> = Mutex::new(Vec::new());

fn write_for_gpu<T: Copy>(handle: Handle, out: Out<T>, value: T) -> Status {
    decode_gpu_handle(handle).and_then(|_| write_output(out, value))
}

/// `nvmlPciInfo_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PciInfo {
    legacy_bus_id: [u8; 16],
    domain_bus_device: [i32; 3],
    device_and_subsystem_id: [u32; 2],
    bus_id: [u8; 32],
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPciInfo_v3(handle: Handle, out: Out<PciInfo>) -> Status {
    let bus = list_gpus()[decode_gpu_handle(handle)?].pci_bus();
    let mut info = PciInfo {
        legacy_bus_id: [0; 16],
        domain_bus_device: [0, bus, 0],
        device_and_subsystem_id: [0; 2],
        bus_id: [0; 32],
    };
    info.bus_id[..16].copy_from_slice(format!("00000000:{bus:02X}:00.0").as_bytes());
    info.legacy_bus_id[..12].copy_from_slice(&info.bus_id[4..16]);
    write_output(out, info)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetTemperature(handle: Handle, _sensor: u32, celsius: Out<u32>) -> Status {
    write_for_gpu(handle, celsius, 41)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPowerUsage(handle: Handle, milliwatts: Out<u32>) -> Status {
    write_for_gpu(handle, milliwatts, 72_500)
}

/// Reports the power cap as the only reason.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCurrentClocksThrottleReasons(handle: Handle, reasons: Out<u64>) -> Status {
    write_for_gpu(handle, reasons, 0x4)
}

/// Reports three corrected errors, which are type 0.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetTotalEccErrors(
    handle: Handle,
    error_type: u32,
    _counter: u32,
    count: Out<u64>,
) -> Status {
    write_for_gpu(handle, count, if error_type == 0 { 3 } else { 0 })
}

/// `nvmlGpuFabricInfo_t` has a UUID, a status, a clique and a state, of which 3 means completed.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuFabricInfo(handle: Handle, info: Out<[u32; 7]>) -> Status {
    let has_failed = list_gpus()[decode_gpu_handle(handle)?].read_fault() == "fabric";
    write_output(info, [0, 0, 0, 0, if has_failed { UNKNOWN.code() } else { 0 }, 0, 3])
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetCreate(set: Out<Handle>) -> Status {
    let mut sets = EVENT_SETS.lock().or(Err(UNKNOWN))?;
    sets.push(Default::default());
    write_output(set, sets.len() - 1)
}

/// A set has one GPU.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceRegisterEvents(handle: Handle, _event_types: u64, set: Handle) -> Status {
    let gpu_index = decode_gpu_handle(handle)?;
    EVENT_SETS.lock().or(Err(UNKNOWN))?.get_mut(set).ok_or(INVALID_ARGUMENT)?.0 = gpu_index;
    Ok(())
}

/// Never waits. `nvmlEventData_t` has a device, an event type, the Xid and two instance IDs.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetWait_v2(set: Handle, event: Out<[usize; 4]>, _timeout_milliseconds: u32) -> Status {
    let mut sets = EVENT_SETS.lock().or(Err(UNKNOWN))?;
    let (gpu_index, last_fault) = sets.get_mut(set).ok_or(INVALID_ARGUMENT)?;
    let fault = list_gpus()[*gpu_index].read_fault();
    require(std::mem::replace(last_fault, fault.clone()) != fault, TIMEOUT)?;
    let xid = fault.strip_prefix("xid ").and_then(|number| number.parse().ok()).ok_or(TIMEOUT)?;
    write_output(event, [super::handles::encode_gpu_handle(*gpu_index), 0x8, xid, usize::MAX])
}
