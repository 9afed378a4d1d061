//! Orders requests with the CPU's accesses to host memory: a release before work is queued, and an acquire after the
//! application may have learned that work is complete.

use std::{
    sync::atomic::Ordering::{Relaxed, Release},
    time::Duration,
};

use outboard_calls::{
    Call, Frame, Status, Stream,
    table::{cuCtxSynchronize, cuMemcpyDtoH_v2, cuStreamQuery, cuStreamSynchronize},
    wire::{WorkerMessage, flag},
};
use outboard_coherence::Scope;
use outboard_link::{FlushMode, PollBackoff};
use parking_lot::Mutex;

use crate::{
    error::CudaResult,
    memory::upload_chain::UploadChain,
    memory::{
        deferred::DeferredRequests,
        host_memory::HostMemory,
        transfers::{StreamOrder, Transfers},
    },
    rpc::request::Request,
};

/// Comparing this much takes about as long as waking another thread to do it.
const MAX_INLINE_SCAN_BYTES: usize = 512 << 10;

/// While this exists, the CPU may fill a buffer after its upload has been queued.
pub struct HostDependencyGuard(&'static Transfers);

impl Drop for HostDependencyGuard {
    fn drop(&mut self) {
        self.0.host_dependency_count.fetch_sub(1, Release);
    }
}

pub struct Coherence {
    memory: &'static HostMemory,
    deferred: DeferredRequests,
    pub upload_chain: UploadChain,
    /// The interval at which the link is read for small downloads, and how many reads in a row have found none pending.
    download_timer: Mutex<(PollBackoff, u32)>,
}

impl Coherence {
    pub fn new(memory: &'static HostMemory) -> Self {
        Self {
            memory,
            deferred: DeferredRequests::default(),
            upload_chain: UploadChain::default(),
            download_timer: Mutex::default(),
        }
    }

    pub fn add_host_dependency(&self) -> HostDependencyGuard {
        self.memory.transfers().host_dependency_count.fetch_add(1, Relaxed);
        HostDependencyGuard(self.memory.transfers())
    }

    /// Sends `request` after the CPU's writes that it must observe. `post_barrier` runs before it if its stream must
    /// wait for a download that passes through this process.
    #[inline]
    pub fn send(
        &'static self,
        request: &mut Request,
        flush: FlushMode,
        post_barrier: impl FnOnce(&Request) -> CudaResult,
    ) -> CudaResult {
        let cache = &self.memory.cache;
        if !request.enqueues_work {
            return self.send_without_work(request, flush);
        }
        request.checkpoint = Some(cache.start_submission());
        let result = (|| {
            if !request.is_chained_upload {
                self.close_upload_chain(request)?;
            }
            let needs_barrier = || self.memory.transfers().has_coherent_destination();
            if (self.deferred.has_any() || cache.scan_cost() > MAX_INLINE_SCAN_BYTES)
                && self.defer_or_drain(request, !needs_barrier())?
            {
                return Ok(());
            }
            self.release()?;
            if needs_barrier() {
                post_barrier(request)?;
            }
            self.memory.shared.session.send(&mut request.frame, flush)
        })();
        cache.finish_submission(get_scope(request));
        result
    }

    #[inline(never)]
    fn send_without_work(&'static self, request: &mut Request, flush: FlushMode) -> CudaResult {
        let cache = &self.memory.cache;
        if !request.frame.header.has_flag(flag::UNORDERED) {
            self.close_upload_chain(request)?;
        }
        if request.frame.header.has_flag(flag::SYNC) {
            request.checkpoint = Some(cache.take_checkpoint());
            // The work may be waiting for a flag that the CPU has just set. Otherwise the timer sends that.
            if cache.scan_cost() <= MAX_INLINE_SCAN_BYTES {
                self.flush_host_writes()?;
            }
        }
        if self.deferred.has_any() && self.defer_or_drain(request, true)? {
            return Ok(());
        }
        self.memory.shared.session.send(&mut request.frame, flush)
    }

    /// Makes `request`, and later requests of every thread, wait for the uploads that have been posted.
    #[inline]
    fn close_upload_chain(&self, request: &Request) -> CudaResult {
        self.upload_chain.close(|context| {
            let mut frame = Frame::default();
            // SAFETY: the call takes no pointers.
            unsafe { frame.start(cuStreamSynchronize { stream: Stream::LEGACY }) }?;
            (frame.header.thread, frame.header.context) = (request.frame.header.thread, context);
            self.drain_deferred()?;
            self.memory.shared.session.send(&mut frame, FlushMode::Deferred)
        })
    }

    /// Returns true if `request` has been deferred. Otherwise all deferred requests have been sent.
    #[inline(never)]
    fn defer_or_drain(&'static self, request: &Request, may_defer: bool) -> CudaResult<bool> {
        // A failure in the background has closed the connection.
        let is_posted = !request.frame.header.has_flag(flag::REPLY);
        if may_defer && is_posted && self.deferred.defer(&request.frame, || _ = self.drain_deferred()) {
            return self.memory.shared.session.check_connected().map(|()| true);
        }
        self.drain_deferred().map(|()| false)
    }

    fn drain_deferred(&self) -> CudaResult {
        self.deferred.drain(|| self.release(), |frame| self.memory.shared.session.send(frame, FlushMode::Deferred))
    }

    #[inline]
    fn release(&self) -> CudaResult {
        self.memory.check_cache_result(self.memory.cache.release())?;
        self.memory.map_escaped_regions()
    }

    /// Makes the CPU's writes visible to work that has already been queued.
    pub fn flush_host_writes(&self) -> CudaResult {
        self.memory.check_cache_result(self.memory.cache.flush())?;
        self.memory.map_escaped_regions()
    }

    /// Makes visible what the GPU wrote before the worker's last synchronization or callback.
    pub fn acquire(&self) -> CudaResult {
        self.memory.transfers().wait_for_downloads(None)?;
        self.memory.check_cache_result(self.memory.cache.acquire(None))
    }

    /// Like [`Self::acquire`], for the action thread, which must not wait for its own later actions.
    pub fn acquire_for_action(&self) -> CudaResult {
        self.memory.transfers().wait_for_fetches();
        self.memory.check_cache_result(self.memory.cache.acquire(None))
    }

    /// Like [`Self::acquire`], after the reply `status` to the synchronizing `request`. With `is_stream_local`, the
    /// request waited only for work that its own stream follows.
    #[inline]
    pub fn acquire_after(&self, request: &Request, status: Status, is_stream_local: bool) -> CudaResult {
        let header = &request.frame.header;
        self.memory.transfers().wait_for_downloads(is_stream_local.then(|| StreamOrder::from_header(header)))?;
        let waits_for_stream = header.stream != 0
            && (header.has_flag(flag::THEN_SYNC)
                || [cuStreamSynchronize::INFO.id, cuStreamQuery::INFO.id, cuMemcpyDtoH_v2::INFO.id]
                    .contains(&header.call));
        let is_complete = status == Status::SUCCESS && (waits_for_stream || header.call == cuCtxSynchronize::INFO.id);
        let completed = request.checkpoint.filter(|_| is_complete).map(|checkpoint| (checkpoint, get_scope(request)));
        self.memory.check_cache_result(self.memory.cache.acquire(completed))?;
        let has_lost_write = &self.memory.shared.has_lost_write;
        if has_lost_write.load(Relaxed) && has_lost_write.swap(false, Relaxed) {
            Err(Status::NOT_SUPPORTED)
        } else {
            Ok(())
        }
    }

    pub fn on_download_complete(&'static self, message: &WorkerMessage, payload: &[u8]) {
        // A failure has closed the connection.
        self.memory.transfers().on_download_complete(message, payload, || _ = self.acquire_for_action());
    }

    /// Returns how soon the link must be read again, for a program that polls the destination of a small download.
    pub fn on_tick(&self) -> Option<Duration> {
        /// With the backoff, these take about 200 ms. Not stopping at once saves a wake-up for each small download.
        const MAX_IDLE_TICKS: u32 = 30;
        let mut timer = self.download_timer.lock();
        let (backoff, idle_ticks) = &mut *timer;
        *idle_ticks = if self.memory.transfers().has_downloads() { 0 } else { idle_ticks.saturating_add(1) };
        if *idle_ticks > MAX_IDLE_TICKS {
            *backoff = PollBackoff::default();
            return None;
        }
        Some(backoff.run(|| false))
    }
}

#[inline]
fn get_scope(request: &Request) -> Scope {
    let header = &request.frame.header;
    // A stream that is not known to be in the current context may be in any.
    Scope {
        context: if request.has_valid_handles { header.context } else { 0 },
        stream: Some(header.stream).filter(|&stream| stream != 0),
    }
}
