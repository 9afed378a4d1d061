//! NVML's system and device queries.

use super::handles::*;
use super::status::*;
use crate::abi::{CStrPtr, Handle, Out};
use crate::attributes::{COMPUTE_CAPABILITY, CUDA_VERSION};
use crate::error::{Error, Result, Status, require};
use crate::machine::mig::find_instance_by_uuid;
use crate::machine::{Device, get_free_memory, list_gpus, list_process_memory};

const DRIVER_RELEASE: &str = "580.0.0";

fn find_gpu(out: Out<Handle>, predicate: impl Fn(&Device) -> bool, not_found_error: Error) -> Status {
    check_initialized()?;
    let handle = encode_gpu_handle(list_gpus().iter().position(predicate).ok_or(not_found_error)?);
    decode_gpu_handle(handle).and_then(|_| write_output(out, handle))
}

/// Returns the total, free and used bytes.
fn get_memory_info(handle: Handle) -> Result<[usize; 3]> {
    let device = decode_device_handle(handle)?;
    let free = get_free_memory(&device);
    Ok([device.memory_bytes, free, device.memory_bytes - free])
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlSystemGetDriverVersion(version: Out<u8>, capacity: u32) -> Status {
    write_string(version, capacity, DRIVER_RELEASE)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlSystemGetNVMLVersion(version: Out<u8>, capacity: u32) -> Status {
    write_string(version, capacity, &format!("{}.{DRIVER_RELEASE}", CUDA_VERSION / 1000))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlSystemGetCudaDriverVersion(version: Out<i32>) -> Status {
    write_output(version, CUDA_VERSION)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlSystemGetCudaDriverVersion_v2(version: Out<i32>) -> Status {
    write_output(version, CUDA_VERSION)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCount_v2(count: Out<u32>) -> Status {
    write_output(count, to_u32(list_gpus().len()))
}

fn to_u32(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: Out<Handle>) -> Status {
    find_gpu(out, |gpu| gpu.gpu_index == index as usize, INVALID_ARGUMENT)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByUUID(uuid: CStrPtr, out: Out<Handle>) -> Status {
    let uuid = uuid.get().or(Err(INVALID_ARGUMENT))?.to_string_lossy();
    match find_instance_by_uuid(&uuid) {
        Some(instance) => write_output(out, encode_mig_handle(instance, MigHandleType::Device)),
        None => find_gpu(out, |gpu| gpu.format_uuid() == uuid, NOT_FOUND),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(id: CStrPtr, out: Out<Handle>) -> Status {
    let id = id.get().or(Err(INVALID_ARGUMENT))?.to_string_lossy();
    find_gpu(out, |gpu| gpu.has_pci_id(&id), NOT_FOUND)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetIndex(handle: Handle, index: Out<u32>) -> Status {
    write_output(index, to_u32(decode_gpu_handle(handle)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMinorNumber(handle: Handle, minor: Out<u32>) -> Status {
    write_output(minor, to_u32(decode_gpu_handle(handle)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetName(handle: Handle, name: Out<u8>, capacity: u32) -> Status {
    write_string(name, capacity, &decode_device_handle(handle)?.name)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetUUID(handle: Handle, out: Out<u8>, capacity: u32) -> Status {
    write_string(out, capacity, &decode_device_handle(handle)?.format_uuid())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCudaComputeCapability(handle: Handle, major: Out<i32>, minor: Out<i32>) -> Status {
    decode_device_handle(handle)?;
    write_output(major, COMPUTE_CAPABILITY.0).and(write_output(minor, COMPUTE_CAPABILITY.1))
}

/// Utilization is not simulated.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetUtilizationRates(handle: Handle, _rates: Out<[u32; 2]>) -> Status {
    decode_device_handle(handle).and(Err(NOT_SUPPORTED))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo(handle: Handle, info: Out<[usize; 3]>) -> Status {
    write_output(info, get_memory_info(handle)?)
}

/// `nvmlMemory_v2_t`.
#[repr(C)]
pub struct MemoryV2 {
    version: u32,
    total_reserved_free_used: [usize; 4],
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: Handle, info: Option<&mut MemoryV2>) -> Status {
    let [total, free, used] = get_memory_info(handle)?;
    let info = info.ok_or(INVALID_ARGUMENT)?;
    require(info.version as usize == size_of::<MemoryV2>() | 2 << 24, VERSION_MISMATCH)?;
    info.total_reserved_free_used = [total, 0, free, used];
    Ok(())
}

/// `nvmlProcessInfo_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ProcessInfo {
    pid: u32,
    memory: usize,
    instance_ids: [u32; 2],
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    handle: Handle,
    count: Option<&mut u32>,
    list: Out<ProcessInfo>,
) -> Status {
    let usage = list_process_memory(decode_device_handle(handle)?.uuid).into_iter();
    let processes: Vec<_> =
        usage.map(|(pid, memory)| ProcessInfo { pid, memory, instance_ids: [u32::MAX; 2] }).collect();
    let capacity = std::mem::replace(count.ok_or(INVALID_ARGUMENT)?, to_u32(processes.len()));
    require(processes.len() <= capacity as usize, INSUFFICIENT_SIZE)?;
    if processes.is_empty() { Ok(()) } else { list.set_slice(&processes).or(Err(INVALID_ARGUMENT)) }
}
