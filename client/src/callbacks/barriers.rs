//! Host functions that do not block their stream, so that a series of them costs no round trips.
//!
//! Libraries such as JAX keep a stream that only waits for events and runs host functions. The dispatcher runs those in
//! order anyway, and their completion is unobservable until other work follows them. Before such work is sent, a
//! blocking no-op host function, the *barrier*, is queued on the stream.

use std::sync::atomic::{
    AtomicBool,
    Ordering::{Acquire, Release},
};

use outboard_calls::{
    Call, Stream,
    table::{cuLaunchHostFunc, cuStreamWaitEvent},
    wire::{RequestHeader, flag},
};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use crate::{error::CudaResult, state::contexts::ContextState};

/// The host function at the end of a stream.
pub struct TrailingCallback {
    pub context: &'static ContextState,
    /// Its callback id, if it does not block the stream.
    pub non_blocking_id: Option<usize>,
}

#[derive(Default)]
pub struct CallbackBarriers {
    streams: RwLock<FxHashMap<Stream, TrailingCallback>>,
    /// Whether `streams` has entries. It can be read without the lock.
    has_entries: AtomicBool,
}

impl CallbackBarriers {
    /// Queues host function `id` on `stream`, which must not synchronize with the legacy stream.
    ///
    /// `post_callback` receives `true` if the function need not block the stream, which is when it follows another. It
    /// runs under the lock, so it must post the call and must not wait for a reply.
    pub fn append(
        &self,
        context: &'static ContextState,
        stream: Stream,
        id: usize,
        post_callback: impl FnOnce(bool) -> CudaResult,
    ) -> CudaResult {
        let mut streams = self.streams.write();
        let is_non_blocking = streams.contains_key(&stream);
        post_callback(is_non_blocking)?;
        streams.insert(stream, TrailingCallback { context, non_blocking_id: is_non_blocking.then_some(id) });
        self.has_entries.store(true, Release);
        Ok(())
    }

    /// Whether the request with `header` may have to wait for a trailing callback.
    ///
    /// Event waits and host functions are exempt only when posted. During a capture they are not, and an event wait
    /// can add its stream to the capture, after which a barrier would become a node of the graph.
    #[inline]
    pub fn may_apply_to(&self, header: &RequestHeader) -> bool {
        self.has_entries.load(Acquire)
            && !header.has_flag(flag::UNORDERED)
            && (header.has_flag(flag::REPLY)
                || ![cuStreamWaitEvent::INFO.id, cuLaunchHostFunc::INFO.id].contains(&header.call))
    }

    /// Removes the trailing callbacks that the request with `header` is ordered after, and passes each to
    /// `post_barrier`. That runs under the lock, so that no other thread's request overtakes the barrier, and must not
    /// wait for a reply.
    pub fn insert_before(
        &self,
        header: &RequestHeader,
        mut post_barrier: impl FnMut(Stream, TrailingCallback) -> CudaResult,
    ) -> CudaResult {
        let precedes_request = |stream: &Stream| stream.0 == header.stream || (header.stream, header.event) == (0, 0);
        if !self.streams.read().keys().any(precedes_request) {
            return Ok(());
        }
        let mut streams = self.streams.write();
        for (stream, callback) in streams.extract_if(|stream, _| precedes_request(stream)) {
            post_barrier(stream, callback)?;
        }
        self.has_entries.store(!streams.is_empty(), Release);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::contexts::ContextRegistry;

    /// Stream 8 ends in blocking callback 1. Stream 9 ends in blocking callback 2 and non-blocking callback 3.
    fn create_barriers() -> CallbackBarriers {
        let (barriers, context) = (CallbackBarriers::default(), ContextRegistry::new(0).register(1, 0, false));
        for (stream, id) in [(8, 1), (9, 2), (9, 3)] {
            barriers.append(context, Stream(stream), id, |_| Ok(())).unwrap();
        }
        barriers
    }

    fn take_trailing(barriers: &CallbackBarriers, header: RequestHeader) -> Vec<(usize, Option<usize>)> {
        let mut taken = Vec::new();
        if barriers.may_apply_to(&header) {
            barriers
                .insert_before(&header, |stream, callback| {
                    taken.push((stream.0, callback.non_blocking_id));
                    Ok(())
                })
                .unwrap();
        }
        taken.sort_unstable();
        taken
    }

    #[test]
    fn stream_request_takes_its_own_callback_once() {
        let (barriers, header) = (create_barriers(), RequestHeader { stream: 9, ..RequestHeader::default() });
        assert_eq!(take_trailing(&barriers, header), [(9, Some(3))]);
        assert_eq!(take_trailing(&barriers, header), []);
    }

    #[test]
    fn context_wide_request_takes_every_callback() {
        assert_eq!(take_trailing(&create_barriers(), RequestHeader::default()), [(8, None), (9, Some(3))]);
    }

    #[test]
    fn event_wait_is_exempt_only_when_posted() {
        let barriers = create_barriers();
        let posted = RequestHeader { call: cuStreamWaitEvent::INFO.id, stream: 9, ..RequestHeader::default() };
        assert_eq!(take_trailing(&barriers, posted), []);
        assert_eq!(take_trailing(&barriers, RequestHeader { flags: flag::REPLY, ..posted }), [(9, Some(3))]);
    }
}
