//! The application's device ordinals, and each device's primary context.

use std::sync::atomic::{AtomicBool, AtomicU32};

use outboard_calls::{Status, types::Device};
use parking_lot::ReentrantMutex;

use crate::error::CudaResult;

/// An ordinal that the driver rejects.
const INVALID_ORDINAL: Device = 1 << 20;

/// One of the application's devices.
pub struct DeviceState {
    pub worker_index: usize,
    /// The device's ordinal in its worker.
    local_ordinal: Device,
    pub primary_context: PrimaryContextState,
}

#[derive(Default)]
pub struct PrimaryContextState {
    /// Held during a retain, release or reset. It is reentrant because libraries' destructors call those again.
    pub lifecycle_lock: ReentrantMutex<()>,
    pub reference_count: AtomicU32,
    pub is_active: AtomicBool,
    pub flags: AtomicU32,
}

/// The application's devices, indexed by its ordinals.
pub struct DeviceMap(Box<[DeviceState]>);

impl DeviceMap {
    /// `devices` yields the worker index and local ordinal of each device, in the application's order.
    pub fn new(devices: impl IntoIterator<Item = (usize, Device)>) -> Self {
        let create_state = |(worker_index, local_ordinal)| DeviceState {
            worker_index,
            local_ordinal,
            primary_context: PrimaryContextState::default(),
        };
        Self(devices.into_iter().map(create_state).collect())
    }

    pub fn device_count(&self) -> Device {
        self.0.len().try_into().unwrap_or(Device::MAX)
    }

    #[inline]
    pub fn get(&self, ordinal: Device) -> CudaResult<&DeviceState> {
        usize::try_from(ordinal).ok().and_then(|index| self.0.get(index)).ok_or(Status::INVALID_DEVICE)
    }

    /// Whether the devices are exactly the `local_count` devices of the first worker, in its order.
    pub fn is_identity(&self, local_count: Device) -> bool {
        let devices = self.0.iter().map(|device| (device.worker_index, device.local_ordinal));
        devices.eq((0..local_count).map(|ordinal| (0, ordinal)))
    }

    /// Converts the application's `ordinal` to that of worker `worker_index`. Another worker's device becomes an
    /// invalid ordinal. Negative values, such as `CU_DEVICE_CPU`, are unchanged.
    pub fn to_local_ordinal(&self, worker_index: usize, ordinal: Device) -> Device {
        match self.get(ordinal) {
            Ok(device) if device.worker_index == worker_index => device.local_ordinal,
            _ if ordinal < 0 => ordinal,
            _ => INVALID_ORDINAL,
        }
    }

    /// The inverse of [`Self::to_local_ordinal`].
    pub fn to_application_ordinal(&self, worker_index: usize, local_ordinal: Device) -> CudaResult<Device> {
        let found = (0..)
            .zip(&self.0)
            .find(|(_, device)| (device.worker_index, device.local_ordinal) == (worker_index, local_ordinal));
        found.map(|(ordinal, _)| ordinal).or((local_ordinal < 0).then_some(local_ordinal)).ok_or(Status::INVALID_DEVICE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEVICES: [(usize, Device); 3] = [(1, 0), (0, 1), (0, 0)];

    #[test]
    fn ordinals_round_trip() {
        let devices = DeviceMap::new(DEVICES);
        for (ordinal, (worker_index, local_ordinal)) in (0..).zip(DEVICES).chain([(-1, (0, -1))]) {
            assert_eq!(devices.to_local_ordinal(worker_index, ordinal), local_ordinal);
            assert_eq!(devices.to_application_ordinal(worker_index, local_ordinal), Ok(ordinal));
        }
    }

    #[test]
    fn device_of_another_worker_is_invalid() {
        let devices = DeviceMap::new(DEVICES);
        assert_eq!(devices.to_local_ordinal(0, 0), INVALID_ORDINAL);
        assert_eq!(devices.to_application_ordinal(1, 1), Err(Status::INVALID_DEVICE));
    }

    #[test]
    fn identity_requires_every_device_in_order() {
        assert!(DeviceMap::new([(0, 0), (0, 1)]).is_identity(2));
        assert!(!DeviceMap::new([(0, 1), (0, 0)]).is_identity(2));
        assert!(!DeviceMap::new([(0, 0)]).is_identity(2));
    }
}
