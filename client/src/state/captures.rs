//! Stream captures in progress.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use outboard_calls::{Stream, types::Context};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use crate::error::CudaResult;

/// The streams on which a capture began. Capture changes what calls return, so few calls are posted while one is active.
#[derive(Default)]
pub struct CaptureRegistry {
    origin_streams: RwLock<FxHashMap<Stream, Context>>,
    /// The size of `origin_streams`, plus the captures that are being started. It can be read without the lock.
    count: AtomicUsize,
    /// A call has failed since the oldest active capture began, which may have invalidated a capture.
    has_failed_call: AtomicBool,
}

impl CaptureRegistry {
    #[inline]
    pub fn is_any_active(&self) -> bool {
        self.count.load(Relaxed) > 0
    }

    /// Whether every active capture is known to be valid.
    #[inline]
    pub fn are_all_valid(&self) -> bool {
        !self.has_failed_call.load(Relaxed)
    }

    pub fn mark_failed_call(&self) {
        self.has_failed_call.store(true, Relaxed);
    }

    pub fn contains(&self, stream: Stream) -> bool {
        self.origin_streams.read().contains_key(&stream)
    }

    /// Runs `begin_capture`, and records the capture if it succeeds. The capture counts as active beforehand, so that
    /// no other thread posts a call into it.
    pub fn begin(&self, stream: Stream, context: Context, begin_capture: impl FnOnce() -> CudaResult) -> CudaResult {
        if self.count.fetch_add(1, Relaxed) == 0 {
            self.has_failed_call.store(false, Relaxed);
        }
        let result = begin_capture();
        if result.is_err() || self.origin_streams.write().insert(stream, context).is_some() {
            self.count.fetch_sub(1, Relaxed);
        }
        result
    }

    /// Removes the capture that began on `stream`, if there is one.
    pub fn remove(&self, stream: Stream) {
        if self.is_any_active() && self.origin_streams.write().remove(&stream).is_some() {
            self.count.fetch_sub(1, Relaxed);
        }
    }

    /// Removes every capture in `context`.
    pub fn remove_context(&self, context: Context) {
        self.count.fetch_sub(self.origin_streams.write().extract_if(|_, owner| *owner == context).count(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use outboard_calls::Status;

    use super::*;

    #[test]
    fn capture_is_active_only_while_a_failing_begin_runs() {
        let captures = CaptureRegistry::default();
        let result = captures.begin(Stream(8), 1, || {
            assert!(captures.is_any_active());
            Err(Status::INVALID_VALUE)
        });
        assert_eq!(result, Err(Status::INVALID_VALUE));
        assert!(!captures.is_any_active());
    }

    #[test]
    fn failed_call_counts_until_all_captures_end() {
        let captures = CaptureRegistry::default();
        captures.begin(Stream(8), 1, || Ok(())).unwrap();
        captures.mark_failed_call();
        captures.begin(Stream(9), 1, || Ok(())).unwrap();
        assert!(!captures.are_all_valid());
        captures.remove_context(1);
        captures.begin(Stream(8), 1, || Ok(())).unwrap();
        assert!(captures.are_all_valid());
    }

    #[test]
    fn context_removal_ends_only_its_captures() {
        let captures = CaptureRegistry::default();
        captures.begin(Stream(8), 1, || Ok(())).unwrap();
        captures.begin(Stream(9), 2, || Ok(())).unwrap();
        captures.remove_context(1);
        assert!(captures.is_any_active());
        captures.remove(Stream(9));
        assert!(!captures.is_any_active());
    }
}
