//! Memory pools and stream-ordered allocation.
//!
//! A pool accounts for reserved memory but does not reuse addresses, and releases memory above its threshold as soon as
//! a free executes. Allocations cannot be captured.

use std::sync::{Arc, Mutex};

use super::memory::is_freeable;
use crate::abi::{Address, Handle, In, Out};
use crate::error::*;
use crate::queue::Work;
use crate::shared_memory::{ExportableFile, READ_WRITE, generate_id, map_anonymous};
use crate::state::*;
use crate::sync::lock;

const POOL_FILE_MAGIC: u128 = u128::from_le_bytes(*b"sim-memory-pool.");

// The values of `CUmemPool_attribute` after the three reuse policies.
pub const RELEASE_THRESHOLD: u32 = 4;
pub const RESERVED_CURRENT: u32 = 5;
const RESERVED_HIGH: u32 = 6;
pub const USED_CURRENT: u32 = 7;
const USED_HIGH: u32 = 8;

/// The leading fields of `CUmemPoolProps`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct PoolProperties {
    pub allocation_type: u32,
    pub handle_types: u32,
    pub location: Location,
    pub win32_attributes: Address,
    pub max_bytes: usize,
}

/// Applies access descriptors to the `access` of memory at `memory_location`. No GPU here has peer access.
pub fn update_access(access: &mut AccessMap, memory_location: Location, descriptors: &[AccessDescriptor]) -> Status {
    let mut updated = access.clone();
    for descriptor in descriptors {
        let location = descriptor.location.validate()?;
        require(matches!(descriptor.flags, 0 | 1 | ACCESS_READ_WRITE), INVALID_VALUE)?;
        require(memory_location.is_host() || !location.is_host(), INVALID_VALUE)?;
        require(memory_location.is_host() || location == memory_location, INVALID_DEVICE)?;
        updated.insert(location, descriptor.flags);
    }
    *access = updated;
    Ok(())
}

impl Driver {
    pub fn get_pool(&mut self, pool: Handle) -> Result<&mut Pool> {
        self.pools.get_mut(&pool).ok_or(INVALID_VALUE)
    }

    fn create_pool(&mut self, location: Location, handle_types: u32, max_bytes: usize) -> Result<Handle> {
        let usage = PoolUsage { charge: location.charge_memory(0)?, ..PoolUsage::default() };
        let pool = Pool {
            id: generate_id(),
            location,
            handle_types,
            max_bytes,
            is_imported: false,
            reuse_policies: [1; 3],
            access: AccessMap::from([(location, ACCESS_READ_WRITE)]),
            usage: Arc::new(Mutex::new(usage)),
        };
        let handle = self.create_handle();
        self.pools.insert(handle, pool);
        Ok(handle)
    }

    fn get_default_pool(&mut self, location: Location) -> Result<Handle> {
        let location = location.validate()?;
        if !self.default_pools.contains_key(&location) {
            let pool = self.create_pool(location, 0, 0)?;
            self.default_pools.insert(location, pool);
        }
        Ok(self.default_pools[&location])
    }

    fn get_current_pool(&mut self, location: Location) -> Result<Handle> {
        self.current_pools.get(&location.validate()?).copied().map_or_else(|| self.get_default_pool(location), Ok)
    }

    fn set_current_pool(&mut self, location: Location, pool: Handle) -> Status {
        let location = location.validate()?;
        require(self.get_pool(pool).is_ok_and(|pool| pool.location == location && !pool.is_imported), INVALID_VALUE)?;
        self.current_pools.insert(location, pool);
        Ok(())
    }
}

