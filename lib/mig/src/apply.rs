//! Applies layouts to the GPUs that are not in use.

use outboard_config::mig::{Layout, Profile};
use outboard_nvml::sys::{self, NVML_DEVICE_MIG_DISABLE, NVML_DEVICE_MIG_ENABLE};
use outboard_nvml::{Handle, Nvml, check_status, query_value};

use crate::error::{Error, LayoutError};
use crate::observe::{count_gpus, get_gpu_handle, list_compute_instances, list_compute_profiles, read_gpu};
use crate::plan::{Step, plan_layout};
use crate::state::Placement;

/// The result of reconciling one GPU.
#[derive(Debug)]
pub enum Outcome {
    Unchanged,
    Changed,
    /// The change is deferred, because the GPU or one of its instances is leased.
    Leased,
    /// The change is deferred, because the processes with these IDs use the GPU.
    InUse(Vec<u32>),
    Failed(Error),
}

/// Returns the instances that GPU `index` should have, or `None` if no layout applies to it.
pub fn find_desired_profiles(layouts: &[Layout], index: u32) -> Option<&[Profile]> {
    layouts.iter().find(|layout| layout.applies_to_gpu(index)).map(|layout| &layout.instances[..])
}

/// Applies its layout to each GPU that has no process and none of `leased_uuids`. A failure on one GPU does not affect
/// the others. The caller must not grant leases during the call, and must not have initialized CUDA, which would keep
/// the GPUs open.
pub fn reconcile_layouts(
    nvml: &Nvml,
    layouts: &[Layout],
    leased_uuids: &[String],
) -> Result<Vec<(u32, Outcome)>, Error> {
    let gpu_count = count_gpus(nvml)?;
    let present = (0..gpu_count).filter_map(|index| {
        let desired = find_desired_profiles(layouts, index)?;
        Some((index, reconcile_gpu(nvml, index, desired, leased_uuids).unwrap_or_else(Outcome::Failed)))
    });
    let configured = layouts.iter().flat_map(|layout| layout.gpus.iter().flatten()).map(|&index| u32::from(index));
    let absent = configured.filter(|&index| index >= gpu_count).map(|index| (index, Outcome::Failed(Error::NoGpu)));
    Ok(present.chain(absent).collect())
}

fn reconcile_gpu(nvml: &Nvml, index: u32, desired: &[Profile], leased_uuids: &[String]) -> Result<Outcome, Error> {
    let gpu = read_gpu(nvml, index)?;
    let steps = plan_layout(&gpu, desired)?;
    if steps.is_empty() {
        return Ok(Outcome::Unchanged);
    } else if gpu.contains_any(leased_uuids) {
        return Ok(Outcome::Leased);
    } else if !gpu.pids.is_empty() {
        return Ok(Outcome::InUse(gpu.pids));
    }
    apply_steps(nvml, index, &steps)?;
    let plan_and_apply = |desired| apply_steps(nvml, index, &plan_layout(&read_gpu(nvml, index)?, desired)?);
    if steps == [Step::EnableMig]
        && let Err(error) = plan_and_apply(desired)
    {
        // A GPU in MIG mode without instances is unusable, so disable MIG again.
        plan_and_apply(&[])?;
        return Err(error);
    }
    Ok(Outcome::Changed)
}

fn apply_steps(nvml: &Nvml, index: u32, steps: &[Step]) -> Result<(), Error> {
    for &step in steps {
        // A mode change may reset the GPU, which invalidates its handle.
        let gpu = get_gpu_handle(nvml, index)?;
        match step {
            Step::EnableMig => set_mode(nvml, gpu, NVML_DEVICE_MIG_ENABLE, NVML_DEVICE_MIG_DISABLE)?,
            Step::DisableMig => set_mode(nvml, gpu, NVML_DEVICE_MIG_DISABLE, NVML_DEVICE_MIG_ENABLE)?,
            Step::DestroyInstance { instance_id } => destroy_instance(nvml, gpu, instance_id)?,
            Step::CreateInstance { profile_id, placement } => create_instance(nvml, gpu, profile_id, placement)?,
        }
    }
    Ok(())
}

fn set_mode(nvml: &Nvml, gpu: Handle, mode: u32, previous_mode: u32) -> Result<(), Error> {
    let activation_status = query_value(|status| nvml.nvmlDeviceSetMigMode(gpu, mode, status))?;
    // A pending change could take effect during a later lease, so cancel it. One that needs a reboot cannot.
    if activation_status == sys::nvmlReturn_enum_NVML_ERROR_IN_USE {
        nvml.nvmlDeviceSetMigMode(gpu, previous_mode, &mut 0)?;
    }
    Ok(check_status("nvmlDeviceSetMigMode", activation_status)?)
}

fn destroy_instance(nvml: &Nvml, gpu: Handle, instance_id: u32) -> Result<(), Error> {
    let instance = query_value(|handle| nvml.nvmlDeviceGetGpuInstanceById(gpu, instance_id, handle))?;
    for (_, compute_instance) in list_compute_instances(nvml, instance)? {
        nvml.nvmlComputeInstanceDestroy(compute_instance)?;
    }
    Ok(nvml.nvmlGpuInstanceDestroy(instance)?)
}

fn create_instance(nvml: &Nvml, gpu: Handle, profile_id: u32, placement: Placement) -> Result<(), Error> {
    let placement = sys::nvmlGpuInstancePlacement_t { start: placement.start, size: placement.size };
    let instance =
        query_value(|handle| nvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, profile_id, &placement, handle))?;
    // Two compute profiles may have equal slice counts and different multiprocessor counts.
    let profiles = list_compute_profiles(nvml, instance)?.into_iter();
    let largest = profiles.max_by_key(|profile| (profile.sliceCount, profile.multiprocessorCount));
    let compute_profile_id = largest.ok_or(LayoutError::DoesNotFit)?.id;
    query_value(|handle| nvml.nvmlGpuInstanceCreateComputeInstance(instance, compute_profile_id, handle))?;
    Ok(())
}
