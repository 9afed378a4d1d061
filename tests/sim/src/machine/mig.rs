//! MIG state, with the profiles and placements that `nvidia-smi mig -lgip` and `-lgipp` print for an H100 80GB.
//!
//! GPU N is in MIG mode while the machine's directory has a file `mig-N`. It has a line for each GPU instance: the id,
//! the profile id, the first memory slice, and the profile of the compute instance if there is one. A GPU instance has
//! at most one compute instance here. An unnamed machine does not support MIG.

use std::fs;
use std::path::PathBuf;

use super::gpus::{Device, get_machine_directory, list_gpus};

pub struct Profile {
    /// The `NVML_GPU_INSTANCE_PROFILE_*` value.
    pub kind: u32,
    pub id: u32,
    pub name: &'static str,
    pub max_instances: u32,
    pub compute_slices: u32,
    pub multiprocessors: u32,
    pub memory_mib: u32,
    pub memory_slices: u32,
    /// The memory slices at which an instance can start.
    pub starts: &'static [u32],
}

macro_rules! profiles {
    ($($kind:literal $id:literal $name:literal $max:literal $compute:literal $sms:literal $mib:literal $memory:literal $starts:tt)*) => {
        [$(Profile {
            kind: $kind, id: $id, name: $name, max_instances: $max, compute_slices: $compute, multiprocessors: $sms,
            memory_mib: $mib, memory_slices: $memory, starts: &$starts,
        }),*]
    };
}

pub static PROFILES: [Profile; 7] = profiles! {
    0 19 "1g.10gb"    7 1  16  9984 1 [0, 1, 2, 3, 4, 5, 6]
    7 20 "1g.10gb+me" 1 1  16  9984 1 [0, 1, 2, 3, 4, 5, 6]
    9 15 "1g.20gb"    4 1  26 20096 2 [0, 2, 4, 6]
    1 14 "2g.20gb"    3 2  32 20096 2 [0, 2, 4]
    2  9 "3g.40gb"    2 3  60 40448 4 [0, 4]
    3  5 "4g.40gb"    1 4  64 40448 4 [0]
    4  0 "7g.80gb"    1 7 132 81152 8 [0]
};

pub fn find_profile(id: u32) -> Option<&'static Profile> {
    PROFILES.iter().find(|profile| profile.id == id)
}

/// A GPU instance.
#[derive(Clone, Copy)]
pub struct Instance {
    pub gpu_index: usize,
    pub id: u32,
    pub profile: &'static Profile,
    /// The first memory slice.
    pub start: u32,
    pub compute_profile: Option<u32>,
}

impl Instance {
    pub fn to_device(self) -> Device {
        let Device { uuid, name, .. } = &list_gpus()[self.gpu_index];
        let placement_bits = u128::from(0x8000 | self.profile.id << 8 | self.start) << 96;
        Device {
            gpu_index: self.gpu_index,
            uuid: (u128::from_be_bytes(*uuid) ^ placement_bits).to_be_bytes(),
            name: format!("{name} MIG {}", self.profile.name),
            memory_bytes: (self.profile.memory_mib as usize) << 20,
        }
    }
}

pub fn get_state_path(gpu_index: usize) -> Option<PathBuf> {
    Some(get_machine_directory()?.join(format!("mig-{gpu_index}")))
}

/// Returns `None` while MIG is disabled.
pub fn load_instances(gpu_index: usize) -> Option<Vec<Instance>> {
    let parse_line = |line: &str| {
        let mut numbers = line.split(' ').map_while(|number| number.parse().ok());
        let (id, profile, start) = (numbers.next()?, find_profile(numbers.next()?)?, numbers.next()?);
        Some(Instance { gpu_index, id, profile, start, compute_profile: numbers.next() })
    };
    Some(fs::read_to_string(get_state_path(gpu_index)?).ok()?.lines().filter_map(parse_line).collect())
}

pub fn store_instances(gpu_index: usize, instances: &[Instance]) -> Option<()> {
    let format_line = |Instance { id, profile, start, compute_profile, .. }: &Instance| {
        format!("{id} {} {start} {}\n", profile.id, compute_profile.map(|kind| kind.to_string()).unwrap_or_default())
    };
    let path = get_state_path(gpu_index)?;
    let temp_path = path.with_extension("new");
    fs::write(&temp_path, instances.iter().map(format_line).collect::<String>()).ok()?;
    fs::rename(temp_path, path).ok()
}

/// Returns the instances that have a compute instance, and can therefore run CUDA.
pub fn list_usable_instances(gpu_index: usize) -> impl Iterator<Item = Instance> {
    load_instances(gpu_index).into_iter().flatten().filter(|instance| instance.compute_profile.is_some())
}

pub fn find_instance_by_uuid(uuid: &str) -> Option<Instance> {
    // Each GPU costs a file lookup, and the health checks of a benchmark's servers would be dominated by them.
    let gpu_count = if uuid.starts_with("MIG-") { list_gpus().len() } else { 0 };
    (0..gpu_count).flat_map(list_usable_instances).find(|instance| instance.to_device().format_uuid() == uuid)
}
