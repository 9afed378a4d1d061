//! The devices that a process may use, grouped by the worker that serves them.

use aws_lc_rs::digest::{SHA256, digest};
use outboard_lease::DeviceGroup;

use crate::identity_mask::DeviceIdentityMask;

/// The devices that one worker serves.
#[derive(Default)]
pub struct WorkerAssignment {
    /// `None` selects a server's unleased devices.
    pub(crate) lease: Option<DeviceGroup>,
    pub identity_mask: DeviceIdentityMask,
}

impl WorkerAssignment {
    /// The server of the leased devices.
    pub fn server(&self) -> Option<&str> {
        self.lease.as_ref().map(|group| group.server.as_str())
    }

    pub(crate) fn from_device_groups(groups: Vec<DeviceGroup>) -> Vec<Self> {
        let (has_several_workers, mut assignments) = (groups.len() > 1, Vec::<Self>::new());
        for group in groups {
            let hash = u128::from_le_bytes(digest(&SHA256, group.lease_ids.as_bytes()).as_ref().as_chunks().0[0]);
            let is_share = group.devices.iter().any(|device| device.is_share);
            let is_partial_gpu = is_share || group.devices.iter().any(|device| device.uuid.starts_with("MIG-"));
            let is_unused = |&domain: &u16| assignments.iter().all(|other| other.identity_mask.pci_domain != domain);
            // The top bit is set, because a low domain number may belong to a real bus of this machine.
            let unused_domain =
                (0..=u16::MAX).map(|step| 0x8000 | step.wrapping_add((hash >> 112) as u16)).find(is_unused);
            let identity_mask = DeviceIdentityMask {
                pci_domain: unused_domain.filter(|_| has_several_workers || is_partial_gpu).unwrap_or(0),
                uuid: if is_share { hash } else { 0 },
            };
            assignments.push(Self { lease: Some(group), identity_mask });
        }
        assignments
    }
}

/// A leased device, as the program sees it.
pub struct LeasedDevice {
    /// The index of the device's [`WorkerAssignment`].
    pub worker_index: usize,
    /// The device's ordinal in that worker.
    pub local_ordinal: u8,
    /// The masked UUID.
    pub uuid: String,
}

/// Returns the devices of all `assignments`, sorted by their ordinals in the program.
pub fn list_leased_devices(assignments: &[WorkerAssignment]) -> Vec<LeasedDevice> {
    let mut devices = Vec::new();
    for (worker_index, assignment) in assignments.iter().enumerate() {
        for (local_ordinal, device) in (0..=u8::MAX).zip(assignment.lease.iter().flat_map(|lease| &lease.devices)) {
            let mut uuid = device.uuid.clone().into_bytes();
            assignment.identity_mask.mask_uuid_text(&mut uuid);
            let uuid = String::from_utf8_lossy(&uuid).into();
            devices.push((device.ordinal, LeasedDevice { worker_index, local_ordinal, uuid }));
        }
    }
    devices.sort_by_key(|(ordinal, _)| *ordinal);
    devices.into_iter().map(|(_, device)| device).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const UUID: &str = "GPU-5f0c7a3e-0011-2233-4455-66778899aabb";

    /// Returns the masks of `worker_count` workers that each have one device.
    fn compute_masks(worker_count: usize, is_share: bool) -> Vec<DeviceIdentityMask> {
        let make_group = |index: usize| DeviceGroup {
            server: String::new(),
            lease_ids: index.to_string(),
            devices: vec![outboard_lease::Device { ordinal: 0, uuid: UUID.into(), memory: 1, is_share }],
        };
        let assignments = WorkerAssignment::from_device_groups((0..worker_count).map(make_group).collect());
        assignments.iter().map(|assignment| assignment.identity_mask).collect()
    }

    #[test]
    fn single_whole_gpu_is_not_masked() {
        assert!(!compute_masks(1, false)[0].is_active());
    }

    #[test]
    fn whole_gpus_keep_their_uuids() {
        assert!(compute_masks(2, false).iter().all(|mask| mask.uuid == 0 && mask.pci_domain != 0));
    }

    #[test]
    fn shares_get_distinct_identities() {
        let masks = compute_masks(16, true);
        assert_eq!(masks.iter().map(|mask| mask.pci_domain).collect::<BTreeSet<_>>().len(), 16);
        assert_eq!(masks.iter().map(|mask| mask.uuid).chain([0]).collect::<BTreeSet<_>>().len(), 17);
    }

    #[test]
    fn text_masks_match_binary_masks() {
        for mask in compute_masks(16, true) {
            let (mut uuid, mut bus_id) = (UUID.as_bytes().to_vec(), *b"00000001:3B:00.0");
            mask.mask_uuid_text(&mut uuid);
            mask.mask_bus_id(&mut bus_id);
            let binary_uuid = mask.mask_uuid(0x5f0c7a3e_0011_2233_4455_66778899aabb_u128.to_be_bytes());
            let digits = String::from_utf8(uuid[4..].to_vec()).unwrap().replace('-', "");
            assert_eq!(digits, format!("{:032x}", u128::from_be_bytes(binary_uuid)));
            assert_eq!(bus_id, format!("{:08X}:3B:00.0", mask.mask_pci_domain(1)).as_bytes());
            mask.mask_uuid_text(&mut uuid);
            assert_eq!(uuid, UUID.as_bytes());
        }
    }
}
