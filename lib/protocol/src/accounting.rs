//! The shared-memory page that holds an account's limits and its workers' counters.
//!
//! The tenant can write the whole page. The daemon therefore kills workers only on the basis of its own state and
//! measurements, and the memfd is sealed against resizing.

use std::{
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use nix::time::ClockId;

use crate::shared_page::{Futex, PageMapping, SharedPage};

/// The version of the page layout. Workers outlive an upgrade of the daemon, so moving a field increments it.
pub const VERSION: u32 = 1;
pub const MAX_WORKERS_PER_ACCOUNT: usize = 256;
/// A priority flag: an account of higher priority has processes on the device. Workers then keep their queues minimal.
pub const OUTRANKED: u32 = 1;
/// A priority flag: an account of lower priority has processes on the device. Workers then ring the doorbell.
pub const OUTRANKING: u32 = 2;
const MAX_CO_TENANT_WORKERS: usize = 1024;

/// An optional limit in bytes. Zeroed memory means no limit.
#[repr(transparent)]
pub struct Limit(AtomicU64);

impl Limit {
    pub fn get(&self) -> Option<u64> {
        self.0.load(Relaxed).checked_sub(1)
    }

    pub fn set(&self, limit: Option<u64>) {
        self.0.store(limit.map_or(0, |bytes| bytes.saturating_add(1)), Relaxed);
    }
}

/// A flag that expires, stored as a `CLOCK_MONOTONIC` time. A process that dies with it set cannot block the others.
#[repr(transparent)]
pub struct Deadline(AtomicU64);

pub fn get_monotonic_microseconds() -> u64 {
    let now = ClockId::CLOCK_MONOTONIC.now().map_or(Duration::ZERO, Duration::from);
    now.as_micros().try_into().unwrap_or(u64::MAX)
}

impl Deadline {
    const TTL_MICROSECONDS: u64 = 500_000;

    pub fn is_active(&self) -> bool {
        get_monotonic_microseconds() < self.0.load(Relaxed)
    }

    pub fn set_active(&self, active: bool) {
        self.0.store(if active { get_monotonic_microseconds() + Self::TTL_MICROSECONDS } else { 0 }, Relaxed);
    }

    /// Activates the flag. Returns `false` if it was already active.
    pub fn try_activate(&self) -> bool {
        let now = get_monotonic_microseconds();
        self.0.fetch_update(Relaxed, Relaxed, |until| (until <= now).then_some(now + Self::TTL_MICROSECONDS)).is_ok()
    }
}

/// The counters of one worker.
#[repr(C, align(64))]
pub struct WorkerCounters {
    /// 0 if the slot is free.
    pub pid: AtomicU32,
    /// 1 while the worker has work queued on the GPU.
    pub busy: AtomicU32,
    /// 1 while throttling delays one of its launches.
    pub waiting: AtomicU32,
    /// The ID of its client's process, or 0 if that is unknown.
    pub client_pid: AtomicU32,
    pub pinned_bytes: AtomicU64,
    /// GPU memory that the driver will allocate later, at a point where the allocation cannot be rejected.
    pub reserved_bytes: AtomicU64,
    /// Other processes' allocations that the worker has mapped.
    pub imported_bytes: AtomicU64,
    pub received_bytes: AtomicU64,
    pub sent_bytes: AtomicU64,
    /// The machine and the PID namespace in which `client_pid` is valid.
    pub client_machine: AtomicU32,
    pub client_pid_namespace: AtomicU32,
}

impl WorkerCounters {
    pub fn clear(&self) {
        [&self.pid, &self.busy, &self.waiting, &self.client_pid].iter().for_each(|counter| counter.store(0, Relaxed));
        [&self.pinned_bytes, &self.reserved_bytes, &self.imported_bytes, &self.received_bytes, &self.sent_bytes]
            .iter()
            .for_each(|counter| counter.store(0, Relaxed));
    }
}

#[repr(C)]
pub struct AccountingPage {
    /// 1 while another account has processes on the device.
    pub shared: AtomicU32,
    pub memory_limit: Limit,
    pub pinned_limit: Limit,
    /// Active while another account is using the device. Workers then limit their launches in flight.
    pub contended_until: Deadline,
    /// Active while the account has exceeded its share of GPU time. Workers then delay launches.
    pub throttled_until: Deadline,
    /// Held by a worker between checking `memory_limit` and allocating.
    pub allocation_lock: Deadline,
    /// [`OUTRANKED`] and [`OUTRANKING`]. Release 0.1.0 has padding in place of this and the next field.
    pub priority_flags: AtomicU32,
    /// A worker changes it when its `busy` counter changes.
    pub doorbell: Futex,
    pub workers: [WorkerCounters; MAX_WORKERS_PER_ACCOUNT],
    /// Other tenants' workers whose memory counts against `memory_limit`. Unused entries are 0.
    co_tenant_pids: [AtomicU32; MAX_CO_TENANT_WORKERS],
}

impl AccountingPage {
    pub fn has_worker(&self, pid: u32) -> bool {
        pid != 0 && self.workers.iter().any(|worker| worker.pid.load(Relaxed) == pid)
    }

    pub fn has_co_tenant(&self, pid: u32) -> bool {
        pid != 0 && self.co_tenant_pids.iter().any(|entry| entry.load(Relaxed) == pid)
    }

    /// Replaces the co-tenant list. Retained PIDs keep their index, so a concurrent reader cannot miss one.
    pub fn set_co_tenants(&self, pids: &[u32]) {
        let mut added = pids.iter().copied().filter(|&pid| !self.has_co_tenant(pid));
        for entry in &self.co_tenant_pids {
            if !pids.contains(&entry.load(Relaxed)) {
                entry.store(added.next().unwrap_or(0), Relaxed);
            }
        }
    }

    /// Returns the saturating sum of one counter over all workers.
    pub fn sum_counters(&self, select: impl Fn(&WorkerCounters) -> &AtomicU64) -> u64 {
        self.workers.iter().map(|worker| select(worker).load(Relaxed)).fold(0, u64::saturating_add)
    }
}

// SAFETY: the page contains only atomics.
unsafe impl SharedPage for AccountingPage {}

pub type MappedPage = PageMapping<AccountingPage>;

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use nix::sys::memfd::{MFdFlags, memfd_create};

    use super::*;

    #[test]
    fn layout_matches_version_1() {
        macro_rules! offsets {
            ($type:ty: $($field:ident)*) => { [$(offset_of!($type, $field)),*] };
        }
        assert_eq!((VERSION, size_of::<AccountingPage>(), size_of::<WorkerCounters>()), (1, 20_544, 64));
        assert_eq!(
            offsets!(AccountingPage: shared memory_limit pinned_limit contended_until throttled_until allocation_lock workers co_tenant_pids),
            [0, 8, 16, 24, 32, 40, 64, 16_448]
        );
        assert_eq!(
            offsets!(WorkerCounters: pid busy waiting pinned_bytes reserved_bytes imported_bytes received_bytes sent_bytes),
            [0, 4, 8, 16, 24, 32, 40, 48]
        );
    }

    #[test]
    fn replace_keeps_the_address() {
        let (old, new) = (MappedPage::create().unwrap(), MappedPage::create().unwrap());
        let limit = &old.memory_limit;
        new.memory_limit.set(Some(0));
        assert_eq!(limit.get(), None);
        old.replace(&new.file().try_clone_to_owned().unwrap()).unwrap();
        assert_eq!(limit.get(), Some(0));
    }

    #[test]
    fn short_file_is_rejected() {
        let error = MappedPage::open(memfd_create("empty", MFdFlags::MFD_CLOEXEC).unwrap()).err().unwrap();
        assert_eq!(error.to_string(), "accounting page has 0 bytes, expected 20544");
    }

    #[test]
    fn retained_co_tenants_keep_their_index() {
        let page = MappedPage::create().unwrap();
        page.set_co_tenants(&[10, 20, 30]);
        page.set_co_tenants(&[30, 40]);
        assert_eq!([0, 1, 2].map(|index| page.co_tenant_pids[index].load(Relaxed)), [40, 0, 30]);
    }
}
