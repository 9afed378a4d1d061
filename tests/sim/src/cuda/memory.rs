//! Device, managed, pinned and registered memory.

use crate::abi::{Address, Handle, Out};
use crate::error::*;
use crate::machine::{MemoryCharge, get_device, get_free_memory};
use crate::queue::synchronize_fences;
use crate::shared_memory::{READ_WRITE, map_anonymous};
use crate::state::*;

const PITCH_ALIGNMENT: usize = 512;
/// `CU_MEMHOSTALLOC_DEVICEMAP`.
const HOST_DEVICE_MAP: u32 = 2;

impl Driver {
    pub fn allocate_memory(&mut self, context: Handle, bytes: usize, kind: MemoryKind) -> Result<Address> {
        require(bytes != 0, INVALID_VALUE)?;
        let device = get_device(self.get_context(context)?.device)?;
        require(bytes <= device.memory_bytes, OUT_OF_MEMORY)?;
        let _charge = (kind == MemoryKind::Device).then(|| MemoryCharge::new(device, bytes)).transpose()?;
        let start = map_anonymous(0, bytes, READ_WRITE)?;
        Ok(self.insert_allocation(context, start, bytes, kind, Origin::Direct { _charge }).start)
    }

    /// Takes ownership of the mapped range at `start`. The allocation's device is that of `context`, or 0 without one.
    pub fn insert_allocation(
        &mut self,
        context: Handle,
        start: Address,
        bytes: usize,
        kind: MemoryKind,
        origin: Origin,
    ) -> &mut Allocation {
        let (id, device) = (self.create_handle(), self.contexts.get(&context).map_or(0, |context| context.device));
        let allocation =
            Allocation { start, bytes, kind, context, device, id, origin, ipc_file: None, hints: Vec::new() };
        self.allocations.entry(start).insert_entry(allocation).into_mut()
    }

    /// Returns the last allocation that overlaps `start..end`.
    pub fn find_overlapping_allocation(&self, start: Address, end: Address) -> Option<&Allocation> {
        self.allocations.range(..end).next_back().map(|(_, last)| last).filter(|last| last.end() > start)
    }

    pub fn find_allocation(&self, address: Address) -> Option<&Allocation> {
        self.find_overlapping_allocation(address, address.checked_add(1)?)
    }

    /// Checks that the GPU can access the range, and returns the allocation at its start. Only mappings of physical
    /// memory can be adjacent within one range.
    pub fn check_range(&self, start: Address, bytes: usize) -> Result<&Allocation> {
        let first = self.find_allocation(start).ok_or(INVALID_VALUE)?;
        let end = start.checked_add(bytes).ok_or(INVALID_VALUE)?;
        if !matches!(first.origin, Origin::Mapping { .. }) {
            return require(end <= first.end(), INVALID_VALUE).and(Ok(first));
        }
        let mut checked_end = first.start;
        while checked_end < end {
            let Some(mapping @ Allocation { origin: Origin::Mapping { access, .. }, .. }) =
                self.allocations.get(&checked_end)
            else {
                return Err(INVALID_VALUE);
            };
            require(access.values().any(|&flags| flags != 0), INVALID_VALUE)?;
            checked_end = mapping.end();
        }
        Ok(first)
    }

    /// Removes the allocation that starts at `start`, if it satisfies `predicate`.
    pub fn remove_allocation(&mut self, start: Address, predicate: fn(&Allocation) -> bool) -> Option<Allocation> {
        self.allocations.get(&start).filter(|allocation| predicate(allocation))?;
        self.allocations.remove(&start)
    }
}

/// Whether `cuMemFree` and `cuMemFreeAsync` accept the allocation.
pub fn is_freeable(allocation: &Allocation) -> bool {
    match allocation.origin {
        Origin::Direct { .. } => !allocation.is_host(),
        Origin::Pool(_) | Origin::PoolImport => true,
        Origin::IpcImport { .. } | Origin::Mapping { .. } => false,
    }
}

fn allocate_in_current_context(out: Out<Address>, bytes: usize, kind: MemoryKind) -> Status {
    require(!out.is_null(), INVALID_VALUE)?;
    let mut driver = lock_driver()?;
    let context = driver.get_current_context()?;
    driver.check_capture_unsafe_call()?;
    out.set(driver.allocate_memory(context, bytes, kind)?)
}

