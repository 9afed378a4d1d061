//! Polling a node that may be restarting.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

pub const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long a daemon may be unavailable because it is restarting.
pub const RESTART_TIMEOUT: Duration = Duration::from_secs(30);

/// Calls `attempt` until it succeeds. Returns its last error once `timeout` has passed.
pub async fn retry_with_timeout<T>(timeout: Duration, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + timeout;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
            result => return result,
        }
    }
}
