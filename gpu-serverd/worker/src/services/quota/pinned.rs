//! The limit on pinned host memory. It covers pools and virtual memory in host memory too, which are keyed by handle.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use outboard_calls::{Status, types::Device};
use outboard_protocol::daemon::QUOTA_MARGIN_BYTES;
use parking_lot::Mutex;

use super::usage::{DeviceBytes, sum_device_bytes};
use crate::{daemon::Tenant, error::CudaResult};

pub struct PinnedMemory {
    tenant: Arc<Tenant>,
    /// The size of each pinned range and the device whose account is charged, by start address.
    ranges: Mutex<BTreeMap<usize, DeviceBytes>>,
}

impl PinnedMemory {
    pub fn new(tenant: Arc<Tenant>) -> Self {
        Self { tenant, ranges: Mutex::default() }
    }

    pub fn publish_counters(&self) {
        let ranges = self.ranges.lock();
        for (device, account) in (0..).zip(&self.tenant.accounts) {
            account.counters().pinned_bytes.store(sum_device_bytes(device, ranges.values()), SeqCst);
        }
    }

    /// Runs `pin` if `len` bytes fit under the pinned limit of `device`, and charges them to that account.
    ///
    /// A staging buffer may exceed the limit by [`QUOTA_MARGIN_BYTES`], so that a client at its limit can still copy.
    pub fn pin_with_quota(
        &self,
        device: Device,
        address: usize,
        len: usize,
        is_staging: bool,
        pin: impl FnOnce() -> CudaResult,
    ) -> CudaResult {
        let account = self.tenant.get_account(device).ok_or(Status::INVALID_DEVICE)?;
        let charge = DeviceBytes { device, bytes: len as u64 };
        // Charging before checking ensures that at least one of two racing workers sees the other's charge.
        account.counters().pinned_bytes.fetch_add(charge.bytes, SeqCst);
        let margin = if is_staging { QUOTA_MARGIN_BYTES } else { 0 };
        let fits = account.page.pinned_limit.get().map(|limit| limit.saturating_add(margin)).is_none_or(|limit| {
            charge.bytes <= limit && account.page.sum_counters(|worker| &worker.pinned_bytes) <= limit
        });
        let result = if fits { pin() } else { Err(Status::OUT_OF_MEMORY) };
        let released = if result.is_ok() { self.ranges.lock().insert(address, charge) } else { Some(charge) };
        released.into_iter().for_each(|charge| self.release_charge(charge));
        result
    }

    /// Gives the charge under `old_key` the key `new_key`.
    pub fn move_charge(&self, old_key: usize, new_key: usize) {
        let mut ranges = self.ranges.lock();
        let replaced = ranges.remove(&old_key).and_then(|charge| ranges.insert(new_key, charge));
        replaced.into_iter().for_each(|charge| self.release_charge(charge));
    }

    /// Releases the charge of every pinned range that starts in `addresses`.
    pub fn release_ranges(&self, addresses: Range<usize>) {
        self.ranges.lock().extract_if(addresses, |_, _| true).for_each(|(_, charge)| self.release_charge(charge));
    }

    fn release_charge(&self, charge: DeviceBytes) {
        if let Some(account) = self.tenant.get_account(charge.device) {
            let subtract = |bytes: u64| Some(bytes.saturating_sub(charge.bytes));
            let _ = account.counters().pinned_bytes.fetch_update(SeqCst, SeqCst, subtract);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn new_pinned_memory(limit: u64) -> PinnedMemory {
        let tenant = Tenant::new_for_test("ada", 1);
        tenant.accounts[0].page.pinned_limit.set(Some(limit));
        PinnedMemory::new(tenant)
    }

    #[test]
    fn released_bytes_can_be_pinned_again() {
        let pinned = new_pinned_memory(100);
        assert_eq!(pinned.pin_with_quota(0, 0x1000, 60, false, || Ok(())), Ok(()));
        assert_eq!(pinned.pin_with_quota(0, 0x2000, 41, false, || Ok(())), Err(Status::OUT_OF_MEMORY));
        pinned.release_ranges(0x1000..0x1001);
        assert_eq!(pinned.pin_with_quota(0, 0x2000, 100, false, || Ok(())), Ok(()));
    }

    #[test]
    fn staging_may_use_the_margin() {
        let (pinned, margin) = (new_pinned_memory(0), usize::try_from(QUOTA_MARGIN_BYTES).unwrap());
        assert_eq!(pinned.pin_with_quota(0, 0x1000, margin, true, || Ok(())), Ok(()));
        assert_eq!(pinned.pin_with_quota(0, 0x2000, 1, true, || Ok(())), Err(Status::OUT_OF_MEMORY));
    }

    #[test]
    fn failed_pin_is_not_charged() {
        let pinned = new_pinned_memory(100);
        assert_eq!(pinned.pin_with_quota(0, 0x1000, 60, false, || Err(Status::UNKNOWN)), Err(Status::UNKNOWN));
        assert_eq!(pinned.tenant.accounts[0].counters().pinned_bytes.load(SeqCst), 0);
    }
}
