//! Counts each request once it is certain to precede every later one: when it is posted, or when its reply arrives.

use std::{
    hash::BuildHasher,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use crossbeam_utils::CachePadded;
use outboard_calls::Stream;
use rustc_hash::FxBuildHasher;

/// Streams share counters by hash, so that counting takes no lock.
const STREAM_COUNTER_COUNT: usize = 128;

pub struct RequestCounts {
    total: CachePadded<AtomicUsize>,
    on_legacy_stream: CachePadded<AtomicUsize>,
    by_stream: [CachePadded<AtomicUsize>; STREAM_COUNTER_COUNT],
}

impl Default for RequestCounts {
    fn default() -> Self {
        let by_stream = std::array::from_fn(|_| CachePadded::default());
        Self { total: CachePadded::default(), on_legacy_stream: CachePadded::default(), by_stream }
    }
}

impl RequestCounts {
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "any bits of the hash will do")]
    fn get_stream_counter(&self, stream: Stream) -> &AtomicUsize {
        if stream.0 <= Stream::LEGACY.0 {
            return &self.on_legacy_stream;
        }
        &self.by_stream[FxBuildHasher.hash_one(stream) as usize % STREAM_COUNTER_COUNT]
    }

    /// Counts a request on the resolved `stream`. One with no stream counts as being on the legacy stream.
    #[inline]
    pub fn add(&self, stream: Stream) {
        self.total.fetch_add(1, SeqCst);
        self.get_stream_counter(stream).fetch_add(1, SeqCst);
    }

    #[inline]
    pub fn total(&self) -> usize {
        self.total.load(SeqCst)
    }

    /// Returns a number that grows by one with each request that synchronizing `stream` might wait for.
    pub fn count_for_stream(&self, stream: Stream) -> usize {
        if stream == Stream::LEGACY {
            return self.total();
        }
        self.get_stream_counter(stream).load(SeqCst) + self.on_legacy_stream.load(SeqCst)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn legacy_stream_interacts_with_every_stream() {
        let (counts, streams) = (RequestCounts::default(), [Stream::LEGACY, Stream(0x1000), Stream(0x2000)]);
        counts.add(streams[1]);
        assert_eq!(streams.map(|stream| counts.count_for_stream(stream)), [1, 1, 0]);
        counts.add(Stream::LEGACY);
        assert_eq!(streams.map(|stream| counts.count_for_stream(stream)), [2, 2, 1]);
    }
}
