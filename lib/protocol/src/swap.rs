//! The shared-memory page through which the daemon and the workers of one swappable lease coordinate.
//!
//! A worker adds an allocation to its counters before it compares their sum with an allowance, and the daemon lowers an
//! allowance before it reads the counters again. With sequential consistency, at least one sees the other's change.
//!
//! Workers outlive an upgrade of the daemon, so moving a field increments [`crate::accounting::VERSION`].

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::{
    accounting::{Deadline, MAX_WORKERS_PER_ACCOUNT},
    lease::SwapBlocker,
    shared_page::{Futex, SharedPage},
};

/// What the daemon requires of a lease's workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum SwapCommand {
    /// Swap in as far as the allowance permits, and run calls once all memory is resident.
    Run = 1,
    /// Block new calls, and wait for the GPU to become idle.
    Pause = 2,
    /// Pause, and move all movable memory to the host.
    SwapOut = 3,
}

/// The counters of one worker. Sizes are in bytes.
#[repr(C, align(64))]
pub struct SwapCounters {
    /// 1 once the other counters are valid.
    pub has_reported: AtomicU32,
    /// 1 while calls are blocked and the GPU is idle.
    pub is_paused: AtomicU32,
    /// 1 while a call waits for the lease to run.
    pub is_waiting: AtomicU32,
    blocker: AtomicU32,
    /// The GPU memory that the worker holds when it is resident.
    pub total_bytes: AtomicU64,
    /// The part of `total_bytes` that cannot be moved.
    pub fixed_bytes: AtomicU64,
    /// The part of `total_bytes` that is in host memory.
    pub swapped_bytes: AtomicU64,
    /// The size of an allocation that waits for a higher allowance.
    pub requested_bytes: AtomicU64,
    /// The size of an allocation or export that waits for a higher allowance of fixed memory.
    pub requested_fixed_bytes: AtomicU64,
    /// The `CLOCK_MONOTONIC` time at which the worker last had a call or GPU work.
    pub last_active_micros: AtomicU64,
}

impl SwapCounters {
    pub fn get_blocker(&self) -> Option<SwapBlocker> {
        let value = self.blocker.load(SeqCst);
        SwapBlocker::ALL.into_iter().find(|&blocker| blocker as u32 == value)
    }

    pub fn set_blocker(&self, blocker: Option<SwapBlocker>) {
        self.blocker.store(blocker.map_or(0, |blocker| blocker as u32), SeqCst);
    }

    pub fn clear(&self) {
        let flags = [&self.has_reported, &self.is_paused, &self.is_waiting, &self.blocker];
        flags.iter().for_each(|flag| flag.store(0, SeqCst));
        let sizes = [&self.total_bytes, &self.fixed_bytes, &self.swapped_bytes];
        let others = [&self.requested_bytes, &self.requested_fixed_bytes, &self.last_active_micros];
        sizes.iter().chain(&others).for_each(|counter| counter.store(0, SeqCst));
    }
}

#[repr(C)]
pub struct SwapPage {
    /// A [`SwapCommand`], or 0 until a new daemon has given one.
    pub command: Futex,
    /// 1 while the swappable leases of the device do not all fit on it.
    pub is_oversubscribed: AtomicU32,
    /// Active while the daemon runs. [`SwapCommand::Pause`] expires with it.
    pub heartbeat: Deadline,
    /// The limit on the workers' resident memory.
    pub allowed_bytes: AtomicU64,
    /// The limit on the workers' fixed memory.
    pub allowed_fixed_bytes: AtomicU64,
    /// An amount of fixed memory that the daemon has denied, or 0.
    pub denied_fixed_bytes: AtomicU64,
    pub workers: [SwapCounters; MAX_WORKERS_PER_ACCOUNT],
}

// SAFETY: the page contains only atomics.
unsafe impl SharedPage for SwapPage {}

impl SwapPage {
    pub fn get_command(&self) -> Option<SwapCommand> {
        let value = self.command.get();
        [SwapCommand::Run, SwapCommand::Pause, SwapCommand::SwapOut]
            .into_iter()
            .find(|&command| command as u32 == value)
    }

    /// Makes the workers swap in, and run without further commands.
    pub fn remove_allowances(&self) {
        self.allowed_bytes.store(u64::MAX, SeqCst);
        self.allowed_fixed_bytes.store(u64::MAX, SeqCst);
        self.is_oversubscribed.store(0, SeqCst);
        self.command.set(SwapCommand::Run as u32);
    }

    /// Returns the saturating sum of one counter over all workers.
    pub fn sum_counters(&self, select: impl Fn(&SwapCounters) -> &AtomicU64) -> u64 {
        self.workers.iter().map(|worker| select(worker).load(SeqCst)).fold(0, u64::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn layout_matches_version_1() {
        assert_eq!((size_of::<SwapPage>(), size_of::<SwapCounters>()), (16_448, 64));
        assert_eq!([offset_of!(SwapPage, allowed_bytes), offset_of!(SwapCounters, swapped_bytes)], [16, 32]);
    }
}
