//! The list of a program's contexts and movable memory: what is needed to recreate that memory at the same addresses.
//! It holds only data, and makes no driver call.

use std::{collections::BTreeMap, ops::Range};

use outboard_calls::types::{Address, BrokerKey, Context, Enum, Handle};
use rangemap::RangeMap;

use crate::driver::virtual_memory::{Properties, READ_WRITE};

/// An allocation from `cuMemCreate`. It exists while it has a reference or a mapping.
pub struct PhysicalMemory {
    /// `None` while it is swapped out.
    pub driver_handle: Option<Handle>,
    pub size: usize,
    pub properties: Properties,
    /// The program's references. Memory that backs a linear allocation or a pool never has any.
    pub reference_count: usize,
    /// The program created it, and may retain it by address.
    pub is_visible: bool,
    /// Another process may have mapped it, so it is fixed.
    pub is_exported: bool,
    pub mapping_addresses: Vec<Address>,
}

#[derive(Clone, Copy)]
pub struct Mapping {
    pub handle: Handle,
    pub size: usize,
    pub offset: usize,
}

/// An allocation from `cuMemAlloc`, which has a mapping of its own.
#[derive(Clone, Copy)]
pub struct LinearAllocation {
    /// The requested size.
    pub size: usize,
    pub context: Context,
    /// `context` is a green context or the primary one, and the allocation lives as long as the primary one.
    pub is_primary: bool,
    /// The broker's key, once the allocation has an IPC handle.
    pub ipc_key: Option<BrokerKey>,
}

#[derive(Default)]
pub struct Inventory {
    /// The contexts that the program created, each with its number of `cuCtxAttach` references.
    pub created_contexts: BTreeMap<Context, usize>,
    /// Keyed by the handle that the program has. That is the address of the box, so it equals no other handle, and lies
    /// in the worker's address window, by which the client routes it.
    pub physical: BTreeMap<Handle, Box<PhysicalMemory>>,
    pub mappings: BTreeMap<Address, Mapping>,
    /// The device's access flags for the addresses of `mappings`.
    pub access: RangeMap<Address, Enum>,
    pub linear: BTreeMap<Address, LinearAllocation>,
    /// Mappings that were freed during a capture, when the worker cannot wait for their last use.
    pub deferred_frees: Vec<Address>,
}

impl Inventory {
    pub fn add_physical(&mut self, memory: PhysicalMemory) -> Handle {
        let memory = Box::new(memory);
        let handle = &raw const *memory as Handle;
        self.physical.insert(handle, memory);
        handle
    }

    /// Removes `handle` if it has no reference and no mapping.
    pub fn remove_if_unused(&mut self, handle: Handle) -> Option<Box<PhysicalMemory>> {
        let memory = self.physical.get(&handle)?;
        (memory.reference_count == 0 && memory.mapping_addresses.is_empty()).then(|| self.physical.remove(&handle))?
    }

    /// Does nothing unless the mapping's handle is in the inventory.
    pub fn add_mapping(&mut self, address: Address, mapping: Mapping) {
        if let Some(memory) = self.physical.get_mut(&mapping.handle) {
            memory.mapping_addresses.push(address);
            self.mappings.insert(address, mapping);
        }
    }

    /// Removes the mappings that start in `addresses`. Returns the memory that has become unused.
    pub fn remove_mappings(&mut self, addresses: Range<Address>) -> Vec<PhysicalMemory> {
        let removed: Vec<_> = self.mappings.extract_if(addresses, |_, _| true).collect();
        let remove_use = |(address, mapping): (Address, Mapping)| {
            self.access.remove(address..address + mapping.size);
            self.physical.get_mut(&mapping.handle)?.mapping_addresses.retain(|&other| other != address);
            self.remove_if_unused(mapping.handle).map(|memory| *memory)
        };
        removed.into_iter().filter_map(remove_use).collect()
    }

    pub fn set_access(&mut self, addresses: Range<Address>, flags: Enum) {
        let first_start = self.find_mapping(addresses.start).map_or(addresses.start, |(start, _)| start);
        for (&start, mapping) in self.mappings.range(first_start..addresses.end) {
            self.access.insert(start.max(addresses.start)..addresses.end.min(start + mapping.size), flags);
        }
    }

    /// Returns the start of the mapping that contains `address`, and the mapping.
    pub fn find_mapping(&self, address: Address) -> Option<(Address, Mapping)> {
        let (&start, &mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.size).then_some((start, mapping))
    }

    pub fn find_linear(&self, address: Address) -> Option<(Address, LinearAllocation)> {
        let (&start, &allocation) = self.linear.range(..=address).next_back()?;
        (address - start < allocation.size).then_some((start, allocation))
    }

    /// Returns the addresses of each mapping of `memory`, and its offset.
    pub fn list_mappings(&self, memory: &PhysicalMemory) -> Vec<(Range<Address>, usize)> {
        let get_mapping = |start: &Address| (*start..start + self.mappings[start].size, self.mappings[start].offset);
        memory.mapping_addresses.iter().map(get_mapping).collect()
    }

    /// Returns an address at which the device can read and write all of `memory`.
    pub fn find_copy_address(&self, memory: &PhysicalMemory) -> Option<Address> {
        let is_accessible = |addresses: &Range<Address>| {
            let run = self.access.get_key_value(&addresses.start);
            run.is_some_and(|(run, &flags)| flags == READ_WRITE && run.end >= addresses.end)
        };
        let mut mappings = self.list_mappings(memory).into_iter().map(|(addresses, _)| addresses);
        mappings
            .find(|addresses| addresses.len() == memory.size && is_accessible(addresses))
            .map(|addresses| addresses.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns an inventory with 16 bytes that have no reference, and are mapped at 0x100 and 0x200.
    fn create_inventory() -> (Inventory, Handle) {
        let (mut inventory, properties, mapping_addresses) = (Inventory::default(), Properties::default(), Vec::new());
        let handle = inventory.add_physical(PhysicalMemory {
            driver_handle: Some(7),
            size: 16,
            properties,
            reference_count: 0,
            is_visible: true,
            is_exported: false,
            mapping_addresses,
        });
        [0x100, 0x200]
            .into_iter()
            .for_each(|address| inventory.add_mapping(address, Mapping { handle, size: 16, offset: 0 }));
        (inventory, handle)
    }

    #[test]
    fn memory_lives_until_its_last_mapping_is_removed() {
        let (mut inventory, _) = create_inventory();
        assert_eq!([0x100..0x110, 0x200..0x300].map(|addresses| inventory.remove_mappings(addresses).len()), [0, 1]);
    }

    #[test]
    fn copy_address_is_writable() {
        let (mut inventory, handle) = create_inventory();
        inventory.set_access(0..0x300, 1);
        assert_eq!(inventory.find_copy_address(&inventory.physical[&handle]), None);
        inventory.set_access(0x108..0x300, READ_WRITE);
        assert_eq!(inventory.find_copy_address(&inventory.physical[&handle]), Some(0x200));
    }
}
