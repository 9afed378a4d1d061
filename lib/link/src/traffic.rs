//! Byte counts of a worker's link. Message bytes are derived from the ring positions, so counting them is free.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::ring::Ring;

pub struct TrafficCounters {
    incoming: Ring,
    outgoing: Ring,
    bulk_bytes_received: AtomicUsize,
    bulk_bytes_sent: AtomicUsize,
}

impl TrafficCounters {
    pub(crate) fn new(incoming: &Ring, outgoing: &Ring) -> Arc<Self> {
        let (incoming, outgoing) = (incoming.clone(), outgoing.clone());
        Arc::new(Self { incoming, outgoing, bulk_bytes_received: 0.into(), bulk_bytes_sent: 0.into() })
    }

    pub(crate) fn add_bulk_bytes(&self, received: usize, sent: usize) {
        self.bulk_bytes_received.fetch_add(received, Relaxed);
        self.bulk_bytes_sent.fetch_add(sent, Relaxed);
    }

    /// The bytes received and sent. Bulk data is not counted over shm, and is counted in steps of 64 MiB over RDMA.
    pub fn totals(&self) -> (u64, u64) {
        let total = |ring: &Ring, bulk: &AtomicUsize| ring.write_position().wrapping_add(bulk.load(Relaxed)) as u64;
        (total(&self.incoming, &self.bulk_bytes_received), total(&self.outgoing, &self.bulk_bytes_sent))
    }
}
