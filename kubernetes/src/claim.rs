//! Reads this driver's devices from a ResourceClaim.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use outboard_protocol::lease::{DeviceRequest, Gpu};

use crate::settings::DRIVER_NAME;

/// The name of a device's capacity.
pub const MEMORY_CAPACITY: &str = "memory";

/// Returns the devices that this driver provides to `claim`, in the order of their CUDA ordinals. Each pool is a server.
pub fn list_allocated_devices(claim: &ResourceClaim) -> Vec<&DeviceRequestAllocationResult> {
    let results = claim.status.iter().flat_map(|status| &status.allocation).flat_map(|allocation| &allocation.devices);
    results.flat_map(|devices| devices.results.iter().flatten()).filter(|result| result.driver == DRIVER_NAME).collect()
}

/// Whether `claim` requests one of this driver's classes, and has no allocation.
pub fn is_waiting(claim: &ResourceClaim) -> bool {
    let requests = claim.spec.devices.iter().flat_map(|devices| devices.requests.iter().flatten());
    let mut classes = requests.flat_map(|request| {
        let alternatives = request.first_available.iter().flatten().map(|alternative| &alternative.device_class_name);
        request.exactly.iter().map(|exact| &exact.device_class_name).chain(alternatives)
    });
    classes.any(|class| class.strip_suffix(DRIVER_NAME).is_some_and(|prefix| prefix.ends_with('.')))
        && claim.status.as_ref().is_none_or(|status| status.allocation.is_none())
}

/// A device's name in Kubernetes must be a DNS label.
pub fn get_device_name(gpu: &Gpu) -> String {
    gpu.uuid.to_ascii_lowercase()
}

/// Returns the lease that provides the allocation `result` on `gpu`.
pub fn get_device_request(result: &DeviceRequestAllocationResult, gpu: &Gpu) -> Result<DeviceRequest> {
    ensure!(
        result.admin_access != Some(true),
        "the request {} has adminAccess, which is not supported",
        result.request
    );
    let quantity = result.consumed_capacity.as_ref().and_then(|capacity| capacity.get(MEMORY_CAPACITY));
    let parse = |text: &str| parse_quantity(text).with_context(|| format!("cannot parse the memory size {text:?}"));
    let memory = quantity.map(|quantity| parse(&quantity.0)).transpose()?;
    // The published capacity is rounded down to MiB.
    Ok(DeviceRequest::new(memory.filter(|bytes| bytes >> 20 < gpu.memory >> 20), gpu.mig.as_ref()))
}

/// Parses a whole number in the canonical form that the API server returns, such as `30Gi`, `30G` or `30e9`.
fn parse_quantity(text: &str) -> Option<u64> {
    let (digits, suffix) = text.split_at(text.find(|digit: char| !digit.is_ascii_digit()).unwrap_or(text.len()));
    let find_power =
        |suffixes: [&str; 6]| (0..).zip(suffixes).find_map(|(power, name)| (name == suffix).then_some(power));
    let factor = match (find_power(["", "Ki", "Mi", "Gi", "Ti", "Pi"]), find_power(["", "k", "M", "G", "T", "P"])) {
        (Some(power), _) => 1024u64.pow(power),
        (_, Some(power)) => 1000u64.pow(power),
        _ => 10u64.checked_pow(suffix.strip_prefix('e')?.parse().ok()?)?,
    };
    digits.parse::<u64>().ok()?.checked_mul(factor)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

    use super::*;

    #[test]
    fn quantities_are_parsed() {
        let expected = [7, 30 << 30, 30_000_000, 3000].map(Some);
        assert_eq!(["7", "30Gi", "30M", "3e3"].map(parse_quantity), expected);
        assert_eq!(["", "Gi", "-1", "1500m", "1.5Gi", "99999Pi", "1e99"].map(parse_quantity), [None; 7]);
    }

    #[test]
    fn full_capacity_is_whole_gpu() {
        let get_request = |memory: Option<&str>| {
            let consumed_capacity = memory.map(|text| [(MEMORY_CAPACITY.into(), Quantity(text.into()))].into());
            let result = DeviceRequestAllocationResult { consumed_capacity, ..Default::default() };
            get_device_request(&result, &Gpu { memory: (80 << 30) + 4096, ..Gpu::default() }).unwrap()
        };
        let expected = [DeviceRequest::Whole, DeviceRequest::Whole, DeviceRequest::Share { memory: 30 << 30 }];
        assert_eq!([None, Some("80Gi"), Some("30Gi")].map(get_request), expected);
    }
}