/// Frees the allocation at `start` after all work of its context, as NVIDIA's driver does. Returns `not_found_error`
/// unless there is one that satisfies `predicate`.
pub fn free_synchronously(start: Address, predicate: fn(&Allocation) -> bool, not_found_error: Error) -> Status {
    let mut driver = lock_driver()?;
    driver.get_current_context()?;
    driver.check_capture_unsafe_call()?;
    let allocation = driver.remove_allocation(start, predicate).ok_or(not_found_error)?;
    let fences = driver.create_context_fences(allocation.context);
    drop(driver);
    synchronize_fences(&fences)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    let mut driver = lock_driver()?;
    let context = driver.get_current_context()?;
    let device = get_device(driver.get_context(context)?.device)?;
    free.set_if_non_null(get_free_memory(device));
    total.set_if_non_null(device.memory_bytes);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: Out<Address>, bytes: usize) -> Status {
    allocate_in_current_context(address, bytes, MemoryKind::Device)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocPitch_v2(
    address: Out<Address>,
    pitch: Out<usize>,
    width: usize,
    height: usize,
    element_bytes: u32,
) -> Status {
    require(matches!(element_bytes, 4 | 8 | 16), INVALID_VALUE)?;
    let padded_width = width.checked_next_multiple_of(PITCH_ALIGNMENT).ok_or(OUT_OF_MEMORY)?;
    pitch.set(padded_width)?;
    allocate_in_current_context(address, padded_width.saturating_mul(height), MemoryKind::Device)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: Address) -> Status {
    if address == 0 {
        return lock_driver()?.get_current_context().map(drop);
    }
    free_synchronously(address, is_freeable, INVALID_VALUE)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocManaged(address: Out<Address>, bytes: usize, flags: u32) -> Status {
    require(matches!(flags, 1 | 2), INVALID_VALUE)?;
    allocate_in_current_context(address, bytes, MemoryKind::Managed)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostAlloc(address: Out<Address>, bytes: usize, flags: u32) -> Status {
    require(flags < 8, INVALID_VALUE)?;
    allocate_in_current_context(address, bytes, MemoryKind::Pinned(flags))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocHost_v2(address: Out<Address>, bytes: usize) -> Status {
    allocate_in_current_context(address, bytes, MemoryKind::Pinned(0))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeHost(address: Address) -> Status {
    let is_pinned =
        |allocation: &Allocation| allocation.is_direct() && matches!(allocation.kind, MemoryKind::Pinned(_));
    free_synchronously(address, is_pinned, INVALID_VALUE)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostRegister_v2(start: Address, bytes: usize, flags: u32) -> Status {
    let end = start.checked_add(bytes).filter(|_| start != 0 && bytes != 0 && flags < 16).ok_or(INVALID_VALUE)?;
    let mut driver = lock_driver()?;
    let context = driver.get_current_context()?;
    driver.check_capture_unsafe_call()?;
    match driver.find_overlapping_allocation(start, end).map(|allocation| allocation.kind) {
        Some(MemoryKind::Registered(_)) => Err(HOST_MEMORY_ALREADY_REGISTERED),
        Some(_) => Err(INVALID_VALUE),
        None => {
            let origin = Origin::Direct { _charge: None };
            driver.insert_allocation(context, start, bytes, MemoryKind::Registered(flags), origin);
            Ok(())
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostUnregister(start: Address) -> Status {
    let is_registered = |allocation: &Allocation| matches!(allocation.kind, MemoryKind::Registered(_));
    free_synchronously(start, is_registered, HOST_MEMORY_NOT_REGISTERED)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostGetDevicePointer_v2(device: Out<Address>, host: Address, flags: u32) -> Status {
    let mut driver = lock_driver()?;
    driver.get_current_context()?;
    require(flags == 0 && driver.check_range(host, 1)?.is_host(), INVALID_VALUE)?;
    device.set(host)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostGetFlags(out: Out<u32>, host: Address) -> Status {
    match lock_driver()?.check_range(host, 1)?.kind {
        MemoryKind::Pinned(flags) | MemoryKind::Registered(flags) => out.set(flags | HOST_DEVICE_MAP),
        MemoryKind::Device | MemoryKind::Managed => Err(INVALID_VALUE),
    }
}
