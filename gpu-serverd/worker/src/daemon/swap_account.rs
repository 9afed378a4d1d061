//! A swappable worker's memory counters, and its claims on the allowances that the daemon gives its lease.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{Once, atomic::Ordering::SeqCst},
    time::Duration,
};

use outboard_calls::Status;
use outboard_protocol::{
    shared_page::PageMapping,
    swap::{SwapCounters, SwapPage},
};
use parking_lot::Mutex;

use crate::error::CudaResult;

/// Returned by a call that has had no effect, and must be repeated after [`SwapAccount::wait_for_allowance`]. It never
/// reaches the client.
pub const ALLOWANCE_EXCEEDED: Status = Status(-1);
pub const ALLOWANCE_POLL_INTERVAL: Duration = Duration::from_micros(500);
const MAX_CONTEXT_BYTES: u64 = 640 << 20;

/// Whether memory can be swapped out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mobility {
    Fixed,
    Movable,
}

/// In bytes.
#[derive(Clone, Copy, Default)]
pub struct MemorySizes {
    fixed: u64,
    /// Movable memory that has been claimed, and is being allocated.
    pending: u64,
    /// Movable memory from `cuMemCreate`, including `swapped_physical`.
    pub physical: u64,
    pub swapped_physical: u64,
    pub managed: u64,
    pub is_managed_swapped: bool,
    requested: u64,
    requested_fixed: u64,
}

impl MemorySizes {
    pub fn sum_swapped(&self) -> u64 {
        self.swapped_physical + if self.is_managed_swapped { self.managed } else { 0 }
    }

    fn compute_fixed(&self, process_bytes: u64) -> u64 {
        process_bytes.saturating_sub(self.physical - self.swapped_physical)
    }
}

pub struct SwapAccount {
    pub page: PageMapping<SwapPage>,
    worker_index: usize,
    sizes: Mutex<MemorySizes>,
    denial_logged: Once,
}

impl SwapAccount {
    pub fn open(page_file: OwnedFd, worker_index: usize) -> io::Result<Self> {
        let account = Self {
            page: PageMapping::open(page_file)?,
            worker_index,
            sizes: Mutex::default(),
            denial_logged: Once::new(),
        };
        account.update_sizes(|_| {});
        Ok(account)
    }

    pub fn counters(&self) -> &SwapCounters {
        &self.page.workers[self.worker_index]
    }

    pub fn is_only_worker(&self) -> bool {
        self.page.workers.iter().filter(|worker| worker.has_reported.load(SeqCst) != 0).count() <= 1
    }

    /// Switches to a restarted daemon's page. A daemon that gives none knows nothing of swap, so the worker swaps in.
    pub fn replace_page(&self, page_file: Option<&OwnedFd>) -> io::Result<()> {
        let sizes = self.sizes.lock();
        match page_file {
            Some(file) => self.page.replace(file)?,
            None => self.page.remove_allowances(),
        }
        self.publish_sizes(&sizes);
        Ok(())
    }

    fn publish_sizes(&self, sizes: &MemorySizes) {
        let counters = self.counters();
        counters.total_bytes.store(sizes.fixed + sizes.pending + sizes.physical + sizes.managed, SeqCst);
        counters.fixed_bytes.store(sizes.fixed, SeqCst);
        counters.swapped_bytes.store(sizes.sum_swapped(), SeqCst);
        counters.requested_bytes.store(sizes.requested, SeqCst);
        counters.requested_fixed_bytes.store(sizes.requested_fixed, SeqCst);
        counters.has_reported.store(1, SeqCst);
    }

    pub fn get_sizes(&self) -> MemorySizes {
        *self.sizes.lock()
    }

    /// Applies `change`, which completes any pending allocation.
    pub fn update_sizes(&self, change: impl FnOnce(&mut MemorySizes)) {
        let mut sizes = self.sizes.lock();
        change(&mut sizes);
        sizes.pending = 0;
        self.publish_sizes(&sizes);
    }

