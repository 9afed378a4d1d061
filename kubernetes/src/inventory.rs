//! Converts a server's status to the devices that Kubernetes may allocate. It does no I/O.

use outboard_protocol::lease::{Gpu, Lease, ServerStatus};
use outboard_types::limits::MIN_SHARE;
use serde_json::{Value, json};

use crate::claim::{MEMORY_CAPACITY, get_device_name};

/// The API server's limit on a string attribute.
const MAX_ATTRIBUTE_LEN: usize = 64;

#[derive(Default)]
pub struct ServerInventory {
    pub devices: Vec<Value>,
    /// Why each device is withheld, wholly or in part.
    pub restrictions: Vec<String>,
}

/// Kubernetes accounts for its own leases, so only `foreign_leases` reduce a device's capacity.
pub fn build_inventory(status: &ServerStatus, foreign_leases: &[&Lease]) -> ServerInventory {
    let mut inventory = ServerInventory::default();
    for (index, gpu) in status.gpus.iter().enumerate() {
        let leased = foreign_leases.iter().filter(|lease| lease.device == gpu.uuid).map(|lease| lease.memory).sum();
        let remainder = Gpu { leased, ..gpu.clone() };
        let restriction = match &gpu.unavailable_reason {
            Some(reason) => Some(reason.as_str()),
            None if leased > 0 => Some("leased outside Kubernetes"),
            None if gpu.unleased > 0 => Some("used by a program without a lease"),
            None => (gpu.reserved > 0).then_some("reserved for a waiting request"),
        };
        inventory.restrictions.extend(restriction.map(|reason| format!("{}/{index} ({reason})", status.node)));
        if remainder.free_bytes() >= MIN_SHARE.bytes() {
            inventory.devices.push(build_device(&status.node, &remainder));
        }
    }
    inventory
}

fn build_device(server: &str, gpu: &Gpu) -> Value {
    let to_attribute = |text: &str| json!({ "string": text[..text.floor_char_boundary(MAX_ATTRIBUTE_LEN)] });
    let memory = format!("{}Mi", gpu.free_bytes() >> 20);
    let mut device = json!({
        "name": get_device_name(gpu),
        "attributes": {
            "server": to_attribute(server),
            "model": to_attribute(&gpu.name),
            "uuid": to_attribute(&gpu.uuid),
            "profile": to_attribute(gpu.mig.as_deref().unwrap_or_default()),
            "whole": { "bool": gpu.is_free() },
        },
        "capacity": { MEMORY_CAPACITY: { "value": memory } },
    });
    if gpu.mig.is_none() {
        let range = json!({ "min": format!("{}Mi", MIN_SHARE.mib), "step": "1Mi" });
        device["allowMultipleAllocations"] = true.into();
        device["capacity"][MEMORY_CAPACITY]["requestPolicy"] = json!({ "default": memory, "validRange": range });
    }
    device
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_from_gpu(gpu: Gpu) -> ServerInventory {
        let gpus = vec![Gpu { uuid: "GPU-A".into(), memory: 80 << 30, ..gpu }];
        build_inventory(&ServerStatus { node: "n".into(), gpus, ..ServerStatus::default() }, &[])
    }

    #[test]
    fn own_leases_do_not_reduce_capacity() {
        let device = &build_from_gpu(Gpu { leased: 80 << 30, ..Gpu::default() }).devices[0];
        assert_eq!((&device["name"], &device["capacity"]["memory"]["value"]), (&json!("gpu-a"), &json!("81920Mi")));
    }

    #[test]
    fn partly_used_gpu_is_not_whole() {
        let device = &build_from_gpu(Gpu { unleased: 79 << 30, ..Gpu::default() }).devices[0];
        assert_eq!(device["attributes"]["whole"]["bool"], false);
        assert_eq!(device["capacity"]["memory"]["value"], "1024Mi");
    }

    #[test]
    fn faulty_gpu_is_withheld() {
        let inventory = build_from_gpu(Gpu { unavailable_reason: Some("not responding".into()), ..Gpu::default() });
        assert_eq!((inventory.devices.len(), inventory.restrictions), (0, vec!["n/0 (not responding)".to_owned()]));
    }

    #[test]
    fn mig_instance_is_not_shared() {
        let device = &build_from_gpu(Gpu { mig: Some("7g.80gb".into()), ..Gpu::default() }).devices[0];
        assert_eq!(device["attributes"]["profile"]["string"], "7g.80gb");
        assert!(device.get("allowMultipleAllocations").is_none());
    }
}