/// Allocates from `pool`, or from the current pool of the stream's device.
fn allocate_async(out: Out<Address>, bytes: usize, pool: Option<Handle>, stream: Handle) -> Status {
    require(!out.is_null(), INVALID_VALUE)?;
    let mut driver = lock_driver()?;
    let stream = driver.resolve_stream(stream)?;
    driver.reject_stream_capture(stream)?;
    let context = driver.get_stream(stream)?.context;
    let device = driver.get_context(context)?.device;
    let handle = pool.map_or_else(|| driver.get_current_pool(Location::from_device(device)), Ok)?;
    let pool = driver.get_pool(handle)?;
    require(!pool.is_imported, INVALID_VALUE)?;
    if bytes == 0 {
        return out.set(0);
    }
    require(
        pool.max_bytes == 0 || lock(&pool.usage).used_bytes.saturating_add(bytes) <= pool.max_bytes,
        OUT_OF_MEMORY,
    )?;
    let (location, charge) = (pool.location, PoolCharge::new(handle, &pool.usage, bytes)?);
    let start = map_anonymous(0, bytes, READ_WRITE)?;
    let allocation =
        driver.insert_allocation(context, start, bytes, MemoryKind::from_location(location), Origin::Pool(charge));
    allocation.device = if location.is_host() { device } else { location.id };
    out.set(start)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocAsync(address: Out<Address>, bytes: usize, stream: Handle) -> Status {
    allocate_async(address, bytes, None, stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocFromPoolAsync(address: Out<Address>, bytes: usize, pool: Handle, stream: Handle) -> Status {
    allocate_async(address, bytes, Some(pool), stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync(address: Address, stream: Handle) -> Status {
    let mut driver = lock_driver()?;
    // Any error about the stream must precede the removal, because pending work may still use the allocation.
    driver.enqueue_work(stream, None, Work::keep_alive(()))?;
    if address == 0 {
        return Ok(());
    }
    let is_accepted = |allocation: &Allocation| is_freeable(allocation) && allocation.kind != MemoryKind::Managed;
    let allocation = driver.remove_allocation(address, is_accepted).ok_or(INVALID_VALUE)?;
    driver.enqueue_work(stream, None, Work::keep_alive(allocation)).map(drop)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolCreate(pool: Out<Handle>, properties: In<PoolProperties>) -> Status {
    let mut driver = lock_driver()?;
    let PoolProperties { allocation_type, handle_types, location, max_bytes, .. } = properties.read()?;
    require(allocation_type == ALLOCATION_TYPE_PINNED && !pool.is_null(), INVALID_VALUE)?;
    require(handle_types == 0 || (handle_types == HANDLE_TYPE_FD && location.kind != Location::HOST), NOT_SUPPORTED)?;
    pool.set(driver.create_pool(location.validate()?, handle_types, max_bytes)?)
}

/// Outstanding allocations stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolDestroy(pool: Handle) -> Status {
    let mut driver = lock_driver()?;
    require(driver.default_pools.values().all(|&default| default != pool), INVALID_VALUE)?;
    driver.current_pools.retain(|_, current| *current != pool);
    driver.pools.remove(&pool).map(drop).ok_or(INVALID_VALUE)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolTrimTo(pool: Handle, keep_bytes: usize) -> Status {
    lock(&lock_driver()?.get_pool(pool)?.usage).trim(keep_bytes);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolGetAttribute(pool: Handle, attribute: u32, value: Address) -> Status {
    let mut driver = lock_driver()?;
    let pool = driver.get_pool(pool)?;
    let usage = lock(&pool.usage);
    Out::from_address(value).set(match attribute {
        1..=3 => return Out::from_address(value).set(pool.reuse_policies[attribute as usize - 1]),
        RELEASE_THRESHOLD => usage.release_threshold,
        RESERVED_CURRENT => usage.reserved_bytes,
        RESERVED_HIGH => usage.peak_reserved_bytes,
        USED_CURRENT => usage.used_bytes,
        USED_HIGH => usage.peak_used_bytes,
        _ => return Err(INVALID_VALUE),
    })
}

/// A high watermark can only be reset, by setting it to 0.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: Address) -> Status {
    let mut driver = lock_driver()?;
    let Pool { reuse_policies, usage, .. } = driver.get_pool(pool)?;
    let (mut usage, wide_value) = (lock(usage), In::<usize>::from_address(value));
    match attribute {
        1..=3 => reuse_policies[attribute as usize - 1] = In::from_address(value).read()?,
        RELEASE_THRESHOLD => usage.release_threshold = wide_value.read()?,
        RESERVED_HIGH if wide_value.read()? == 0 => usage.peak_reserved_bytes = usage.reserved_bytes,
        USED_HIGH if wide_value.read()? == 0 => usage.peak_used_bytes = usage.used_bytes,
        _ => return Err(INVALID_VALUE),
    }
    Ok(())
}

/// The flags are stored and not enforced.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolSetAccess(pool: Handle, descriptors: In<AccessDescriptor>, count: usize) -> Status {
    let mut driver = lock_driver()?;
    let pool = driver.get_pool(pool)?;
    update_access(&mut pool.access, pool.location, &descriptors.to_vec(count)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolGetAccess(flags: Out<u32>, pool: Handle, location: In<Location>) -> Status {
    flags.set(lock_driver()?.get_pool(pool)?.access.get(&location.read()?.validate()?).copied().unwrap_or(0))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetDefaultMemPool(pool: Out<Handle>, device: i32) -> Status {
    pool.set(lock_driver()?.get_default_pool(Location::from_device(device))?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetMemPool(pool: Out<Handle>, device: i32) -> Status {
    pool.set(lock_driver()?.get_current_pool(Location::from_device(device))?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceSetMemPool(device: i32, pool: Handle) -> Status {
    lock_driver()?.set_current_pool(Location::from_device(device), pool)
}

fn read_pool_location(location: In<Location>, allocation_type: u32) -> Result<Location> {
    require(allocation_type == ALLOCATION_TYPE_PINNED, NOT_SUPPORTED).and(location.read())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetDefaultMemPool(pool: Out<Handle>, location: In<Location>, allocation_type: u32) -> Status {
    pool.set(lock_driver()?.get_default_pool(read_pool_location(location, allocation_type)?)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetMemPool(pool: Out<Handle>, location: In<Location>, allocation_type: u32) -> Status {
    pool.set(lock_driver()?.get_current_pool(read_pool_location(location, allocation_type)?)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemSetMemPool(location: In<Location>, allocation_type: u32, pool: Handle) -> Status {
    lock_driver()?.set_current_pool(read_pool_location(location, allocation_type)?, pool)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolExportToShareableHandle(fd: Out<i32>, pool: Handle, handle_type: u32, flags: u64) -> Status {
    let mut driver = lock_driver()?;
    let pool = driver.get_pool(pool)?;
    require(handle_type == HANDLE_TYPE_FD && pool.handle_types == handle_type, INVALID_VALUE)?;
    require(flags == 0 && !pool.is_imported && !fd.is_null(), INVALID_VALUE)?;
    let header = [POOL_FILE_MAGIC, pool.id.into(), pool.location.encode_for_export()?, 0];
    fd.set(ExportableFile::create(header, 0)?.export()?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolImportFromShareableHandle(
    out: Out<Handle>,
    fd: usize,
    handle_type: u32,
    flags: u64,
) -> Status {
    let mut driver = lock_driver()?;
    require(handle_type == HANDLE_TYPE_FD && flags == 0 && !out.is_null(), INVALID_VALUE)?;
    let (_, [POOL_FILE_MAGIC, id, location, _]) = ExportableFile::import(fd)? else { return Err(INVALID_VALUE) };
    let handle = driver.create_pool(Location::decode_from_export(location)?, handle_type, 0)?;
    let pool = driver.get_pool(handle)?;
    (pool.id, pool.is_imported) = (id.try_into().or(Err(INVALID_VALUE))?, true);
    out.set(handle)
}
