//! A table of chunked transfers that are in progress over D-Bus.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// Holds each transfer, with the time of its last use, under an ID.
pub struct Transfers<T>(Mutex<BTreeMap<u64, (T, Instant)>>);

impl<T> Default for Transfers<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Transfers<T> {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, (T, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds `transfer` and returns its ID.
    pub fn insert(&self, transfer: T) -> Result<u64> {
        let mut transfers = self.lock();
        // The ID comes from the clock, so that a restarted agent does not reuse the ID of an earlier transfer.
        let now = u64::try_from(UNIX_EPOCH.elapsed()?.as_nanos())?;
        let id = transfers.last_key_value().map_or(now, |(last, _)| now.max(last + 1));
        transfers.insert(id, (transfer, Instant::now()));
        Ok(id)
    }

    pub fn remove(&self, id: u64) -> Result<T> {
        let entry = self.lock().remove(&id);
        Ok(entry.with_context(|| format!("the host has dropped the transfer {id}; start it again"))?.0)
    }

    /// Calls `operation` on the transfer `id`. An error cancels the transfer.
    pub fn update(&self, id: u64, operation: impl FnOnce(&mut T) -> Result<()>) -> Result<()> {
        let mut transfer = self.remove(id)?;
        operation(&mut transfer)?;
        self.lock().insert(id, (transfer, Instant::now()));
        Ok(())
    }

    /// Drops the transfers that have been idle for [`IDLE_TIMEOUT`].
    pub fn drop_abandoned(&self) {
        let abandoned: Vec<_> =
            self.lock().extract_if(.., |_, (_, used_at)| used_at.elapsed() > IDLE_TIMEOUT).collect();
        // Deleting large files is slow, so it happens after the lock is released.
        drop(abandoned);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_error;

    #[test]
    fn failed_operation_cancels_only_its_transfer() {
        let transfers = Transfers::default();
        let [failing, other] = [1, 2].map(|value| transfers.insert(value).unwrap());
        assert_error(transfers.update(failing, |_| anyhow::bail!("disk full")), "disk full");
        assert_error(transfers.remove(failing), "start it again");
        assert_eq!(transfers.remove(other).unwrap(), 2);
    }
}
