//! Spreads a large copy over threads. Page faults and migrations, not memory bandwidth, limit a single thread.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

/// The driver migrates managed memory in units of this size, and serializes faults within one.
const CHUNK_BYTES: usize = 2 << 20;
const MAX_THREADS: usize = 8;

/// Calls `process` with consecutive chunks of `0..len`, concurrently. Returns one of the errors, if there are any.
pub fn try_for_each_chunk<E: Send>(
    len: usize,
    process: impl Fn(Range<usize>) -> Result<(), E> + Sync,
) -> Result<(), E> {
    if len <= CHUNK_BYTES {
        return process(0..len);
    }
    let next_offset = AtomicUsize::new(0);
    let drain = || loop {
        let offset = next_offset.fetch_add(CHUNK_BYTES, Relaxed);
        if offset >= len {
            return Ok(());
        }
        process(offset..len.min(offset + CHUNK_BYTES))?;
    };
    thread::scope(|scope| {
        // The remaining threads do the share of one that cannot start.
        let spawn = |_| thread::Builder::new().name("outboard-copy".into()).spawn_scoped(scope, drain).ok();
        let threads: Vec<_> = (1..len.div_ceil(CHUNK_BYTES).min(MAX_THREADS)).filter_map(spawn).collect();
        let result = drain();
        threads.into_iter().map(|thread| thread.join().expect("a chunk does not panic")).fold(result, Result::and)
    })
}
