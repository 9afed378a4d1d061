//! The requests that wait for leases to be swapped.

use std::time::{Duration, Instant};

use outboard_protocol::Response;
use outboard_protocol::lease::{Lease, LeaseStatus, SwapState};

use super::manager::LeaseManager;
use crate::refusal::{refuse_not_permitted, refuse_unavailable};

/// Both are shorter than the timeouts of lease clients and of D-Bus calls.
const SUSPEND_TIMEOUT: Duration = Duration::from_secs(15);
const EVICTION_TIMEOUT: Duration = Duration::from_secs(8);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Returns the first `Ok` of `check`, or its last error after `timeout`.
async fn poll_until_ok<E>(timeout: Duration, check: impl Fn() -> Result<(), E>) -> Result<(), E> {
    let start = Instant::now();
    while start.elapsed() < timeout {
        if check().is_ok() {
            return Ok(());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    check()
}

/// Waits until swappable leases have vacated the memory of the pending `leases`. On failure, returns a device's UUID and
/// the reason.
pub async fn wait_for_eviction(manager: &LeaseManager, leases: &[Lease]) -> Result<(), (String, String)> {
    let check_lease = |Lease { device, .. }: &Lease| {
        manager.swap.check_capacity(device).map_err(|blocker| {
            let cause = blocker.map(|blocker| format!(": {blocker}")).unwrap_or_default();
            (device.clone(), format!("a lease has not been swapped out{cause}"))
        })
    };
    poll_until_ok(EVICTION_TIMEOUT, || leases.iter().try_for_each(check_lease)).await
}

async fn store_suspension(manager: &LeaseManager, statuses: &[LeaseStatus], is_suspended: bool) {
    for LeaseStatus { lease, .. } in statuses {
        manager
            .lock_table()
            .records
            .get_mut(&lease.id)
            .into_iter()
            .for_each(|record| record.details.is_suspended = is_suspended);
    }
    manager.update_swappable_leases();
    manager.save_table_or_warn().await;
}

/// Suspends or resumes the leases in `statuses`, which belong to one holder, and waits until their memory has moved.
pub async fn set_suspended(manager: &LeaseManager, statuses: &[LeaseStatus], is_suspended: bool) -> Response<()> {
    let Some(LeaseStatus { lease: Lease { id, holder, .. }, .. }) = statuses.first() else { return Ok(()) };
    if statuses.iter().any(|status| !status.lease.is_swappable) {
        return Err(refuse_not_permitted(format!(
            "{holder} is not swappable; lease shares with --swappable, on a server with `gpu_swap`"
        )));
    }
    if !is_suspended {
        manager.swap.request_resume(id);
    }
    store_suspension(manager, statuses, is_suspended).await;
    let is_superseded =
        || manager.lock_table().records.get(id).is_some_and(|record| record.details.is_suspended != is_suspended);
    let expected_state = if is_suspended { SwapState::Suspended } else { SwapState::Resident };
    let check = || {
        manager
            .swap
            .get_status(id)
            .filter(|status| status.state != expected_state && !is_superseded())
            .map_or(Ok(()), Err)
    };
    let result = poll_until_ok(SUSPEND_TIMEOUT, check).await;
    if is_superseded() {
        return Err(refuse_unavailable(format!("a later request has reversed this one for {holder}")));
    }
    let Err(status) = result else { return Ok(()) };
    if let Some(blocker) = status.blocker.filter(|_| is_suspended && status.swapped == 0) {
        store_suspension(manager, statuses, false).await;
        return Err(refuse_unavailable(format!("cannot suspend {holder}: {blocker}")));
    }
    Err(refuse_unavailable(format!(
        "{holder} is still {} after {SUSPEND_TIMEOUT:?}; the request stands, and `outboard gpu leases` shows its progress",
        status.state.as_str()
    )))
}
