//! Polling with a timeout.

use std::{
    fmt::Display,
    thread,
    time::{Duration, Instant},
};

/// Far longer than a loaded machine needs. It only turns a hang into a failure.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Polls `condition` until it returns `true`. Panics after [`DEFAULT_TIMEOUT`], with `description` in the message.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    retry_until_ok(description, || condition().then_some(()).ok_or("the condition is still false"));
}

/// [`retry_until_ok_within`] with [`DEFAULT_TIMEOUT`].
#[track_caller]
pub fn retry_until_ok<T, E: Display>(description: &str, attempt: impl FnMut() -> Result<T, E>) -> T {
    retry_until_ok_within(DEFAULT_TIMEOUT, description, attempt)
}

/// Calls `attempt` until it returns `Ok`. Panics after `timeout`, with `description` and the last error.
#[track_caller]
pub fn retry_until_ok_within<T, E: Display>(
    timeout: Duration,
    description: &str,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) => {
                assert!(start.elapsed() < timeout, "timed out after {timeout:?} waiting for {description}: {error}");
            }
        }
        // Polling adds at most a tenth to the wait, and a long wait uses little CPU time.
        thread::sleep((start.elapsed() / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "waiting for the server: connection refused")]
    fn timeout_reports_last_error() {
        retry_until_ok_within(Duration::from_millis(10), "the server", || Err::<(), _>("connection refused"));
    }
}
