//! The driver's memory pools: those of the stream-ordered allocator, and the per-device pool for graph allocations.

use std::collections::BTreeMap;

use outboard_calls::table::{prelude::*, *};
use parking_lot::Mutex;
use sys::{CUgraphMem_attribute::*, CUmemPool_attribute::*};

use crate::{driver, error::CudaResult};

/// The device of each pool that the client has created.
#[derive(Default)]
pub struct PoolRegistry(Mutex<BTreeMap<Handle, Device>>);

impl PoolRegistry {
    pub fn insert(&self, pool: Handle, device: Device) {
        self.0.lock().insert(pool, device);
    }

    pub fn remove(&self, pool: Handle) {
        self.0.lock().remove(&pool);
    }

    /// Returns the device of a created pool, or of the default pool of one of the first `device_count` devices.
    pub fn find_device(&self, pool: Handle, device_count: usize) -> Option<Device> {
        let registered = self.0.lock().get(&pool).copied();
        registered.or_else(|| (0..).take(device_count).find(|&device| get_default_pool(device) == Ok(pool)))
    }

    /// Releases the unused memory of all pools on `device`, as the driver does when the GPU is full.
    pub fn trim_pools(&self, device: Device) {
        let pools: Vec<_> =
            self.0.lock().iter().filter(|&(_, &owner)| owner == device).map(|(&pool, _)| pool).collect();
        // SAFETY: neither call takes pointers.
        unsafe {
            for pool in pools.into_iter().chain(get_default_pool(device)) {
                let _ = driver::call(cuMemPoolTrimTo { pool, keep: 0 });
            }
            let _ = driver::call(cuDeviceGraphMemTrim { device });
        }
    }
}

fn get_default_pool(device: Device) -> CudaResult<Handle> {
    // SAFETY: `pool` is the only pointer.
    unsafe { driver::query(|pool| cuDeviceGetDefaultMemPool { pool, device }) }
}

pub fn get_current_pool(device: Device) -> CudaResult<Handle> {
    // SAFETY: `pool` is the only pointer.
    unsafe { driver::query(|pool| cuDeviceGetMemPool { pool, device }) }
}

fn get_pool_attribute(pool: Handle, attribute: sys::CUmemPool_attribute) -> u64 {
    let build_call =
        |value: Out<u64>| cuMemPoolGetAttribute { pool, attribute: attribute as Enum, value: Out(value.0.cast()) };
    // SAFETY: `value` is the only pointer, and no pool attribute is wider than 64 bits.
    unsafe { driver::query(build_call) }.unwrap_or(0)
}

pub fn get_reserved_bytes(pool: Handle) -> u64 {
    get_pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
}

pub fn get_unused_bytes(pool: Handle) -> u64 {
    get_reserved_bytes(pool).saturating_sub(get_pool_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT))
}

pub fn get_graph_reserved_bytes(device: Device) -> u64 {
    let attribute = CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT as Enum;
    // SAFETY: `value` is the only pointer.
    unsafe { driver::query(|value| cuDeviceGetGraphMemAttribute { device, attribute, value }) }.unwrap_or(0)
}
