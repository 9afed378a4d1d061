//! Measures an account's GPU memory.

use std::{
    collections::VecDeque,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use outboard_calls::types::Device;
use parking_lot::Mutex;

use crate::{daemon::DeviceAccount, driver::NvmlDevice, error::CudaResult};

#[derive(Clone, Copy)]
pub struct QuotaUsage {
    pub limit_bytes: u64,
    /// Everything that counts against the limit.
    pub used_bytes: u64,
    /// This process's part of `used_bytes`. `None` until it has a context.
    pub process_bytes: Option<u64>,
}

impl QuotaUsage {
    pub fn free_bytes(self) -> u64 {
        self.limit_bytes.saturating_sub(self.used_bytes)
    }

    pub fn exceeds_limit_by(self, margin_bytes: u64) -> bool {
        self.used_bytes > self.limit_bytes.saturating_add(margin_bytes)
    }
}

/// The memory of each process on a device, by process id.
pub type ProcessMemory = Vec<(u32, u64)>;

/// Listing processes takes NVML about 300 µs, and querying the free memory takes CUDA 7 µs. A recent list still holds if
/// the device has the same free memory as it had then.
#[derive(Default)]
pub struct ProcessMemoryCache(Mutex<VecDeque<CachedList>>);

struct CachedList {
    device: Device,
    free_bytes: usize,
    time: Instant,
    processes: ProcessMemory,
}

impl ProcessMemoryCache {
    /// Bounds how long one process's allocation can be hidden by another's equal free.
    const TTL: Duration = Duration::from_millis(100);

    const CAPACITY: usize = 4;

    pub fn get(&self, device: Device, free_bytes: usize) -> Option<ProcessMemory> {
        let is_current = |list: &&CachedList| {
            (list.device, list.free_bytes) == (device, free_bytes) && list.time.elapsed() < Self::TTL
        };
        self.0.lock().iter().find(is_current).map(|list| list.processes.clone())
    }

    /// Stores `processes`, which were listed just after `device` had `free_bytes`.
    pub fn insert(&self, device: Device, free_bytes: usize, processes: ProcessMemory) {
        let mut lists = self.0.lock();
        lists.truncate(Self::CAPACITY - 1);
        lists.push_front(CachedList { device, free_bytes, time: Instant::now(), processes });
    }
}

/// Computes the usage of `account` from the `processes` of its `device`.
pub fn compute_usage(
    account: &DeviceAccount,
    device: NvmlDevice,
    processes: &ProcessMemory,
    limit_bytes: u64,
) -> CudaResult<QuotaUsage> {
    let page = &account.page;
    let sum_processes = |is_included: &dyn Fn(u32) -> bool| -> u64 {
        processes.iter().filter(|&&(pid, _)| is_included(pid)).map(|&(_, bytes)| bytes).sum()
    };
    // Imported memory counts only up to the amount that NVML attributes to no process.
    let orphaned_bytes = match page.sum_counters(|worker| &worker.imported_bytes) {
        0 => 0,
        imported_bytes => imported_bytes.min(device.get_used_memory()?.saturating_sub(sum_processes(&|_| true))),
    };
    let measured_bytes = sum_processes(&|pid| page.has_worker(pid) || page.has_co_tenant(pid)) + orphaned_bytes;
    let own_pid = account.counters().pid.load(Relaxed);
    Ok(QuotaUsage {
        limit_bytes,
        used_bytes: measured_bytes.saturating_add(page.sum_counters(|worker| &worker.reserved_bytes)),
        process_bytes: processes.iter().find(|&&(pid, _)| pid == own_pid).map(|&(_, bytes)| bytes),
    })
}

/// A number of bytes on one device.
#[derive(Clone, Copy)]
pub struct DeviceBytes {
    pub device: Device,
    pub bytes: u64,
}

pub fn sum_device_bytes<'a>(device: Device, entries: impl Iterator<Item = &'a DeviceBytes>) -> u64 {
    entries.filter(|entry| entry.device == device).map(|entry| entry.bytes).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_is_keyed_by_device_and_free_memory() {
        let cache = ProcessMemoryCache::default();
        cache.insert(0, 5, vec![(7, 1)]);
        assert_eq!([cache.get(0, 4), cache.get(1, 5)], [None, None]);
    }
}
