//! Statistics of one side of an RDMA link. They accumulate across reconnections.

use std::{
    fmt,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crossbeam_utils::CachePadded;

/// Padded, because different threads update different counters.
#[derive(Default)]
pub struct Counter(CachePadded<AtomicUsize>);

impl Counter {
    #[inline]
    pub(crate) fn add(&self, amount: usize) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub struct RdmaCounters {
    /// Work requests that wrote messages to the peer's ring.
    pub ring_writes: Counter,
    /// The peer's work requests that wrote messages to this side's ring.
    pub ring_arrivals: Counter,
    /// RDMA reads of the peer's ring position.
    pub ring_reads: Counter,
    /// Work requests for bulk data.
    pub bulk_requests: Counter,
    /// Round trips on the control channel to get a remote key for the worker's memory.
    pub remote_registrations: Counter,
    /// Bulk bytes transferred without a CPU copy.
    pub direct_bytes: Counter,
    /// Bulk bytes copied through a bounce buffer.
    pub copied_bytes: Counter,
    /// Bulk bytes sent over the TCP control channel, because memory could not be registered.
    pub tcp_bytes: Counter,
}

impl fmt::Display for RdmaCounters {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let rows = [
            ("ring writes", &self.ring_writes),
            ("ring arrivals", &self.ring_arrivals),
            ("ring reads", &self.ring_reads),
            ("bulk requests", &self.bulk_requests),
            ("grants", &self.remote_registrations),
            ("bytes sent directly", &self.direct_bytes),
            ("bytes copied", &self.copied_bytes),
            ("bytes over tcp", &self.tcp_bytes),
        ];
        rows.iter().try_for_each(|(name, counter)| writeln!(f, "rdma {name}: {}", counter.get()))
    }
}
