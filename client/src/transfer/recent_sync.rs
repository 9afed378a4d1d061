//! Merges a small download and the `cuStreamSynchronize` that follows it into one round trip.

use std::time::{Duration, Instant};

use crate::{call::call_context::CallContext, error::CudaResult, rpc::request::Request, state::thread::RecentSync};

/// After this time, the driver may have seen a fault in another stream that the application expects to be told of.
const RECENT_SYNC_TTL: Duration = Duration::from_micros(100);

/// Waits for the download `request`. Unless that could disturb a capture, the worker also synchronizes its stream.
pub fn wait_and_synchronize(cx: &CallContext, request: Request) -> CudaResult {
    if !cx.can_skip_validation(&request) {
        return cx.wait(request);
    }
    let (context, stream) = (request.frame.header.context, request.stream());
    let request_count = cx.worker.request_counts.count_for_stream(stream) + 1;
    cx.wait(request.with_stream_sync())?;
    cx.worker_state().recent_sync.set(Some(RecentSync { context, stream, request_count, time: Instant::now() }));
    Ok(())
}

/// Whether [`wait_and_synchronize`] has just synchronized the stream of `request`, with no request for that stream since.
pub fn take_recent_sync(cx: &CallContext, request: &Request) -> bool {
    cx.worker_state().recent_sync.take().is_some_and(|sync| {
        (sync.context, sync.stream) == (request.frame.header.context, request.stream())
            && sync.request_count == cx.worker.request_counts.count_for_stream(sync.stream)
            && sync.time.elapsed() < RECENT_SYNC_TTL
    })
}