    /// Derives the fixed memory from the process's measured `process_bytes`. Unless `is_idle`, a claim may not have been
    /// allocated yet, so the counter only grows.
    pub fn record_measurement(&self, process_bytes: u64, is_idle: bool) {
        self.update_sizes(|sizes| {
            sizes.fixed = sizes.compute_fixed(process_bytes).max(if is_idle { 0 } else { sizes.fixed });
        });
    }

    /// Claims `bytes` in addition to the process's measured `process_bytes`.
    pub fn claim_memory(&self, process_bytes: u64, bytes: u64, mobility: Mobility) -> CudaResult {
        let mut sizes = self.sizes.lock();
        (sizes.fixed, sizes.pending) = (sizes.compute_fixed(process_bytes), 0);
        let (claimed, fixed_bytes) = match mobility {
            Mobility::Fixed => (MemorySizes { fixed: sizes.fixed + bytes, ..*sizes }, Some(bytes)),
            Mobility::Movable => (MemorySizes { pending: bytes, ..*sizes }, None),
        };
        self.try_claim(&mut sizes, claimed, bytes, fixed_bytes)
    }

    /// The lease's first context needs no claim, since it fits in the memory that the lease always keeps. A further one is
    /// about as large as another worker's fixed memory.
    pub fn estimate_context_bytes(&self) -> u64 {
        let fixed_sizes = self.page.workers.iter().map(|worker| worker.fixed_bytes.load(SeqCst));
        fixed_sizes.filter(|&bytes| bytes > 0).min().unwrap_or(0).min(MAX_CONTEXT_BYTES)
    }

    /// Turns `bytes` of movable physical memory into fixed memory.
    pub fn claim_as_fixed(&self, bytes: u64) -> CudaResult {
        let mut sizes = self.sizes.lock();
        let claimed = MemorySizes { fixed: sizes.fixed + bytes, physical: sizes.physical - bytes, ..*sizes };
        self.try_claim(&mut sizes, claimed, 0, Some(bytes))
    }

    /// Replaces `sizes` with `claimed`, which has `bytes` more memory and `fixed_bytes` more fixed memory, if the
    /// allowances permit. Otherwise requests higher allowances.
    fn try_claim(
        &self,
        sizes: &mut MemorySizes,
        claimed: MemorySizes,
        bytes: u64,
        fixed_bytes: Option<u64>,
    ) -> CudaResult {
        self.publish_sizes(&claimed);
        let fits_fixed = fixed_bytes.is_none() || self.fits_fixed_allowance(0);
        let result = if fits_fixed && self.fits_allowance(0) {
            *sizes = claimed;
            if bytes >= sizes.requested && fixed_bytes.unwrap_or(0) >= sizes.requested_fixed {
                (sizes.requested, sizes.requested_fixed) = (0, 0);
            }
            Ok(())
        } else if !fits_fixed && self.is_fixed_request_denied() {
            self.denial_logged.call_once(|| log::warn!("refusing {} bytes that cannot be swapped, since other leases need them to wake up; raise gpu_swap_reserve", sizes.requested_fixed));
            Err(Status::OUT_OF_MEMORY)
        } else {
            sizes.requested = sizes.requested.max(bytes);
            sizes.requested_fixed = sizes.requested_fixed.max(fixed_bytes.unwrap_or(0));
            Err(ALLOWANCE_EXCEEDED)
        };
        self.publish_sizes(sizes);
        result
    }

    fn fits_allowance(&self, bytes: u64) -> bool {
        let allowed_bytes = self.page.allowed_bytes.load(SeqCst);
        allowed_bytes == u64::MAX
            || self.page.sum_counters(|worker| &worker.total_bytes).saturating_add(bytes) <= allowed_bytes
    }

    fn fits_fixed_allowance(&self, bytes: u64) -> bool {
        let fixed_bytes = self.page.sum_counters(|worker| &worker.fixed_bytes);
        fixed_bytes.saturating_add(bytes) <= self.page.allowed_fixed_bytes.load(SeqCst)
    }

