//! Remembers which servers have timed out.
//!
//! A process connects several times when it starts: for the CUDA version, for CUDA and for NVML. Without this record,
//! each of those would wait for the same unresponsive server.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// A server is skipped for this long after a timeout.
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// Maps each server to the time of its last timeout.
pub(crate) struct ServerTimeouts(BTreeMap<String, Instant>);

impl ServerTimeouts {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn record_attempt(&mut self, server: &str, has_timed_out: bool, now: Instant) {
        if has_timed_out {
            self.0.insert(server.into(), now);
        } else {
            self.0.remove(server);
        }
    }

    /// Returns the servers to try, in order. Those whose last attempt timed out come last, and are omitted for
    /// [`RETRY_DELAY`].
    pub fn order_servers<'a>(&self, servers: &'a [String], now: Instant) -> Vec<&'a String> {
        let is_due = |server: &&String| self.0.get(*server).is_none_or(|&time| now.duration_since(time) >= RETRY_DELAY);
        let mut ordered: Vec<_> = servers.iter().filter(is_due).collect();
        ordered.sort_by_key(|server| self.0.contains_key(*server));
        ordered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeout_lowers_server_priority() {
        let (servers, start, mut timeouts) = (["a", "b", "c"].map(String::from), Instant::now(), ServerTimeouts::new());
        timeouts.record_attempt("a", true, start);
        assert_eq!(timeouts.order_servers(&servers, start), ["b", "c"]);
        assert_eq!(timeouts.order_servers(&servers, start + RETRY_DELAY), ["b", "c", "a"]);
        timeouts.record_attempt("a", false, start + RETRY_DELAY);
        assert_eq!(timeouts.order_servers(&servers, start + RETRY_DELAY), ["a", "b", "c"]);
    }
}
