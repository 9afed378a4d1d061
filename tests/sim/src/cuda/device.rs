//! The identity and attributes of each visible device.

use crate::abi::{CStrPtr, Out};
use crate::attributes::get_attribute;
use crate::error::*;
use crate::machine::VISIBLE_DEVICES;
use crate::state::check_device;

fn write_string(out: Out<u8>, text: &str, capacity: i32) -> Status {
    out.set_string(text, usize::try_from(capacity).map_err(|_| INVALID_VALUE)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    check_device(0)?;
    count.set(VISIBLE_DEVICES.len().try_into().unwrap_or(0))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    check_device(ordinal)?;
    device.set(ordinal)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetName(name: Out<u8>, capacity: i32, device: i32) -> Status {
    write_string(name, &check_device(device)?.name, capacity)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) -> Status {
    uuid.set(check_device(device)?.uuid)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) -> Status {
    cuDeviceGetUuid_v2(uuid, device)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) -> Status {
    bytes.set(check_device(device)?.memory_bytes)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) -> Status {
    value.set(get_attribute(attribute, check_device(device)?.pci_bus()).ok_or(INVALID_VALUE)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetPCIBusId(id: Out<u8>, capacity: i32, device: i32) -> Status {
    write_string(id, &format!("0000:{:02X}:00.0", check_device(device)?.pci_bus()), capacity)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetByPCIBusId(device: Out<i32>, id: CStrPtr) -> Status {
    check_device(0)?;
    let id = id.get()?.to_string_lossy();
    device.set((0..).zip(&*VISIBLE_DEVICES).find(|(_, device)| device.has_pci_id(&id)).ok_or(INVALID_DEVICE)?.0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceCanAccessPeer(can_access: Out<i32>, device: i32, peer: i32) -> Status {
    check_device(device).and(check_device(peer))?;
    can_access.set(0)
}
