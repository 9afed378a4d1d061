//! NVML's handles for GPUs and MIG objects.

use super::status::{GPU_IS_LOST, INVALID_ARGUMENT, check_initialized};
use crate::abi::Handle;
use crate::error::Result;
use crate::machine::mig::{Instance, load_instances};
use crate::machine::{Device, list_gpus};

const FIRST_GPU_HANDLE: Handle = 0x5300 << 32;

/// The type of a MIG handle, stored in the bits above the GPU index and the instance id.
#[derive(Clone, Copy, PartialEq)]
#[repr(usize)]
pub enum MigHandleType {
    GpuInstance = 0x5400,
    ComputeInstance = 0x5401,
    Device = 0x5402,
}

pub fn encode_gpu_handle(gpu_index: usize) -> Handle {
    FIRST_GPU_HANDLE + gpu_index
}

/// Returns the GPU's index, if the GPU is healthy.
pub fn decode_gpu_handle(handle: Handle) -> Result<usize> {
    check_initialized()?;
    let gpu = list_gpus().get(handle.wrapping_sub(FIRST_GPU_HANDLE)).ok_or(INVALID_ARGUMENT)?;
    gpu.check_health(GPU_IS_LOST).and(Ok(gpu.gpu_index))
}

pub fn encode_mig_handle(instance: Instance, handle_type: MigHandleType) -> Handle {
    (handle_type as usize) << 32 | instance.gpu_index << 16 | instance.id as usize
}

pub fn decode_mig_handle(handle: Handle, handle_type: MigHandleType) -> Result<Instance> {
    let matches = |instance: &Instance| {
        encode_mig_handle(*instance, handle_type) == handle
            && (handle_type == MigHandleType::GpuInstance || instance.compute_profile.is_some())
    };
    load_instances(handle >> 16 & 0xffff).into_iter().flatten().find(matches).ok_or(INVALID_ARGUMENT)
}

/// Decodes the handle of a GPU or of a MIG device.
pub fn decode_device_handle(handle: Handle) -> Result<Device> {
    match decode_mig_handle(handle, MigHandleType::Device) {
        Ok(instance) => decode_gpu_handle(encode_gpu_handle(instance.gpu_index)).map(|_| instance.to_device()),
        Err(_) => Ok(list_gpus()[decode_gpu_handle(handle)?].clone()),
    }
}
