//! The devices that CUDA enumerates in this process.

use std::sync::LazyLock;

use super::gpus::{Device, list_gpus};
use super::mig;
use crate::error::{INVALID_DEVICE, Result};

/// Indexed by ordinal. If any selected device is or has a MIG instance, the first such instance is the only device.
pub static VISIBLE_DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let selected = parse_visible_devices();
    let find_instance = |device: &Device| match device.is_mig_instance() {
        true => Some(device.clone()),
        false => mig::list_usable_instances(device.gpu_index).next().map(|instance| instance.to_device()),
    };
    match selected.iter().find_map(find_instance) {
        Some(instance) => vec![instance],
        None => selected.into_iter().filter(|device| mig::load_instances(device.gpu_index).is_none()).collect(),
    }
});

pub fn get_device(ordinal: i32) -> Result<&'static Device> {
    usize::try_from(ordinal).ok().and_then(|ordinal| VISIBLE_DEVICES.get(ordinal)).ok_or(INVALID_DEVICE)
}

/// Applies `CUDA_VISIBLE_DEVICES`: indices or UUIDs, up to the first invalid entry.
fn parse_visible_devices() -> Vec<Device> {
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else { return list_gpus().to_vec() };
    let parse_entry = |entry: &str| match entry.parse::<usize>() {
        Ok(index) => list_gpus().get(index).cloned(),
        Err(_) => (list_gpus().iter().find(|gpu| gpu.format_uuid() == entry).cloned())
            .or_else(|| Some(mig::find_instance_by_uuid(entry)?.to_device())),
    };
    list.split(',').map_while(parse_entry).collect()
}
