//! Selects the client's `CUDA_*` variables that apply to its worker.

use std::collections::BTreeMap;

use outboard_calls::{Status, VISIBLE_DEVICES, parse_visible_devices};
use outboard_protocol::Response;

use crate::refusal::refuse;

pub type Environment = BTreeMap<String, String>;

/// The variables that affect only the client's own process, each with its default value. Variables that name files or
/// affect other tenants are excluded.
const ALLOWED_VARIABLES: &[(&str, &str)] = &[
    ("CUDA_AUTO_BOOST", ""),
    ("CUDA_CACHE_DISABLE", "0"),
    ("CUDA_DEVICE_MAX_CONNECTIONS", "8"),
    ("CUDA_DEVICE_MAX_COPY_CONNECTIONS", ""),
    ("CUDA_DISABLE_JIT", "0"),
    ("CUDA_DISABLE_PTX_JIT", "0"),
    ("CUDA_FORCE_JIT", "0"),
    ("CUDA_FORCE_PRELOAD_LIBRARIES", "0"),
    ("CUDA_FORCE_PTX_JIT", "0"),
    ("CUDA_GRAPHS_USE_NODE_PRIORITY", ""),
    ("CUDA_LAUNCH_BLOCKING", "0"),
    ("CUDA_MODULE_DATA_LOADING", "LAZY"),
    ("CUDA_MODULE_LOADING", "LAZY"),
    ("CUDA_SCALE_LAUNCH_QUEUES", "1x"),
];

/// Keeps the allowed variables that differ from their defaults. The spare worker is usable if the result is empty.
pub fn filter_environment(mut environment: Environment) -> Environment {
    environment
        .retain(|name, value| ALLOWED_VARIABLES.iter().any(|(allowed, default)| name == allowed && value != default));
    environment
}

/// Returns the indices in `available_uuids` that the client's `CUDA_VISIBLE_DEVICES` selects.
pub fn select_visible_indices(environment: &Environment, available_uuids: &[&str]) -> Response<Vec<usize>> {
    match environment.get(VISIBLE_DEVICES) {
        Some(list) => parse_visible_devices(list, available_uuids).map_err(|(status, reason)| refuse(status, reason)),
        None if available_uuids.is_empty() => {
            Err(refuse(Status::NO_DEVICE, "the server has no available GPU; run `outboard gpu list`"))
        }
        None => Ok((0..available_uuids.len()).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_environment(variables: &[(&str, &str)]) -> Environment {
        variables.iter().map(|&(name, value)| (name.into(), value.into())).collect()
    }

    #[test]
    fn only_allowed_non_default_variables_are_kept() {
        let variables = [
            ("CUDA_CACHE_PATH", "/etc"),
            ("LD_PRELOAD", "x"),
            (VISIBLE_DEVICES, "0"),
            ("CUDA_MODULE_LOADING", "LAZY"),
            ("CUDA_LAUNCH_BLOCKING", "1"),
        ];
        assert_eq!(filter_environment(create_environment(&variables)), create_environment(&variables[4..]));
    }

    #[test]
    fn selection_is_limited_to_available_devices() {
        let select =
            |variables: &[_]| select_visible_indices(&create_environment(variables), &["GPU-a", "GPU-b", "GPU-c"]).ok();
        assert_eq!(select(&[]), Some(vec![0, 1, 2]));
        assert_eq!(select(&[(VISIBLE_DEVICES, "2,GPU-a")]), Some(vec![2, 0]));
        for list in ["", "3", "GPU-d"] {
            assert_eq!(select(&[(VISIBLE_DEVICES, list)]), None);
        }
    }
}
