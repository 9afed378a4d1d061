//! Allocates and frees movable memory, and keeps the inventory and the counters consistent with the driver.

use std::{cell::Cell, ops::Range, sync::Arc, time::Duration};

use outboard_calls::table::{prelude::*, *};
use outboard_protocol::Secret;
use parking_lot::Mutex;

use super::{
    freed_memory::FreedMemory,
    inventory::{Inventory, LinearAllocation, Mapping, PhysicalMemory},
};
use crate::{
    daemon::{
        DeviceAccount, FdBrokerClient, Tenant,
        swap_account::{Mobility, SwapAccount},
    },
    driver::{
        self,
        virtual_memory::{self, Properties, READ_WRITE},
    },
    error::CudaResult,
    services::{
        ipc_imports::ExportedAllocation,
        quota::{AllocationLock, MemoryLimiter, sizes::BLOCK_BYTES},
    },
};

/// The ordinal of a swappable worker's only device.
pub const DEVICE: Device = 0;

pub struct Allocator {
    pub inventory: Mutex<Inventory>,
    freed_memory: FreedMemory,
    tenant: Arc<Tenant>,
    limiter: Arc<MemoryLimiter>,
}

/// Returns the primary context, if it is active.
fn find_primary_context() -> Option<Context> {
    let mut flags = 0;
    // SAFETY: each pointer refers to a local.
    unsafe {
        let is_active =
            driver::query(|active| cuDevicePrimaryCtxGetState { device: DEVICE, flags: (&mut flags).into(), active });
        is_active.ok().filter(|&is_active| is_active != 0)?;
        let context = driver::query(|context| cuDevicePrimaryCtxRetain { context, device: DEVICE }).ok()?;
        let _ = driver::call(cuDevicePrimaryCtxRelease_v2 { device: DEVICE });
        Some(context)
    }
}

impl Allocator {
    pub fn new(tenant: &Arc<Tenant>, limiter: Arc<MemoryLimiter>) -> Option<Self> {
        tenant.get_account(DEVICE)?.swap.as_ref()?;
        Some(Self {
            inventory: Mutex::default(),
            freed_memory: FreedMemory::default(),
            tenant: tenant.clone(),
            limiter,
        })
    }

    #[inline]
    pub fn account(&self) -> &DeviceAccount {
        &self.tenant.accounts[0]
    }

    #[inline]
    pub fn swap_account(&self) -> &SwapAccount {
        self.account().swap.as_ref().expect("`new` has checked it")
    }

    /// Returns every context, except green ones, whose work belongs to the primary context.
    pub fn list_contexts(&self) -> Vec<Context> {
        find_primary_context().into_iter().chain(self.inventory.lock().created_contexts.keys().copied()).collect()
    }

    /// Creates physical memory under the limit, with one reference if it `is_visible`. Returns the program's handle and the
    /// driver's.
    pub fn create_physical(
        &self,
        size: usize,
        properties: Properties,
        is_visible: bool,
    ) -> CudaResult<(Handle, Handle)> {
        let (driver_handle, account) = (Cell::new(0), self.swap_account());
        let create = || {
            driver_handle.set(virtual_memory::create_memory(size, &properties)?);
            account.update_sizes(|sizes| sizes.physical += size as u64);
            Ok(())
        };
        let release = || {
            self.release_driver_memory(driver_handle.get(), size);
            Ok(())
        };
        match (!is_visible).then(|| self.freed_memory.take_block(size)).flatten() {
            Some(handle) => driver_handle.set(handle),
            None => self.limiter.run_allocation(DEVICE, Mobility::Movable, || size as u64, create, release)?,
        }
        let handle = self.inventory.lock().add_physical(PhysicalMemory {
            driver_handle: Some(driver_handle.get()),
            size,
            properties,
            reference_count: is_visible.into(),
            is_visible,
            is_exported: false,
            mapping_addresses: Vec::new(),
        });
        Ok((handle, driver_handle.get()))
    }

