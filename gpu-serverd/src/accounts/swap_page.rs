//! The daemon's side of a swappable account's swap page. The tenant can write that page, so nothing read from it is used
//! to kill a worker.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use outboard_protocol::accounting::get_monotonic_microseconds;
use outboard_protocol::lease::SwapBlocker;
use outboard_protocol::swap::SwapCommand;

use super::account::{Account, SwapLimit};

/// The counters of an account's CUDA workers, combined. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct SwapReport {
    pub total: u64,
    pub fixed: u64,
    pub swapped: u64,
    pub requested: u64,
    pub requested_fixed: u64,
    /// A worker is not paused.
    pub is_running: bool,
    /// A worker is paused. It stays so until its last copy to the GPU has finished.
    pub is_paused: bool,
    /// A call waits for the lease to run.
    pub is_waiting: bool,
    /// A worker has not reported yet.
    pub is_incomplete: bool,
    pub blocker: Option<SwapBlocker>,
    /// A `CLOCK_MONOTONIC` time.
    pub last_active: Duration,
}

/// Sizes are in bytes.
pub struct SwapDirective {
    pub command: SwapCommand,
    pub allowed: u64,
    pub allowed_fixed: u64,
    pub denied_fixed: u64,
    pub is_oversubscribed: bool,
    /// The memory that all swappable leases of the device may use.
    pub device_capacity: u64,
}

impl Account {
    pub fn read_swap_report(&self) -> SwapReport {
        let (state, mut report) = (self.state.lock(), SwapReport::default());
        for (&index, _) in state.workers.iter().filter(|(_, worker)| worker.is_cuda) {
            let Some(page) = &self.swap_page else {
                // A release without swap has started this worker.
                let size = state.spec.limit_bytes.unwrap_or(0);
                return SwapReport { total: size, fixed: size, is_running: true, ..report };
            };
            let counters = &page.workers[index];
            if counters.has_reported.load(SeqCst) == 0 {
                report.is_incomplete = true;
                continue;
            }
            // A granted request is added to the total before it is cleared, so this order cannot miss it.
            for (sum, counter) in [
                (&mut report.requested, &counters.requested_bytes),
                (&mut report.requested_fixed, &counters.requested_fixed_bytes),
                (&mut report.swapped, &counters.swapped_bytes),
                (&mut report.total, &counters.total_bytes),
                (&mut report.fixed, &counters.fixed_bytes),
            ] {
                *sum = sum.saturating_add(counter.load(SeqCst));
            }
            let is_paused = counters.is_paused.load(SeqCst) != 0;
            (report.is_running, report.is_paused) = (report.is_running || !is_paused, report.is_paused || is_paused);
            report.is_waiting |= counters.is_waiting.load(SeqCst) != 0;
            report.blocker = report.blocker.or(counters.get_blocker());
            let last_active_micros = counters.last_active_micros.load(SeqCst).min(get_monotonic_microseconds());
            report.last_active = report.last_active.max(Duration::from_micros(last_active_micros));
        }
        report
    }

    pub fn write_swap_directive(&self, directive: SwapDirective) {
        let (Some(page), mut state) = (&self.swap_page, self.state.lock()) else { return };
        let SwapDirective { allowed, allowed_fixed, device_capacity, .. } = directive;
        state.swap_limit = Some(SwapLimit { allowed_bytes: allowed.max(allowed_fixed), device_capacity });
        // At the lease's full size, only the memory limit applies.
        let to_allowance = |bytes| if Some(bytes) >= state.spec.limit_bytes { u64::MAX } else { bytes };
        page.allowed_bytes.store(to_allowance(allowed), SeqCst);
        page.allowed_fixed_bytes.store(to_allowance(allowed_fixed), SeqCst);
        page.denied_fixed_bytes.store(directive.denied_fixed, SeqCst);
        page.is_oversubscribed.store(directive.is_oversubscribed.into(), SeqCst);
        page.heartbeat.set_active(true);
        page.command.set(directive.command as u32);
    }

    /// Lets the workers run without an allowance, because their lease is no longer known to be swappable.
    pub fn disable_swap(&self) {
        self.swap_page.iter().for_each(|page| page.remove_allowances());
    }
}
