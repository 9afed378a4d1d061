//! The keys that partition a GPU with MIG.

use outboard_types::{define_validated_string, impl_string_schema};
use schemars::JsonSchema;
use serde::Deserialize;

/// The number of compute slices of the largest GPUs.
pub const MAX_SLICES: u32 = 7;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[node.mig]] table")]
pub struct Layout {
    /// The GPUs that get this layout, numbered as `nvidia-smi` does. The default is every GPU of the node.
    pub gpus: Option<Vec<u16>>,
    /// A profile for each instance, in any order, such as `["3g.40gb", "2g.20gb", "2g.20gb"]`. An empty list turns MIG
    /// off.
    pub instances: Vec<Profile>,
}

impl Layout {
    pub fn applies_to_gpu(&self, index: u32) -> bool {
        self.gpus.as_ref().is_none_or(|gpus| gpus.iter().any(|&gpu| u32::from(gpu) == index))
    }
}

define_validated_string!(
    /// NVIDIA's name for an instance size. Which profiles exist depends on the GPU.
    Profile,
    "a MIG profile",
    "write it as `nvidia-smi mig -lgip` does, such as \"1g.10gb\" or \"1g.10gb+me\"",
    |text| parse_slice_count(text).is_some()
);

impl_string_schema!(Profile: "MIG profile");

/// Returns the `N` of `Ng.Mgb`, which a suffix such as `+me` or `-me` may follow.
fn parse_slice_count(text: &str) -> Option<u32> {
    let (slices, rest) = text.split_once("g.")?;
    let (memory, suffix) = rest.split_once("gb")?;
    let parse_number = |text: &str| text.parse().ok().filter(|_| !text.starts_with(['+', '0']));
    let is_valid_suffix = suffix.starts_with(['+', '-'])
        && suffix.bytes().all(|byte| byte.is_ascii_lowercase() || b"+-.".contains(&byte));
    parse_number(memory)
        .and(parse_number(slices))
        .filter(|&slices| slices <= MAX_SLICES && (suffix.is_empty() || is_valid_suffix))
}

impl Profile {
    /// The number of compute slices that an instance uses.
    pub fn slice_count(&self) -> u32 {
        parse_slice_count(self.as_str()).unwrap_or_default()
    }
}
