//! Computes the steps from a GPU's observed state to its desired layout.

use outboard_config::mig;

use crate::error::LayoutError;
use crate::state::{Gpu, Instance, Mode, Placement, Profile};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// A GPU reports its profiles only while MIG is enabled, so a second plan must follow this step.
    EnableMig,
    DisableMig,
    /// Destroys a GPU instance and its compute instances.
    DestroyInstance {
        instance_id: u32,
    },
    /// Creates a GPU instance and one compute instance that fills it.
    CreateInstance {
        profile_id: u32,
        placement: Placement,
    },
}

/// Returns no steps if `gpu` has the `desired` instances in any placement. Otherwise the plan recreates all instances.
pub fn plan_layout(gpu: &Gpu, desired: &[mig::Profile]) -> Result<Vec<Step>, LayoutError> {
    let destroy_steps = gpu.instances.iter().map(|instance| Step::DestroyInstance { instance_id: instance.id });
    match (gpu.mode, desired) {
        (Mode::Unsupported | Mode::Disabled, []) => Ok(Vec::new()),
        (Mode::Unsupported, _) => Err(LayoutError::Unsupported),
        (Mode::Disabled, _) => Ok(vec![Step::EnableMig]),
        (Mode::Enabled, []) => Ok(destroy_steps.chain([Step::DisableMig]).collect()),
        (Mode::Enabled, _) if has_layout(&gpu.instances, desired) => Ok(Vec::new()),
        (Mode::Enabled, _) => Ok(destroy_steps.chain(plan_instances(&gpu.profiles, desired)?).collect()),
    }
}

/// An instance without a usable device matches no profile.
fn has_layout(instances: &[Instance], desired: &[mig::Profile]) -> bool {
    let mut actual_names: Vec<_> =
        instances.iter().map(|instance| instance.device.as_ref().map(|_| instance.profile.as_str())).collect();
    let mut desired_names: Vec<_> = desired.iter().map(|profile| Some(profile.as_str())).collect();
    actual_names.sort_unstable();
    desired_names.sort_unstable();
    actual_names == desired_names
}

fn plan_instances(available: &[Profile], desired: &[mig::Profile]) -> Result<Vec<Step>, LayoutError> {
    let find_profile = |name: &mig::Profile| {
        available.iter().find(|profile| profile.name == name.as_str()).ok_or_else(|| LayoutError::UnknownProfile {
            requested: name.to_string(),
            available: available.iter().map(|profile| profile.name.clone()).collect(),
        })
    };
    let mut profiles = desired.iter().map(find_profile).collect::<Result<Vec<_>, _>>()?;
    // The most constrained profile comes first, and the result is independent of the order in the cluster file.
    profiles.sort_by_key(|profile| (profile.placements.len(), profile.id));
    let exceeds_limit = |profile: &&Profile| {
        profiles.iter().filter(|other| other.id == profile.id).count() > profile.max_instances as usize
    };
    let mut placements = Vec::new();
    if profiles.iter().any(exceeds_limit) || !search_placements(&profiles, &mut placements) {
        return Err(LayoutError::DoesNotFit);
    }
    let steps = profiles.iter().zip(placements);
    Ok(steps.map(|(profile, placement)| Step::CreateInstance { profile_id: profile.id, placement }).collect())
}

/// Appends a placement for each of `profiles` to `chosen`, or returns `false`. It backtracks, because a greedy choice
/// can block a layout that fits. There are at most 7! arrangements.
fn search_placements(profiles: &[&Profile], chosen: &mut Vec<Placement>) -> bool {
    let [profile, remaining @ ..] = profiles else {
        return true;
    };
    for &placement in &profile.placements {
        if !chosen.iter().any(|other| other.overlaps(placement)) {
            chosen.push(placement);
            if search_placements(remaining, chosen) {
                return true;
            }
            chosen.pop();
        }
    }
    false
}