    /// The lock keeps a measurement from seeing only one of the two changes.
    fn release_driver_memory(&self, driver_handle: Handle, movable_size: usize) {
        let _lock = AllocationLock::acquire(self.account());
        let _ = virtual_memory::release_memory(driver_handle);
        self.swap_account().update_sizes(|sizes| sizes.physical -= movable_size as u64);
    }

    fn destroy_physical(&self, memory: &PhysicalMemory) {
        let driver_handle = memory.driver_handle.expect("memory is freed only while it is resident");
        self.release_driver_memory(driver_handle, if memory.is_exported { 0 } else { memory.size });
    }

    /// Releases the memory that was freed at least `age` ago. Returns `false` if there is none.
    pub fn release_freed_memory(&self, age: Duration) -> bool {
        let blocks = self.freed_memory.take_older_than(age);
        blocks.iter().for_each(|block| self.release_driver_memory(block.driver_handle, block.size));
        !blocks.is_empty()
    }

    /// Returns the driver's current handle for the program's `handle`, which may be one that the worker did not create.
    pub fn to_driver_handle(&self, handle: Handle) -> Handle {
        self.inventory.lock().physical.get(&handle).and_then(|memory| memory.driver_handle).unwrap_or(handle)
    }

    /// Returns `None` if the worker did not create `handle`.
    pub fn release_reference(&self, handle: Handle) -> Option<CudaResult> {
        let mut inventory = self.inventory.lock();
        let memory = inventory.physical.get_mut(&handle)?;
        let Some(reference_count) = memory.reference_count.checked_sub(1) else {
            return Some(Err(Status::INVALID_VALUE));
        };
        memory.reference_count = reference_count;
        let unused = inventory.remove_if_unused(handle);
        drop(inventory);
        unused.inspect(|memory| self.destroy_physical(memory));
        Some(Ok(()))
    }

    /// Returns `None` if the worker did not create the memory at `address`.
    pub fn retain_by_address(&self, address: Address) -> Option<CudaResult<Handle>> {
        let mut inventory = self.inventory.lock();
        let handle = inventory.find_mapping(address)?.1.handle;
        let memory = inventory.physical.get_mut(&handle)?;
        memory.reference_count += usize::from(memory.is_visible);
        Some(if memory.is_visible { Ok(handle) } else { Err(Status::INVALID_VALUE) })
    }

    /// Must follow the unmapping of `addresses`.
    pub fn remove_mappings(&self, addresses: Range<Address>) {
        let unused = self.inventory.lock().remove_mappings(addresses);
        unused.iter().for_each(|memory| self.destroy_physical(memory));
    }

    /// Makes `handle` fixed, if the worker created it and it can be exported. Returns the driver's handle.
    pub fn prepare_export(&self, handle: Handle) -> CudaResult<Handle> {
        if let Some(memory) = self.inventory.lock().physical.get_mut(&handle)
            && memory.properties.is_exportable()
            && !memory.is_exported
        {
            self.swap_account().claim_as_fixed(memory.size as u64)?;
            memory.is_exported = true;
        }
        Ok(self.to_driver_handle(handle))
    }

    /// Returns new, accessible memory of at least `size` bytes.
    pub fn allocate_segment(&self, size: usize) -> CudaResult<Range<Address>> {
        let size = (size as u64)
            .checked_next_multiple_of(BLOCK_BYTES)
            .and_then(|size| size.try_into().ok())
            .ok_or(Status::OUT_OF_MEMORY)?;
        let (handle, driver_handle) = self.create_physical(size, Properties::new_exportable(DEVICE), false)?;
        let result = virtual_memory::map_at_new_addresses(driver_handle, size, DEVICE);
        let mut inventory = self.inventory.lock();
        if let Ok(addresses) = &result {
            inventory.add_mapping(addresses.start, Mapping { handle, size, offset: 0 });
            inventory.set_access(addresses.clone(), READ_WRITE);
        } else if let Some(memory) = inventory.remove_if_unused(handle) {
            drop(inventory);
            self.destroy_physical(&memory);
        }
        result
    }

    /// No work may still use the segment at `address`.
    pub fn free_segment(&self, address: Address) {
        self.unmap_segment(address).iter().for_each(|memory| self.destroy_physical(memory));
    }

