//! NVML's MIG calls, which return the errors that `nvml.h` documents.

use super::handles::*;
use super::status::*;
use crate::abi::{Handle, Out};
use crate::error::{Result, Status, require};
use crate::machine::mig::*;
use crate::machine::{list_gpus, list_process_memory};
use crate::state::lock_driver;

/// `NVML_GPU_INSTANCE_PROFILE_COUNT`.
const PROFILE_KIND_COUNT: u32 = 0x11;
/// The slices of each `NVML_COMPUTE_INSTANCE_PROFILE_*`, or 0 where an H100 has no such profile.
const COMPUTE_SLICES: [u32; 8] = [1, 2, 3, 4, 7, 0, 0, 1];
/// The one-slice compute profile that has all multiprocessors of a 1g.20gb instance.
const COMPUTE_PROFILE_1_SLICE_REV1: u32 = 7;

/// Returns the index and the instances of a GPU that is in MIG mode.
fn get_mig_gpu(device: Handle) -> Result<(usize, Vec<Instance>)> {
    let gpu_index = decode_gpu_handle(device)?;
    Ok((gpu_index, load_instances(gpu_index).ok_or(NOT_SUPPORTED)?))
}

/// Replaces `old` with `new`, or removes instance.
fn replace_instance(old: Instance, new: Option<Instance>) -> Status {
    let others = load_instances(old.gpu_index).into_iter().flatten().filter(|instance| instance.id != old.id);
    store_instances(old.gpu_index, &others.chain(new).collect::<Vec<_>>()).ok_or(UNKNOWN)
}

