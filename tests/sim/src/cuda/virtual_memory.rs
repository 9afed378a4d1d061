//! Virtual memory management: address reservations, physical memory on a device or the host, and mappings.
//!
//! Physical memory is a memfd, so several mappings of it alias and it can be exported by file descriptor. The CPU and
//! the simulated GPU share page tables, so a mapping has the most permissive access of any location.

use std::sync::Arc;

use super::pool::update_access;
use crate::abi::{Address, Handle, In, Out};
use crate::error::*;
use crate::shared_memory::{ExportableFile, READ_WRITE, map_anonymous, remap_to_file};
use crate::state::*;

pub const GRANULARITY: usize = 2 << 20;
/// Like NVIDIA's driver, reservations prefer low addresses, which are outside a worker's address window.
const PREFERRED_BASE_ADDRESS: Address = 0x3_0200_0000;
const MEMORY_FILE_MAGIC: u128 = u128::from_le_bytes(*b"sim-physical-mem");

fn check_properties(properties: In<AllocationProperties>) -> Result<AllocationProperties> {
    let properties = properties.read()?;
    let AllocationProperties { allocation_type, handle_types, location, .. } = properties;
    require(allocation_type == ALLOCATION_TYPE_PINNED, INVALID_VALUE)?;
    require(handle_types == 0 || (handle_types == HANDLE_TYPE_FD && location.kind != Location::HOST), NOT_SUPPORTED)?;
    Ok(AllocationProperties { location: location.validate()?, ..properties })
}

fn is_valid_size(bytes: usize) -> bool {
    bytes != 0 && bytes.is_multiple_of(GRANULARITY)
}

/// Maps `bytes` of inaccessible memory with the given `alignment`, at `hint` if that range is free.
fn reserve_aligned(hint: Address, bytes: usize, alignment: usize) -> Result<Address> {
    // SAFETY: only ranges that were just mapped are unmapped.
    let unmap = |start: Address, end: Address| unsafe { libc::munmap(start as _, end - start) };
    let start = map_anonymous(hint, bytes, libc::PROT_NONE)?;
    if start.is_multiple_of(alignment) {
        return Ok(start);
    }
    unmap(start, start + bytes);
    let padded_start = map_anonymous(0, bytes.saturating_add(alignment), libc::PROT_NONE)?;
    let start = padded_start.next_multiple_of(alignment);
    unmap(padded_start, start);
    unmap(start + bytes, padded_start + bytes + alignment);
    Ok(start)
}

impl Driver {
    fn get_physical_memory(&self, handle: Handle) -> Result<&Arc<PhysicalMemory>> {
        self.physical_memory.get(&handle).map(|(memory, _)| memory).ok_or(INVALID_VALUE)
    }

    /// Adds a reference from the program to `memory`, and returns its handle.
    fn retain_physical_memory(&mut self, memory: Arc<PhysicalMemory>) -> Handle {
        let (memory, reference_count) = self.physical_memory.entry(memory.handle).or_insert((memory, 0));
        *reference_count += 1;
        memory.handle
    }

    fn is_reserved(&self, start: Address, end: Address) -> bool {
        let mut covered_end = start;
        while covered_end < end {
            match self.reservations.range(..=covered_end).next_back() {
                Some((&base, &bytes)) if base + bytes > covered_end => covered_end = base + bytes,
                _ => return false,
            }
        }
        true
    }

    /// Returns the start addresses of the mappings that exactly cover the range.
    fn list_mappings(&self, start: Address, bytes: usize) -> Result<Vec<Address>> {
        let end = start.checked_add(bytes).filter(|_| bytes != 0).ok_or(INVALID_VALUE)?;
        let (mut starts, mut covered_end) = (Vec::new(), start);
        while let Some(mapping @ Allocation { origin: Origin::Mapping { .. }, .. }) =
            self.allocations.get(&covered_end).filter(|_| covered_end < end)
        {
            starts.push(mapping.start);
            covered_end = mapping.end();
        }
        require(covered_end == end, INVALID_VALUE).and(Ok(starts))
    }

