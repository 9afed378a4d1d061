//! Physical allocations imported from other processes.
//!
//! NVML attributes an allocation to the process that created it, and to no process once that one has released it. Each
//! worker therefore reports how many imported bytes it has mapped.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use outboard_calls::types::{Address, Device, Handle};
use parking_lot::Mutex;

use super::usage::{DeviceBytes, sum_device_bytes};
use crate::daemon::Tenant;

pub struct ImportedMemory {
    tenant: Arc<Tenant>,
    /// The device of each imported allocation.
    handles: Mutex<BTreeMap<Handle, Device>>,
    /// The mappings of imported allocations, by start address.
    mappings: Mutex<BTreeMap<Address, DeviceBytes>>,
}

impl ImportedMemory {
    pub fn new(tenant: Arc<Tenant>) -> Self {
        Self { tenant, handles: Mutex::default(), mappings: Mutex::default() }
    }

    pub fn publish_counters(&self) {
        let mappings = self.mappings.lock();
        for (device, account) in (0..).zip(&self.tenant.accounts) {
            account.counters().imported_bytes.store(sum_device_bytes(device, mappings.values()), Relaxed);
        }
    }

    pub fn add_handle(&self, handle: Handle, device: Device) {
        self.handles.lock().insert(handle, device);
    }

    pub fn remove_handle(&self, handle: Handle) {
        self.handles.lock().remove(&handle);
    }

    /// Records a mapping of `handle`. Does nothing unless the handle was imported.
    pub fn add_mapping(&self, handle: Handle, address: Address, size: usize) {
        let Some(device) = self.handles.lock().get(&handle).copied() else { return };
        self.mappings.lock().insert(address, DeviceBytes { device, bytes: size as u64 });
        self.publish_counters();
    }

    /// Removes every mapping that starts in `addresses`.
    pub fn remove_mappings(&self, addresses: Range<Address>) {
        if self.mappings.lock().extract_if(addresses, |_, _| true).count() > 0 {
            self.publish_counters();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn imported_bytes_count_until_unmapped() {
        let tenant = Tenant::new_for_test("ada", 2);
        let get_counters = || [0, 1].map(|index| tenant.accounts[index].counters().imported_bytes.load(Relaxed));
        let imports = ImportedMemory::new(tenant.clone());
        imports.add_handle(7, 1);
        imports.add_mapping(7, 0x1000, 0x100);
        imports.add_mapping(8, 0x2000, 0x200);
        imports.remove_handle(7);
        assert_eq!(get_counters(), [0, 0x100]);
        imports.remove_mappings(0x1000..0x3000);
        assert_eq!(get_counters(), [0, 0]);
    }
}
