//! Rewrites an encoded request for one worker of several.

use outboard_calls::{
    CallInfo, Frame, Role, Status, sys,
    types::{Access, Device, Enum, Handle, Location},
    wire::ARGUMENTS_OFFSET,
};

use crate::{error::CudaResult, state::devices::DeviceMap};

pub const LOCATION_DEVICE: Enum = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as Enum;

/// A part of a device. The low byte of its id is the device's ordinal.
const LOCATION_LOCALITY_DOMAIN: Enum = 6;

pub fn is_host_location(kind: Enum) -> bool {
    use sys::CUmemLocationType::{CU_MEM_LOCATION_TYPE_HOST, CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT};
    (CU_MEM_LOCATION_TYPE_HOST as Enum..=CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT as Enum).contains(&kind)
}

/// Returns the ordinal of the device at `location`, if that is a device or a part of one.
pub fn get_location_device(location: Location) -> Option<Device> {
    match location.kind {
        LOCATION_DEVICE => Some(location.id),
        LOCATION_LOCALITY_DOMAIN => Some(location.id & 0xff),
        _ => None,
    }
}

/// Returns `location` with its device's ordinal, if it has one, replaced by the result of `convert`.
pub fn convert_location(
    location: Location,
    convert: impl FnOnce(Device) -> CudaResult<Device>,
) -> CudaResult<Location> {
    let Some(device) = get_location_device(location) else { return Ok(location) };
    Ok(Location { id: location.id - device + convert(device)?, ..location })
}

/// Converts the device ordinals in `frame` to those of worker `worker_index`. Fails if `is_foreign` is true for any
/// handle among the arguments.
#[inline(never)]
pub unsafe fn localize_arguments(
    devices: &DeviceMap,
    worker_index: usize,
    info: &CallInfo,
    frame: &mut Frame,
    is_foreign: &dyn Fn(Handle) -> bool,
) -> CudaResult {
    for argument in info.arguments {
        let slot = ARGUMENTS_OFFSET + usize::from(argument.offset);
        match argument.role {
            Role::Stream | Role::Object | Role::Function | Role::Library if is_foreign(frame.get(slot)) => {
                return Err(Status::INVALID_HANDLE);
            }
            Role::Device => frame.set(slot, devices.to_local_ordinal(worker_index, frame.get(slot))),
            Role::LocationAt(offset) if frame.get::<usize>(slot) != 0 => {
                localize_locations(devices, worker_index, frame, frame.get::<usize>(slot) + usize::from(offset), 1);
            }
            Role::AccessList if frame.get::<usize>(slot) != 0 => {
                localize_locations(devices, worker_index, frame, frame.get(slot), frame.get(slot + size_of::<usize>()));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Converts the location at offset `first` of `frame`, or the locations in `count` access descriptors there.
pub unsafe fn localize_locations(
    devices: &DeviceMap,
    worker_index: usize,
    frame: &mut Frame,
    first: usize,
    count: usize,
) {
    for offset in (first..).step_by(size_of::<Access>()).take(count) {
        if let Ok(local) =
            convert_location(frame.get(offset), |device| Ok(devices.to_local_ordinal(worker_index, device)))
        {
            frame.set(offset, local);
        }
    }
}

#[cfg(test)]
mod tests {
    use outboard_calls::{
        Call, slot,
        table::{cuDeviceGraphMemTrim, cuMemPoolDestroy, cuMemPoolSetAccess},
    };

    use super::*;

    const FOREIGN_HANDLE: Handle = 0xf00;

    /// Encodes `call` for worker 1, whose device 0 is the application's device 1.
    fn localize<C: Call>(call: C) -> CudaResult<Frame> {
        let (devices, mut frame) = (DeviceMap::new([(0, 0), (1, 0)]), Frame::default());
        // SAFETY: the tests' pointers are null or to their locals.
        unsafe {
            frame.start(call)?;
            localize_arguments(&devices, 1, C::INFO, &mut frame, &|handle| handle == FOREIGN_HANDLE)?;
        }
        Ok(frame)
    }

    #[test]
    fn device_argument_is_converted() {
        let frame = localize(cuDeviceGraphMemTrim { device: 1 }).unwrap();
        assert_eq!(frame.body(), [0; 4]);
    }

    #[test]
    fn only_device_locations_are_converted() {
        let access = [[LOCATION_DEVICE, 1, 3], [LOCATION_DEVICE + 1, 1, 3]];
        let frame = localize(cuMemPoolSetAccess { pool: 1, access: access[..].into(), count: 2 }).unwrap();
        // SAFETY: any bytes are valid integers.
        let encoded: [Access; 2] = unsafe { frame.get(frame.get(slot!(cuMemPoolSetAccess, access))) };
        assert_eq!(encoded, [[LOCATION_DEVICE, 0, 3], access[1]]);
    }

    #[test]
    fn locality_domain_keeps_its_index() {
        let converted =
            convert_location(Location { kind: LOCATION_LOCALITY_DOMAIN, id: 0x0103 }, |device| Ok(device - 2));
        assert_eq!(converted.map(|location| location.id), Ok(0x0101));
        assert!(!is_host_location(LOCATION_LOCALITY_DOMAIN));
    }

    #[test]
    fn foreign_handle_is_rejected() {
        assert_eq!(localize(cuMemPoolDestroy { pool: FOREIGN_HANDLE }).err(), Some(Status::INVALID_HANDLE));
    }
}
