//! Posted requests that wait for the next comparison of host memory.
//!
//! Queued work must see what the CPU wrote before it, which takes a comparison that starts after the call. Where that
//! is slow, one comparison on another thread serves all the requests that have been posted since the last.

use std::{
    sync::{
        OnceLock,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
    thread,
};

use outboard_calls::Frame;
use parking_lot::Mutex;

use crate::error::CudaResult;

struct PostedFrame(Frame);

// SAFETY: a posted request has no outputs, so the pointers in its frame are never used.
unsafe impl Send for PostedFrame {}

#[derive(Default)]
pub struct DeferredRequests {
    frames: Mutex<Vec<PostedFrame>>,
    /// Held while a batch is being compared for and sent.
    drain_lock: Mutex<()>,
    has_any: AtomicBool,
    drain_thread: OnceLock<Option<thread::JoinHandle<()>>>,
}

impl DeferredRequests {
    /// While this is true, no other request may be sent.
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Acquire)
    }

    /// Queues `frame`, and has `drain` run soon. Returns false if there is no thread to run it on.
    pub fn defer(&self, frame: &Frame, drain: impl Fn() + Send + 'static) -> bool {
        let run = move || {
            loop {
                thread::park();
                drain();
            }
        };
        let drain_thread = self.drain_thread.get_or_init(|| outboard_link::spawn_thread("outboard-defer", run).ok());
        let Some(drain_thread) = drain_thread else { return false };
        let mut frames = self.frames.lock();
        frames.push(PostedFrame(frame.clone()));
        self.has_any.store(true, Release);
        drain_thread.thread().unpark();
        true
    }

    /// Runs `compare`, and then passes the frames that were queued before it began to `send`.
    pub fn drain(&self, compare: impl FnOnce() -> CudaResult, send: impl Fn(&mut Frame) -> CudaResult) -> CudaResult {
        let _draining = self.drain_lock.lock();
        let batch = std::mem::take(&mut *self.frames.lock());
        if batch.is_empty() {
            return Ok(());
        }
        let compared = compare();
        let sent = batch.into_iter().try_for_each(|PostedFrame(mut frame)| send(&mut frame));
        let frames = self.frames.lock();
        self.has_any.store(!frames.is_empty(), Release);
        sent.and(compared)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn request_deferred_during_comparison_waits_for_the_next() {
        let (deferred, sent_count) = (DeferredRequests::default(), Cell::new(0));
        let defer = || assert!(deferred.defer(&Frame::default(), || ()));
        let send = |_: &mut Frame| {
            sent_count.set(sent_count.get() + 1);
            Ok(())
        };
        defer();
        let compare = || {
            defer();
            Ok(())
        };
        deferred.drain(compare, send).unwrap();
        assert_eq!((sent_count.get(), deferred.has_any()), (1, true));
        deferred.drain(|| Ok(()), send).unwrap();
        assert_eq!((sent_count.get(), deferred.has_any()), (2, false));
    }
}
