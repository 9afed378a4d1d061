//! Reads the MIG state of GPUs from NVML.

use std::collections::HashMap;

use outboard_nvml::{
    Error, Handle, Nvml, collect_existing, decode_string, none_if_status, query_list, query_string, query_value, sys,
};

use crate::state::{Device, Gpu, Instance, Mode, Placement, Profile};

type ComputeProfileInfo = sys::nvmlComputeInstanceProfileInfo_t;
type ProfileInfo = sys::nvmlGpuInstanceProfileInfo_v2_t;

const NOT_FOUND: u32 = sys::nvmlReturn_enum_NVML_ERROR_NOT_FOUND;
const NOT_SUPPORTED: u32 = sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED;
const NO_PERMISSION: u32 = sys::nvmlReturn_enum_NVML_ERROR_NO_PERMISSION;

// Twice the counts in the bindings, because newer drivers add profiles.
const MAX_PROFILE_KINDS: u32 = 2 * sys::NVML_GPU_INSTANCE_PROFILE_COUNT;
const MAX_COMPUTE_PROFILE_KINDS: u32 = 2 * sys::NVML_COMPUTE_INSTANCE_PROFILE_COUNT;

#[allow(clippy::cast_possible_truncation, reason = "the structure is small")]
const PROFILE_INFO_V2: u32 = size_of::<ProfileInfo>() as u32 | 2 << 24;

pub fn count_gpus(nvml: &Nvml) -> Result<u32, Error> {
    query_value(|count| nvml.nvmlDeviceGetCount_v2(count))
}

pub fn read_gpu(nvml: &Nvml, index: u32) -> Result<Gpu, Error> {
    let handle = get_gpu_handle(nvml, index)?;
    let current_mode = query_value(|current| nvml.nvmlDeviceGetMigMode(handle, current, &mut 0));
    let mode = match none_if_status(NOT_SUPPORTED, current_mode)? {
        None => Mode::Unsupported,
        Some(sys::NVML_DEVICE_MIG_ENABLE) => Mode::Enabled,
        Some(_) => Mode::Disabled,
    };
    let physical_device = read_device(nvml, handle, None)?;
    let mut gpu = Gpu { index, physical_device, mode, profiles: Vec::new(), instances: Vec::new(), pids: Vec::new() };
    match mode {
        Mode::Enabled => read_instances(nvml, handle, &mut gpu)?,
        Mode::Disabled => gpu.pids = list_pids(nvml, handle)?,
        Mode::Unsupported => {}
    }
    Ok(gpu)
}

pub(crate) fn get_gpu_handle(nvml: &Nvml, index: u32) -> Result<Handle, Error> {
    query_value(|device| nvml.nvmlDeviceGetHandleByIndex_v2(index, device))
}

fn read_device(nvml: &Nvml, handle: Handle, profile: Option<&str>) -> Result<Device, Error> {
    // In MIG mode only root may query the physical GPU's memory, which cannot be leased in that mode.
    let memory = none_if_status(NO_PERMISSION, query_value(|memory| nvml.nvmlDeviceGetMemoryInfo(handle, memory)))?;
    Ok(Device {
        uuid: query_string(|uuid, capacity| nvml.nvmlDeviceGetUUID(handle, uuid, capacity))?,
        name: query_string(|name, capacity| nvml.nvmlDeviceGetName(handle, name, capacity))?,
        memory: memory.map_or(0, |memory| memory.total),
        profile: profile.map(str::to_owned),
    })
}

fn list_pids(nvml: &Nvml, device: Handle) -> Result<Vec<u32>, Error> {
    let processes = query_list(|list, count| nvml.nvmlDeviceGetComputeRunningProcesses_v3(device, count, list))?;
    Ok(processes.iter().map(|process| process.pid).collect())
}

/// Fills in `gpu.profiles`, `gpu.instances` and `gpu.pids`.
fn read_instances(nvml: &Nvml, handle: Handle, gpu: &mut Gpu) -> Result<(), Error> {
    let mut devices_by_instance_id = HashMap::new();
    let max_devices = query_value(|count| nvml.nvmlDeviceGetMaxMigDeviceCount(handle, count))?;
    let get_device = |index| query_value(|device| nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index, device));
    for device in collect_existing(max_devices, NOT_FOUND, get_device)? {
        gpu.pids.extend(list_pids(nvml, device)?);
        devices_by_instance_id.insert(query_value(|id| nvml.nvmlDeviceGetGpuInstanceId(device, id))?, device);
    }
    let get_profile = |kind| {
        query_value(|info: &mut ProfileInfo| {
            info.version = PROFILE_INFO_V2;
            nvml.nvmlDeviceGetGpuInstanceProfileInfoV(handle, kind, info)
        })
    };
    for profile in collect_existing(MAX_PROFILE_KINDS, NOT_SUPPORTED, get_profile)? {
        let (id, name) = (profile.id, decode_string(profile.name).trim_start_matches("MIG ").to_owned());
        for instance in query_list(|list, count| nvml.nvmlDeviceGetGpuInstances(handle, id, list, count))? {
            let info = query_value(|info| nvml.nvmlGpuInstanceGetInfo(instance, info))?;
            let compute_instances = list_compute_instances(nvml, instance)?;
            let is_filled =
                matches!(&compute_instances[..], [(compute, _)] if compute.sliceCount == profile.sliceCount);
            let device = devices_by_instance_id.get(&info.id).filter(|_| is_filled);
            gpu.instances.push(Instance {
                id: info.id,
                profile: name.clone(),
                placement: to_placement(info.placement),
                device: device.map(|&device| read_device(nvml, device, Some(&name))).transpose()?,
            });
        }
        let placements =
            query_list(|list, count| nvml.nvmlDeviceGetGpuInstancePossiblePlacements_v2(handle, id, list, count))?;
        let placements = placements.into_iter().map(to_placement).collect();
        gpu.profiles.push(Profile { id, name, max_instances: profile.instanceCount, placements });
    }
    gpu.instances.sort_by_key(|instance| instance.placement);
    Ok(())
}

fn to_placement(placement: sys::nvmlGpuInstancePlacement_t) -> Placement {
    Placement { start: placement.start, size: placement.size }
}

pub(crate) fn list_compute_profiles(nvml: &Nvml, instance: Handle) -> Result<Vec<ComputeProfileInfo>, Error> {
    let engines = sys::NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED;
    collect_existing(MAX_COMPUTE_PROFILE_KINDS, NOT_SUPPORTED, |kind| {
        query_value(|info| nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, kind, engines, info))
    })
}

/// Returns the compute instances of the GPU instance `instance`, each with its profile.
pub(crate) fn list_compute_instances(
    nvml: &Nvml,
    instance: Handle,
) -> Result<Vec<(ComputeProfileInfo, Handle)>, Error> {
    let mut compute_instances = Vec::new();
    for profile in list_compute_profiles(nvml, instance)? {
        let handles =
            query_list(|list, count| nvml.nvmlGpuInstanceGetComputeInstances(instance, profile.id, list, count))?;
        compute_instances.extend(handles.into_iter().map(|handle| (profile, handle)));
    }
    Ok(compute_instances)
}