    fn find_mapping(&self, address: Address) -> Result<(&Arc<PhysicalMemory>, &AccessMap)> {
        match self.find_allocation(address) {
            Some(Allocation { origin: Origin::Mapping { memory, access }, .. }) => Ok((memory, access)),
            _ => Err(INVALID_VALUE),
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAllocationGranularity(
    granularity: Out<usize>,
    properties: In<AllocationProperties>,
    option: u32,
) -> Status {
    check_device(0).and(check_properties(properties)).and(require(option <= 1, INVALID_VALUE))?;
    granularity.set(GRANULARITY)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressReserve(
    out: Out<Address>,
    bytes: usize,
    alignment: usize,
    hint: Address,
    flags: u64,
) -> Status {
    let mut driver = lock_driver()?;
    require(is_valid_size(bytes) && (alignment == 0 || alignment.is_power_of_two()), INVALID_VALUE)?;
    require(flags == 0 && !out.is_null(), INVALID_VALUE)?;
    let highest_end = driver.reservations.last_key_value().map_or(PREFERRED_BASE_ADDRESS, |(base, bytes)| base + bytes);
    let start = reserve_aligned(if hint == 0 { highest_end } else { hint }, bytes, alignment.max(GRANULARITY))?;
    driver.reservations.insert(start, bytes);
    out.set(start)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressFree(start: Address, bytes: usize) -> Status {
    let mut driver = lock_driver()?;
    require(driver.reservations.get(&start) == Some(&bytes), INVALID_VALUE)?;
    require(driver.find_overlapping_allocation(start, start + bytes).is_none(), INVALID_VALUE)?;
    driver.reservations.remove(&start);
    // SAFETY: the reservation owned this range, and it has no mappings.
    unsafe { libc::munmap(start as _, bytes) };
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemCreate(
    out: Out<Handle>,
    bytes: usize,
    properties: In<AllocationProperties>,
    flags: u64,
) -> Status {
    let mut driver = lock_driver()?;
    let properties = check_properties(properties)?;
    require(is_valid_size(bytes) && flags == 0 && !out.is_null(), INVALID_VALUE)?;
    let _charge = properties.location.charge_memory(bytes)?;
    let header = [MEMORY_FILE_MAGIC, bytes as u128, properties.location.encode_for_export()?, 0];
    let (file, handle) = (ExportableFile::create(header, bytes)?, driver.create_handle());
    out.set(driver.retain_physical_memory(Arc::new(PhysicalMemory { handle, properties, bytes, file, _charge })))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRelease(handle: Handle) -> Status {
    let mut driver = lock_driver()?;
    let (_, reference_count) = driver.physical_memory.get_mut(&handle).ok_or(INVALID_VALUE)?;
    *reference_count -= 1;
    if *reference_count == 0 {
        driver.physical_memory.remove(&handle);
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRetainAllocationHandle(out: Out<Handle>, address: Address) -> Status {
    let mut driver = lock_driver()?;
    let memory = driver.find_mapping(address)?.0.clone();
    require(!out.is_null(), INVALID_VALUE)?;
    out.set(driver.retain_physical_memory(memory))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAllocationPropertiesFromHandle(out: Out<AllocationProperties>, handle: Handle) -> Status {
    out.set(lock_driver()?.get_physical_memory(handle)?.properties)
}

/// The mapping is inaccessible until `cuMemSetAccess`.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemMap(start: Address, bytes: usize, offset: usize, handle: Handle, flags: u64) -> Status {
    let mut driver = lock_driver()?;
    let (memory, end) = (driver.get_physical_memory(handle)?.clone(), start.checked_add(bytes).ok_or(INVALID_VALUE)?);
    require(is_valid_size(bytes) && start.is_multiple_of(GRANULARITY) && flags == 0, INVALID_VALUE)?;
    require(offset == 0 && bytes == memory.bytes, NOT_SUPPORTED)?;
    require(driver.is_reserved(start, end) && driver.find_overlapping_allocation(start, end).is_none(), INVALID_VALUE)?;
    // SAFETY: the range is reserved and has no mappings.
    unsafe { remap_to_file(start, bytes, libc::PROT_NONE, &memory.file.0, ExportableFile::DATA_OFFSET) }?;
    let (location, origin) = (memory.properties.location, Origin::Mapping { memory, access: AccessMap::new() });
    driver.insert_allocation(0, start, bytes, MemoryKind::from_location(location), origin).device = location.id;
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemUnmap(start: Address, bytes: usize) -> Status {
    let mut driver = lock_driver()?;
    for mapping_start in driver.list_mappings(start, bytes)? {
        driver.allocations.remove(&mapping_start);
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemSetAccess(
    start: Address,
    bytes: usize,
    descriptors: In<AccessDescriptor>,
    count: usize,
) -> Status {
    let mut driver = lock_driver()?;
    let descriptors = descriptors.to_vec(count)?;
    require(count != 0, INVALID_VALUE)?;
    for mapping_start in driver.list_mappings(start, bytes)? {
        let mapping = driver.allocations.get_mut(&mapping_start).ok_or(INVALID_VALUE)?;
        let Origin::Mapping { memory, access } = &mut mapping.origin else { return Err(INVALID_VALUE) };
        update_access(access, memory.properties.location, &descriptors)?;
        let protection = match access.values().max() {
            Some(&ACCESS_READ_WRITE) => READ_WRITE,
            Some(1) => libc::PROT_READ,
            _ => libc::PROT_NONE,
        };
        // SAFETY: the mapping owns this range.
        require(unsafe { libc::mprotect(mapping_start as _, mapping.bytes, protection) } == 0, OPERATING_SYSTEM)?;
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAccess(flags: Out<u64>, location: In<Location>, address: Address) -> Status {
    let driver = lock_driver()?;
    let (_, access) = driver.find_mapping(address)?;
    flags.set(access.get(&location.read()?.validate()?).copied().unwrap_or(0).into())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemExportToShareableHandle(fd: Out<i32>, handle: Handle, handle_type: u32, flags: u64) -> Status {
    let driver = lock_driver()?;
    let memory = driver.get_physical_memory(handle)?;
    require(handle_type == HANDLE_TYPE_FD && memory.properties.handle_types == handle_type, INVALID_VALUE)?;
    require(flags == 0 && !fd.is_null(), INVALID_VALUE)?;
    fd.set(memory.file.export()?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemImportFromShareableHandle(out: Out<Handle>, fd: usize, handle_type: u32) -> Status {
    let mut driver = lock_driver()?;
    require(handle_type == HANDLE_TYPE_FD && !out.is_null(), INVALID_VALUE)?;
    let (file, [MEMORY_FILE_MAGIC, bytes, location, _]) = ExportableFile::import(fd)? else {
        return Err(INVALID_VALUE);
    };
    let properties = AllocationProperties {
        allocation_type: ALLOCATION_TYPE_PINNED,
        handle_types: handle_type,
        location: Location::decode_from_export(location)?,
        ..AllocationProperties::default()
    };
    let (handle, bytes) = (driver.create_handle(), bytes.try_into().or(Err(INVALID_VALUE))?);
    out.set(driver.retain_physical_memory(Arc::new(PhysicalMemory { handle, properties, bytes, file, _charge: None })))
}
