//! Rate limiting for log messages that a remote party can trigger.

use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// The number of messages that a call site may log without delay.
const BURST: u32 = 10;
/// After a burst, a call site may log one message per interval.
const REFILL_INTERVAL: Duration = Duration::from_secs(10);

/// Like `log::warn!`, but each call site logs a burst of 10 messages and then one every 10 seconds. The next message
/// that is logged includes the number that were suppressed.
#[macro_export]
macro_rules! warn_rate_limited {
    ($($argument:tt)+) => {{
        static LIMITER: $crate::rate_limit::RateLimiter = $crate::rate_limit::RateLimiter::new();
        LIMITER.log_warning(module_path!(), format_args!($($argument)+))
    }};
}

/// A token bucket.
#[derive(Default)]
pub struct RateLimiter(Mutex<Bucket>);

#[derive(Default)]
struct Bucket {
    /// When the bucket is full again. `None` until the first event.
    full_at: Option<Instant>,
    suppressed_count: u64,
}

impl RateLimiter {
    pub const fn new() -> Self {
        Self(Mutex::new(Bucket { full_at: None, suppressed_count: 0 }))
    }

    /// Takes a token. Returns the number of events suppressed since the last success, or `None` if the bucket is empty.
    pub fn try_acquire(&self, now: Instant) -> Option<u64> {
        let mut bucket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let full_at = bucket.full_at.map_or(now, |full_at| full_at.max(now)) + REFILL_INTERVAL;
        if full_at > now + REFILL_INTERVAL * BURST {
            bucket.suppressed_count += 1;
            return None;
        }
        bucket.full_at = Some(full_at);
        Some(std::mem::take(&mut bucket.suppressed_count))
    }

    /// Logs `message` for the module `target` if a token is available.
    pub fn log_warning(&self, target: &str, message: fmt::Arguments<'_>) {
        match self.try_acquire(Instant::now()) {
            Some(0) => log::warn!(target: target, "{message}"),
            Some(count) => log::warn!(target: target, "{message} ({count} similar messages suppressed)"),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flood_is_limited_to_burst() {
        let (limiter, now) = (RateLimiter::new(), Instant::now());
        assert_eq!((0..1000).filter_map(|_| limiter.try_acquire(now)).count(), 10);
        assert_eq!(limiter.try_acquire(now + REFILL_INTERVAL), Some(990));
        assert_eq!(limiter.try_acquire(now + REFILL_INTERVAL), None);
    }

    #[test]
    fn idle_time_refills_one_burst() {
        let (limiter, now) = (RateLimiter::new(), Instant::now());
        limiter.try_acquire(now);
        assert_eq!((0..1000).filter_map(|_| limiter.try_acquire(now + REFILL_INTERVAL * 500)).count(), 10);
    }
}