fn write_list<T: Copy>(list: Out<T>, count: Out<u32>, values: &[T]) -> Status {
    write_output(count, values.len().try_into().unwrap_or(0))?;
    if list.is_null() { Ok(()) } else { list.set_slice(values) }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMigMode(device: Handle, current: Out<u32>, pending: Out<u32>) -> Status {
    let gpu_index = decode_gpu_handle(device)?;
    let mode = get_state_path(gpu_index).ok_or(NOT_SUPPORTED)?.exists().into();
    write_output(current, mode).and(write_output(pending, mode))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceSetMigMode(device: Handle, mode: u32, activation: Out<u32>) -> Status {
    let gpu_index = decode_gpu_handle(device)?;
    let path = get_state_path(gpu_index).ok_or(NOT_SUPPORTED)?;
    require(mode <= 1, INVALID_ARGUMENT)?;
    require(list_gpus()[gpu_index].read_fault() != "mig", UNKNOWN)?;
    // A process that has initialized CUDA has the GPU open, even with no context.
    let is_open = lock_driver().is_ok() || !list_process_memory(list_gpus()[gpu_index].uuid).is_empty();
    match (load_instances(gpu_index), mode) {
        (None, 0) | (Some(_), 1) => {}
        (instances, _) if is_open || instances.as_ref().is_some_and(|instances| !instances.is_empty()) => {
            return write_output(activation, IN_USE.code());
        }
        (None, _) => store_instances(gpu_index, &[]).ok_or(UNKNOWN)?,
        (Some(_), _) => std::fs::remove_file(path).or(Err(UNKNOWN))?,
    }
    write_output(activation, 0)
}

/// `nvmlGpuInstanceProfileInfo_v2_t`.
#[repr(C)]
pub struct ProfileInfo {
    version: u32,
    id: u32,
    is_p2p_supported: u32,
    slice_count: u32,
    max_instances: u32,
    multiprocessors: u32,
    engines: [u32; 5],
    memory_mib: u64,
    name: [u8; 96],
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuInstanceProfileInfoV(
    device: Handle,
    kind: u32,
    info: Option<&mut ProfileInfo>,
) -> Status {
    let info = info.filter(|_| kind < PROFILE_KIND_COUNT).ok_or(INVALID_ARGUMENT)?;
    require(info.version as usize == size_of::<ProfileInfo>() | 2 << 24, VERSION_MISMATCH)?;
    get_mig_gpu(device)?;
    let profile = PROFILES.iter().find(|profile| profile.kind == kind).ok_or(NOT_SUPPORTED)?;
    (info.id, info.is_p2p_supported, info.slice_count) = (profile.id, 0, profile.compute_slices);
    (info.max_instances, info.multiprocessors) = (profile.max_instances, profile.multiprocessors);
    (info.engines, info.memory_mib) = ([0; 5], profile.memory_mib.into());
    Out::from_address(info.name.as_mut_ptr() as usize).set_string(&format!("MIG {}", profile.name), info.name.len())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(
    device: Handle,
    id: u32,
    list: Out<[u32; 2]>,
    count: Out<u32>,
) -> Status {
    let profile = decode_gpu_handle(device).and(find_profile(id).ok_or(NOT_SUPPORTED))?;
    write_list(list, count, &profile.starts.iter().map(|&start| [start, profile.memory_slices]).collect::<Vec<_>>())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceCreateGpuInstanceWithPlacement(
    device: Handle,
    id: u32,
    placement: Option<&[u32; 2]>,
    out: Out<Handle>,
) -> Status {
    let (gpu_index, mut instances) = get_mig_gpu(device)?;
    let (profile, &[start, size]) = find_profile(id).zip(placement).ok_or(INVALID_ARGUMENT)?;
    require(size == profile.memory_slices && profile.starts.contains(&start), INVALID_ARGUMENT)?;
    let overlaps = instances
        .iter()
        .any(|instance| instance.start < start + size && start < instance.start + instance.profile.memory_slices);
    let same_profile_count = instances.iter().filter(|instance| instance.profile.id == id).count();
    require(!overlaps && same_profile_count < profile.max_instances as usize, INSUFFICIENT_RESOURCES)?;
    let id = instances.iter().map(|instance| instance.id).max().unwrap_or(0) + 1;
    let instance = Instance { gpu_index, id, profile, start, compute_profile: None };
    instances.push(instance);
    store_instances(gpu_index, &instances).ok_or(UNKNOWN)?;
    write_output(out, encode_mig_handle(instance, MigHandleType::GpuInstance))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuInstances(device: Handle, id: u32, list: Out<Handle>, count: Out<u32>) -> Status {
    let matching = get_mig_gpu(device)?.1.into_iter().filter(|instance| instance.profile.id == id);
    find_profile(id).ok_or(INVALID_ARGUMENT)?;
    write_list(
        list,
        count,
        &matching.map(|instance| encode_mig_handle(instance, MigHandleType::GpuInstance)).collect::<Vec<_>>(),
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuInstanceById(device: Handle, id: u32, out: Out<Handle>) -> Status {
    let instance = get_mig_gpu(device)?.1.into_iter().find(|instance| instance.id == id).ok_or(NOT_FOUND)?;
    write_output(out, encode_mig_handle(instance, MigHandleType::GpuInstance))
}

/// `nvmlGpuInstanceInfo_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct InstanceInfo {
    device: Handle,
    id: u32,
    profile_id: u32,
    /// The first memory slice and the number of slices.
    placement: [u32; 2],
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpuInstanceGetInfo(instance: Handle, info: Out<InstanceInfo>) -> Status {
    let Instance { gpu_index, id, profile, start, .. } = decode_mig_handle(instance, MigHandleType::GpuInstance)?;
    write_output(
        info,
        InstanceInfo {
            device: encode_gpu_handle(gpu_index),
            id,
            profile_id: profile.id,
            placement: [start, profile.memory_slices],
        },
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpuInstanceDestroy(instance: Handle) -> Status {
    let instance = decode_mig_handle(instance, MigHandleType::GpuInstance)?;
    require(instance.compute_profile.is_none(), IN_USE)?;
    replace_instance(instance, None)
}

/// Returns the slices and multiprocessors of a compute instance of `kind`, which is also its profile id.
fn get_compute_size(Instance { profile, .. }: Instance, kind: u32) -> Result<(u32, u32)> {
    let slices = *COMPUTE_SLICES.get(kind as usize).ok_or(INVALID_ARGUMENT)?;
    let has_extra_multiprocessors = profile.multiprocessors > 16 && profile.compute_slices == 1;
    require(
        (1..=profile.compute_slices).contains(&slices)
            && (kind != COMPUTE_PROFILE_1_SLICE_REV1 || has_extra_multiprocessors),
        NOT_SUPPORTED,
    )?;
    let is_full_size =
        slices == profile.compute_slices && (kind == COMPUTE_PROFILE_1_SLICE_REV1) == has_extra_multiprocessors;
    Ok((slices, if is_full_size { profile.multiprocessors } else { 16 * slices }))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpuInstanceGetComputeInstanceProfileInfo(
    instance: Handle,
    kind: u32,
    engines: u32,
    info: Out<[u32; 9]>,
) -> Status {
    require(engines == 0, INVALID_ARGUMENT)?;
    let (slices, multiprocessors) = get_compute_size(decode_mig_handle(instance, MigHandleType::GpuInstance)?, kind)?;
    write_output(info, [kind, slices, 1, multiprocessors, 0, 0, 0, 0, 0])
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpuInstanceCreateComputeInstance(instance: Handle, kind: u32, out: Out<Handle>) -> Status {
    let instance = decode_mig_handle(instance, MigHandleType::GpuInstance)?;
    get_compute_size(instance, kind)?;
    require(instance.compute_profile.is_none(), INSUFFICIENT_RESOURCES)?;
    replace_instance(instance, Some(Instance { compute_profile: Some(kind), ..instance }))?;
    write_output(out, encode_mig_handle(instance, MigHandleType::ComputeInstance))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpuInstanceGetComputeInstances(
    instance: Handle,
    kind: u32,
    list: Out<Handle>,
    count: Out<u32>,
) -> Status {
    let instance = decode_mig_handle(instance, MigHandleType::GpuInstance)?;
    get_compute_size(instance, kind)?;
    write_list(
        list,
        count,
        (instance.compute_profile == Some(kind))
            .then(|| encode_mig_handle(instance, MigHandleType::ComputeInstance))
            .as_slice(),
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlComputeInstanceDestroy(compute: Handle) -> Status {
    let instance = decode_mig_handle(compute, MigHandleType::ComputeInstance)?;
    require(list_process_memory(instance.to_device().uuid).is_empty(), IN_USE)?;
    replace_instance(instance, Some(Instance { compute_profile: None, ..instance }))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMaxMigDeviceCount(device: Handle, count: Out<u32>) -> Status {
    write_output(count, load_instances(decode_gpu_handle(device)?).map_or(0, |_| 7))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(device: Handle, index: u32, out: Out<Handle>) -> Status {
    let instance = list_usable_instances(decode_gpu_handle(device)?).nth(index as usize).ok_or(NOT_FOUND)?;
    write_output(out, encode_mig_handle(instance, MigHandleType::Device))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuInstanceId(device: Handle, id: Out<u32>) -> Status {
    write_output(id, decode_mig_handle(device, MigHandleType::Device)?.id)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device: Handle, parent: Out<Handle>) -> Status {
    write_output(parent, encode_gpu_handle(decode_mig_handle(device, MigHandleType::Device)?.gpu_index))
}
