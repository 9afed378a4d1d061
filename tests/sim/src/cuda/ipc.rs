//! The 64-byte handles with which processes share allocations, pool allocations and events.
//!
//! The first export of an allocation moves it into a shared file. Unlike NVIDIA's driver, that waits for the pending
//! work of its context.

use std::os::unix::fs::FileExt;

use super::event::{EVENT_DISABLE_TIMING, EVENT_INTERPROCESS};
use super::memory::free_synchronously;
use crate::abi::{Address, Handle, In, Out};
use crate::error::*;
use crate::queue::synchronize_fences;
use crate::shared_memory::{IpcFile, READ_WRITE, SharedEvent, map_file, remap_to_file};
use crate::state::*;

const MEMORY_MAGIC: u64 = u64::from_le_bytes(*b"sim-ipcm");
const POOL_POINTER_MAGIC: u64 = u64::from_le_bytes(*b"sim-ipcp");
const EVENT_MAGIC: u64 = u64::from_le_bytes(*b"sim-ipce");
/// `CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS`.
const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// `CUipcMemHandle`, `CUipcEventHandle` and `CUmemPoolPtrExportData`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle {
    magic: u64,
    exporter_pid: u64,
    file_id: u64,
    bytes: usize,
    pool_id: u64,
    reserved: [u64; 3],
}

impl IpcHandle {
    fn new(magic: u64, file_id: u64, bytes: usize) -> Self {
        Self { magic, exporter_pid: std::process::id().into(), file_id, bytes, pool_id: 0, reserved: [0; 3] }
    }

    /// Checks that the handle has the type `magic` and comes from another process.
    fn check_importable(&self, magic: u64) -> Status {
        require(self.magic == magic, INVALID_HANDLE)?;
        require(self.exporter_pid != u64::from(std::process::id()), INVALID_CONTEXT)
    }
}

/// Backs the allocation that contains `address` with a shared file, if it satisfies `predicate`.
fn export_allocation(address: Address, magic: u64, predicate: fn(&Allocation) -> bool) -> Result<IpcHandle> {
    let mut driver = lock_driver()?;
    let allocation = driver.find_allocation(address).filter(|allocation| predicate(allocation)).ok_or(INVALID_VALUE)?;
    let (start, bytes) = (allocation.start, allocation.bytes);
    if allocation.ipc_file.is_none() {
        let fences = driver.create_context_fences(allocation.context);
        drop(driver);
        synchronize_fences(&fences)?;
        driver = lock_driver()?;
    }
    let allocation = driver.allocations.get_mut(&start).filter(|found| found.bytes == bytes).ok_or(INVALID_VALUE)?;
    let ipc_file = match allocation.ipc_file.take() {
        Some(ipc_file) => ipc_file,
        // SAFETY: the allocation owns this readable range, and no work that was queued before the export is running.
        None => unsafe {
            let ipc_file = IpcFile::create(bytes)?;
            let contents = std::slice::from_raw_parts(start as *const u8, bytes);
            ipc_file.file.write_all_at(contents, 0).or(Err(OUT_OF_MEMORY))?;
            remap_to_file(start, bytes, READ_WRITE, &ipc_file.file, 0)?;
            ipc_file
        },
    };
    Ok(IpcHandle::new(magic, allocation.ipc_file.insert(ipc_file).id, bytes))
}

impl Driver {
    /// Maps the exported allocation into the current context.
    fn import_allocation(&mut self, handle: &IpcHandle, kind: MemoryKind, origin: Origin) -> Result<Address> {
        let context = self.get_current_context()?;
        let start = map_file(&IpcFile::open(handle.file_id)?, handle.bytes)?;
        Ok(self.insert_allocation(context, start, handle.bytes, kind, origin).start)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: Address) -> Status {
    let is_exportable = |allocation: &Allocation| allocation.is_direct() && allocation.kind == MemoryKind::Device;
    handle.set(export_allocation(address, MEMORY_MAGIC, is_exportable)?)
}

/// Opening a handle again in the same context returns the same address, and needs another close.
#[unsafe(no_mangle)]
pub extern "C" fn cuIpcOpenMemHandle_v2(address: Out<Address>, handle: IpcHandle, flags: u32) -> Status {
    let mut driver = lock_driver()?;
    let context = driver.get_current_context()?;
    require(flags == LAZY_ENABLE_PEER_ACCESS && !address.is_null(), INVALID_VALUE)?;
    handle.check_importable(MEMORY_MAGIC)?;
    for allocation in driver.allocations.values_mut().filter(|allocation| allocation.context == context) {
        if let Origin::IpcImport { file_id, open_count } = &mut allocation.origin
            && *file_id == handle.file_id
        {
            *open_count += 1;
            return address.set(allocation.start);
        }
    }
    let origin = Origin::IpcImport { file_id: handle.file_id, open_count: 1 };
    address.set(driver.import_allocation(&handle, MemoryKind::Device, origin)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcCloseMemHandle(address: Address) -> Status {
    if let Some(Allocation { origin: Origin::IpcImport { open_count: open_count @ 2.., .. }, .. }) =
        lock_driver()?.allocations.get_mut(&address)
    {
        *open_count -= 1;
        return Ok(());
    }
    free_synchronously(address, |allocation| matches!(allocation.origin, Origin::IpcImport { .. }), INVALID_VALUE)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolExportPointer(handle: Out<IpcHandle>, address: Address) -> Status {
    let pool_id = {
        let mut driver = lock_driver()?;
        let Some(&Allocation { origin: Origin::Pool(PoolCharge { pool, .. }), .. }) = driver.allocations.get(&address)
        else {
            return Err(INVALID_VALUE);
        };
        let pool = driver.get_pool(pool)?;
        require(pool.handle_types != 0, INVALID_VALUE).and(Ok(pool.id))?
    };
    handle.set(IpcHandle { pool_id, ..export_allocation(address, POOL_POINTER_MAGIC, |_| true)? })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolImportPointer(address: Out<Address>, pool: Handle, handle: In<IpcHandle>) -> Status {
    let (mut driver, handle) = (lock_driver()?, handle.read()?);
    let pool = driver.get_pool(pool)?;
    require(handle.magic == POOL_POINTER_MAGIC && pool.is_imported && pool.id == handle.pool_id, INVALID_VALUE)?;
    require(!address.is_null(), INVALID_VALUE)?;
    let kind = MemoryKind::from_location(pool.location);
    address.set(driver.import_allocation(&handle, kind, Origin::PoolImport)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcGetEventHandle(handle: Out<IpcHandle>, event: Handle) -> Status {
    let mut driver = lock_driver()?;
    let shared = driver.get_event(event)?.shared.as_ref();
    handle.set(IpcHandle::new(EVENT_MAGIC, shared.and_then(|shared| shared.file.as_ref()).ok_or(INVALID_HANDLE)?.id, 0))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcOpenEventHandle(event: Out<Handle>, handle: IpcHandle) -> Status {
    let mut driver = lock_driver()?;
    require(!event.is_null(), INVALID_VALUE).and(handle.check_importable(EVENT_MAGIC))?;
    event.set(driver.create_event(EVENT_DISABLE_TIMING | EVENT_INTERPROCESS, Some(SharedEvent::open(handle.file_id)?))?)
}
