//! CUDA IPC handles for the allocations of swappable leases, which the driver's own handles cannot describe. Any worker
//! of the tenant can open one.

use std::{collections::BTreeMap, ops::Range};

use outboard_calls::table::prelude::*;
use parking_lot::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::quota::Quota;
use crate::{
    daemon::FdBrokerClient,
    driver::{self, virtual_memory},
    error::CudaResult,
};

const MAGIC: [u8; 16] = *b"outboard-ipc-mem";

/// The contents of a handle.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ExportedAllocation {
    magic: [u8; 16],
    key: BrokerKey,
    size: usize,
    exporter_pid: u64,
}

impl ExportedAllocation {
    pub fn new(key: BrokerKey, size: usize) -> Self {
        Self { magic: MAGIC, key, size, exporter_pid: std::process::id().into() }
    }

    /// Returns `None` for a handle of the driver.
    pub fn from_handle(handle: IpcHandle) -> Option<Self> {
        Some(zerocopy::transmute!(handle.bytes)).filter(|allocation: &Self| allocation.magic == MAGIC)
    }

    pub fn to_handle(self) -> IpcHandle {
        IpcHandle { bytes: zerocopy::transmute!(self) }
    }
}

struct Import {
    addresses: Range<Address>,
    open_count: usize,
}

#[derive(Default)]
pub struct IpcImports(Mutex<BTreeMap<BrokerKey, Import>>);

impl IpcImports {
    /// Opening an allocation again returns the same address, and needs another close.
    pub fn open(&self, allocation: ExportedAllocation, broker: &FdBrokerClient, quota: &Quota) -> CudaResult<Address> {
        let device = driver::get_current_device()?;
        if allocation.exporter_pid == u64::from(std::process::id()) {
            return Err(Status::INVALID_CONTEXT);
        }
        let mut imports = self.0.lock();
        if let Some(import) = imports.get_mut(&allocation.key) {
            import.open_count += 1;
            return Ok(import.addresses.start);
        }
        let handle = virtual_memory::import_memory(&broker.import_fd(allocation.key)?)?;
        let result = virtual_memory::map_at_new_addresses(handle, allocation.size, device).map(|addresses| {
            quota.imports.add_handle(handle, device);
            quota.imports.add_mapping(handle, addresses.start, addresses.len());
            quota.imports.remove_handle(handle);
            imports.entry(allocation.key).or_insert(Import { addresses, open_count: 1 }).addresses.start
        });
        virtual_memory::release_memory(handle).and(result)
    }

    /// Returns `None` if `address` did not come from [`Self::open`].
    pub fn close(&self, address: Address, quota: &Quota) -> Option<CudaResult> {
        let mut imports = self.0.lock();
        let (&key, import) = imports.iter_mut().find(|(_, import)| import.addresses.start == address)?;
        import.open_count -= 1;
        if import.open_count > 0 {
            return Some(Ok(()));
        }
        let addresses = imports.remove(&key)?.addresses;
        drop(imports);
        let result = driver::synchronize_context();
        quota.imports.remove_mappings(addresses.clone());
        virtual_memory::unmap_and_free_addresses(addresses);
        Some(result)
    }
}