    fn is_fixed_request_denied(&self) -> bool {
        let requested_bytes = self.page.sum_counters(|worker| &worker.requested_fixed_bytes);
        requested_bytes > 0 && requested_bytes == self.page.denied_fixed_bytes.load(SeqCst)
    }

    /// Returns when the daemon has granted or denied this worker's request.
    pub fn wait_for_allowance(&self) {
        loop {
            std::thread::sleep(ALLOWANCE_POLL_INTERVAL);
            let MemorySizes { requested, requested_fixed, .. } = self.get_sizes();
            let fits_fixed = requested_fixed == 0 || self.fits_fixed_allowance(requested_fixed);
            if self.is_fixed_request_denied() || (fits_fixed && self.fits_allowance(requested)) {
                return;
            }
        }
    }

    pub fn cancel_request(&self) {
        let mut sizes = self.sizes.lock();
        (sizes.requested, sizes.requested_fixed) = (0, 0);
        self.publish_sizes(&sizes);
    }

    /// Applies `change`, which makes swapped memory resident, if the allowance permits.
    pub fn try_swap_in(&self, change: impl FnOnce(&mut MemorySizes)) -> bool {
        let mut sizes = self.sizes.lock();
        let mut claimed = *sizes;
        change(&mut claimed);
        let fits = |extra_bytes| {
            let swapped_bytes = self.page.sum_counters(|worker| &worker.swapped_bytes);
            let total_bytes = self.page.sum_counters(|worker| &worker.total_bytes).saturating_add(extra_bytes);
            total_bytes.saturating_sub(swapped_bytes) <= self.page.allowed_bytes.load(SeqCst)
        };
        // The first check keeps a claim that must fail from being visible to the daemon.
        if fits(sizes.sum_swapped() - claimed.sum_swapped()) {
            self.publish_sizes(&claimed);
            if fits(0) {
                *sizes = claimed;
                return true;
            }
            self.publish_sizes(&sizes);
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use outboard_protocol::swap::SwapCommand;

    use super::*;

    /// Returns two workers of a lease that may hold 100 bytes, of which 10 fixed.
    fn open_workers() -> [SwapAccount; 2] {
        let page = PageMapping::<SwapPage>::create().unwrap();
        page.allowed_bytes.store(100, SeqCst);
        page.allowed_fixed_bytes.store(10, SeqCst);
        [0, 1].map(|index| SwapAccount::open(page.file().try_clone_to_owned().unwrap(), index).unwrap())
    }

    #[test]
    fn workers_share_the_allowance() {
        let [first, second] = open_workers();
        assert_eq!(first.claim_memory(5, 60, Mobility::Movable), Ok(()));
        assert_eq!(second.claim_memory(5, 31, Mobility::Movable), Err(ALLOWANCE_EXCEEDED));
        assert_eq!(
            [&second.counters().total_bytes, &second.counters().requested_bytes].map(|bytes| bytes.load(SeqCst)),
            [5, 31]
        );
    }

    #[test]
    fn only_the_denied_request_fails() {
        let [worker, _] = open_workers();
        worker.page.denied_fixed_bytes.store(50, SeqCst);
        let claim = |bytes| worker.claim_memory(5, bytes, Mobility::Fixed).unwrap_err();
        assert_eq!(
            [20, 20, 50, 50].map(claim),
            [ALLOWANCE_EXCEEDED, ALLOWANCE_EXCEEDED, ALLOWANCE_EXCEEDED, Status::OUT_OF_MEMORY]
        );
    }

    #[test]
    fn daemon_without_swap_lifts_the_allowance() {
        let [worker, _] = open_workers();
        worker.replace_page(None).unwrap();
        assert_eq!(
            (worker.page.get_command(), worker.claim_memory(0, 500, Mobility::Fixed)),
            (Some(SwapCommand::Run), Ok(()))
        );
    }
}
