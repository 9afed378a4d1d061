//! The call statistics that `outboard run --stats` prints when a process exits.

use std::{
    cmp::Reverse,
    io::Write,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use outboard_calls::table;
use outboard_link::RdmaCounters;

struct CallCounters {
    calls: AtomicU64,
    replies: AtomicU64,
    wait_nanoseconds: AtomicU64,
}

pub struct CallStats {
    is_enabled: AtomicBool,
    /// The process that enabled the statistics. Its forked children print no report.
    process_id: AtomicU32,
    posted_call_failures: AtomicU64,
    rdma_counters: OnceLock<Arc<RdmaCounters>>,
    /// Indexed by call ID.
    counters: [CallCounters; table::ID_LIMIT],
}

impl Default for CallStats {
    fn default() -> Self {
        Self::new()
    }
}

impl CallStats {
    pub const fn new() -> Self {
        Self {
            is_enabled: AtomicBool::new(false),
            process_id: AtomicU32::new(0),
            posted_call_failures: AtomicU64::new(0),
            rdma_counters: OnceLock::new(),
            counters: [const {
                CallCounters {
                    calls: AtomicU64::new(0),
                    replies: AtomicU64::new(0),
                    wait_nanoseconds: AtomicU64::new(0),
                }
            }; _],
        }
    }

    /// Starts counting if `OUTBOARD_STATS` is `1`. Returns `true` only from the call that starts it.
    pub fn enable_from_env(&self) -> bool {
        std::env::var_os("OUTBOARD_STATS").is_some_and(|value| value == "1") && self.enable()
    }

    fn enable(&self) -> bool {
        let is_first = !self.is_enabled.swap(true, Relaxed);
        if is_first {
            self.process_id.store(std::process::id(), Relaxed);
        }
        is_first
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.is_enabled.load(Relaxed)
    }

    #[inline]
    pub fn record_call(&self, call_id: u16) {
        if self.is_enabled() {
            self.counters[usize::from(call_id)].calls.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn record_reply(&self, call_id: u16, wait_time: Duration) {
        let counters = &self.counters[usize::from(call_id)];
        counters.replies.fetch_add(1, Relaxed);
        counters.wait_nanoseconds.fetch_add(wait_time.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    /// Counts a posted call that failed with an error that the native driver would have returned immediately.
    pub fn record_posted_call_failure(&self) {
        self.posted_call_failures.fetch_add(1, Relaxed);
    }

    /// The report includes only the first RDMA link's counters.
    pub(crate) fn set_rdma_counters(&self, counters: Arc<RdmaCounters>) {
        self.rdma_counters.get_or_init(|| counters);
    }

    /// Writes the report to standard error, if this process enabled the statistics.
    pub fn print_report(&self) {
        if self.process_id.load(Relaxed) == std::process::id() {
            let _ = std::io::stderr().write_all(self.format_report().as_bytes());
        }
    }

    fn format_report(&self) -> String {
        let mut rows: Vec<_> = table::iter_calls()
            .map(|info| {
                let CallCounters { calls, replies, wait_nanoseconds } = &self.counters[usize::from(info.id)];
                (wait_nanoseconds.load(Relaxed), calls.load(Relaxed), replies.load(Relaxed), info)
            })
            .filter(|&(_, calls, replies, _)| calls + replies > 0)
            .collect();
        rows.sort_by_key(|&(wait_nanoseconds, calls, ..)| Reverse((wait_nanoseconds, calls)));
        let format_row = |[call, class, count, replies, wait_time]: [&str; 5]| {
            format!("{call:<54} {class:<8} {count:>10} {replies:>10} {wait_time:>11}\n")
        };
        let mut report = format!("outboard: calls of process {}\n", std::process::id());
        report += &format_row(["call", "class", "count", "replies", "waited, ms"]);
        for (wait_nanoseconds, calls, replies, info) in rows {
            let milliseconds = format!("{:.3}", Duration::from_nanos(wait_nanoseconds).as_secs_f64() * 1e3);
            let class = format!("{:?}", info.class);
            report += &format_row([info.symbol(), &class, &calls.to_string(), &replies.to_string(), &milliseconds]);
        }
        report.extend(self.rdma_counters.get().map(ToString::to_string));
        report + &format!("posted calls that failed: {}\n", self.posted_call_failures.load(Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn report_sorts_calls_by_wait_time() {
        let (stats, calls) = (CallStats::new(), table::iter_calls().take(2).collect::<Vec<_>>());
        stats.record_call(calls[0].id);
        assert!(stats.enable() && !stats.enable());
        [calls[0].id, calls[0].id, calls[1].id].into_iter().for_each(|id| stats.record_call(id));
        stats.record_reply(calls[1].id, Duration::from_micros(1500));
        stats.record_posted_call_failure();
        let report = stats.format_report();
        let rows: Vec<Vec<_>> = report.lines().skip(2).map(|line| line.split_whitespace().collect()).collect();
        assert_eq!((rows[0][0], &rows[0][2..]), (calls[1].symbol(), &["1", "1", "1.500"][..]));
        assert_eq!((rows[1][0], &rows[1][2..]), (calls[0].symbol(), &["2", "0", "0.000"][..]));
        assert!(report.ends_with("posted calls that failed: 1\n"), "{report}");
    }
}