    fn unmap_segment(&self, address: Address) -> Vec<PhysicalMemory> {
        let mut inventory = self.inventory.lock();
        let addresses = address..address + inventory.mappings[&address].size;
        let unused = inventory.remove_mappings(addresses.clone());
        drop(inventory);
        virtual_memory::unmap_and_free_addresses(addresses);
        unused
    }

    /// Allocates memory that belongs to the current context.
    pub fn allocate_linear(&self, size: usize) -> CudaResult<Address> {
        let context = driver::get_current_context()?;
        // This returns the error of a context that is missing or has failed.
        driver::get_free_memory()?;
        let address = driver::with_relaxed_capture(|| self.allocate_segment(size))?.start;
        let mut inventory = self.inventory.lock();
        let is_primary = !inventory.created_contexts.contains_key(&context);
        inventory.linear.insert(address, LinearAllocation { size, context, is_primary, ipc_key: None });
        Ok(address)
    }

    /// Ends the linear allocation at `address`, whose memory [`Self::free_deferred`] then frees.
    pub fn remove_linear(&self, address: Address) -> Option<LinearAllocation> {
        let mut inventory = self.inventory.lock();
        let allocation = inventory.linear.remove(&address)?;
        inventory.deferred_frees.push(address);
        Some(allocation)
    }

    /// Waits for all work, and frees the memory of the allocations that had ended before. No capture may be active.
    pub fn free_deferred(&self) -> CudaResult {
        let addresses = std::mem::take(&mut self.inventory.lock().deferred_frees);
        if addresses.is_empty() {
            return Ok(());
        }
        let result = self.synchronize_contexts();
        // Another program of the lease must be able to allocate the memory at once.
        let may_keep = self.swap_account().is_only_worker();
        for memory in addresses.into_iter().flat_map(|address| self.unmap_segment(address)) {
            match memory.driver_handle.filter(|_| may_keep && !memory.is_exported) {
                Some(driver_handle) => self.freed_memory.insert(driver_handle, memory.size),
                None => self.destroy_physical(&memory),
            }
        }
        result
    }

    /// Returns the current context's error.
    pub fn synchronize_contexts(&self) -> CudaResult {
        let current = driver::get_current_context()?;
        for context in self.list_contexts().into_iter().filter(|&context| context != current) {
            let _ = driver::with_context(context, driver::synchronize_context);
        }
        if current == 0 { Ok(()) } else { driver::synchronize_context() }
    }

    /// Frees the allocations of `created_context`, and of the primary context if that is no longer active. Returns the
    /// broker's keys of those that were exported.
    pub fn remove_context(&self, created_context: Option<Context>) -> Vec<BrokerKey> {
        let (has_primary, mut inventory) = (find_primary_context().is_some(), self.inventory.lock());
        inventory.created_contexts.retain(|&context, _| Some(context) != created_context);
        let has_ended = |_: &Address, allocation: &mut LinearAllocation| {
            if allocation.is_primary { !has_primary } else { Some(allocation.context) == created_context }
        };
        let removed: Vec<_> = inventory.linear.extract_if(.., has_ended).collect();
        drop(inventory);
        removed.iter().for_each(|&(address, _)| self.free_segment(address));
        removed.into_iter().filter_map(|(_, allocation)| allocation.ipc_key).collect()
    }

    /// Shares the linear allocation that contains `address` through `broker`. Returns `None` if there is none.
    pub fn export_linear(&self, address: Address, broker: &FdBrokerClient) -> Option<CudaResult<ExportedAllocation>> {
        let inventory = self.inventory.lock();
        let (start, allocation) = inventory.find_linear(address)?;
        let mapping = inventory.mappings[&start];
        drop(inventory);
        let export = || {
            let key = *Secret::random().as_bytes();
            broker.export_fd(key, virtual_memory::export_memory(self.prepare_export(mapping.handle)?)?)?;
            self.inventory.lock().linear.entry(start).and_modify(|allocation| allocation.ipc_key = Some(key));
            Ok(key)
        };
        Some(allocation.ipc_key.map_or_else(export, Ok).map(|key| ExportedAllocation::new(key, mapping.size)))
    }
}
