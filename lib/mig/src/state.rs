//! The observed MIG state of a GPU.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// The index that `nvidia-smi` shows.
    pub index: u32,
    pub physical_device: Device,
    pub mode: Mode,
    /// Empty unless MIG is enabled.
    pub profiles: Vec<Profile>,
    /// Sorted by placement.
    pub instances: Vec<Instance>,
    /// The processes that have a context on the GPU or on one of its instances.
    pub pids: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Unsupported,
    Disabled,
    Enabled,
}

/// A CUDA device: a physical GPU or a MIG instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// `GPU-…` or `MIG-…`, as in `CUDA_VISIBLE_DEVICES`.
    pub uuid: String,
    pub name: String,
    pub memory: u64,
    /// The profile of a MIG instance, such as `1g.10gb`.
    pub profile: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub id: u32,
    pub name: String,
    pub max_instances: u32,
    pub placements: Vec<Placement>,
}

/// A contiguous range of memory slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Placement {
    pub start: u32,
    pub size: u32,
}

/// A GPU instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub id: u32,
    pub profile: String,
    pub placement: Placement,
    /// Set if exactly one compute instance fills the GPU instance. Several would share memory, so they are not served.
    pub device: Option<Device>,
}

impl Placement {
    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.start + other.size && other.start < self.start + self.size
    }
}

impl Gpu {
    /// The devices that can be leased: the instances if MIG is enabled, and otherwise the physical GPU.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        let instances = self.instances.iter().filter_map(|instance| instance.device.as_ref());
        (self.mode != Mode::Enabled).then_some(&self.physical_device).into_iter().chain(instances)
    }

    /// Whether one of `uuids` names this GPU or one of its instances.
    pub fn contains_any(&self, uuids: &[String]) -> bool {
        self.devices().chain([&self.physical_device]).any(|device| uuids.contains(&device.uuid))
    }
}
