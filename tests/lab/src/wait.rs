//! Polling with a timeout that grows with the machine's load.

use std::{
    cell::RefCell,
    fs, thread,
    time::{Duration, Instant},
};

/// The timeout on an idle machine. The longest wait, for a nested guest to boot, takes about 6 minutes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(900);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Most polls are TLS connections to an emulated node, and so compete with what they wait for.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(3);

type PollHook = Box<dyn FnMut(&str)>;

thread_local! {
    static POLL_HOOK: RefCell<Option<PollHook>> = const { RefCell::new(None) };
}

/// Makes [`wait_for`] on this thread call `hook` with its description after each failed attempt.
pub fn set_poll_hook(hook: impl FnMut(&str) + 'static) {
    POLL_HOOK.set(Some(Box::new(hook)));
}

/// Returns [`IDLE_TIMEOUT`], multiplied by the number of runnable processes for each core if that exceeds 1.
pub fn get_timeout() -> Duration {
    let load_average = fs::read_to_string("/proc/loadavg").ok().and_then(|text| text.split(' ').next()?.parse().ok());
    let core_count = thread::available_parallelism().map_or(1, usize::from);
    IDLE_TIMEOUT.mul_f64((load_average.unwrap_or(0.0) / core_count as f64).max(1.0))
}

/// Calls `attempt` until it returns `Ok`. Panics on timeout, with `description` and the last error.
#[track_caller]
pub fn wait_for<T>(description: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    let mut timeout = Duration::ZERO;
    loop {
        let attempt_start = Instant::now();
        let error = match attempt() {
            Ok(value) => return value,
            Err(error) => error,
        };
        timeout = timeout.max(get_timeout());
        let elapsed = start.elapsed();
        assert!(elapsed < timeout, "timed out after {} s waiting for {description}\n{error}", elapsed.as_secs());
        POLL_HOOK.with_borrow_mut(|hook| hook.iter_mut().for_each(|hook| hook(description)));
        // A slow attempt means that the node is short of CPU time, so it gets at least as long without one.
        thread::sleep((elapsed / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL).max(attempt_start.elapsed()));
    }
}
