//! Event waits and copies between workers, which share nothing but this process.
//!
//! One primitive orders them all: a stream in one worker waits on a [`StreamSemaphore`] that a callback in the other
//! worker's stream signals. The operations keep their stream order, and the calling thread does not wait.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use outboard_calls::{Event, Status, Stream, sys, types::Address};
use outboard_link::{Direction, TransferRange};
use parking_lot::Mutex;

use crate::{
    call::{call_context::CallContext, capture_state, stream_actions},
    error::CudaResult,
    memory::staging::{MIN_STAGING_BYTES, STAGING_CHUNK_BYTES, StagingBuffer},
    rpc::connection,
    state::contexts::{ContextGeneration, ContextState},
    transfer::{
        buffers,
        linear::{Memcpy1D, MemcpyKind},
        location,
        semaphore::StreamSemaphore,
    },
    worker::WorkerConnection,
};

/// Beyond this many bytes in flight between workers, the caller waits, as it does natively for a pageable copy.
const MAX_RELAY_BYTES: usize = 64 << 20;

/// A resolved stream, and the context in which to use it.
#[derive(Clone, Copy)]
struct ContextStream<'a> {
    cx: CallContext<'a>,
    stream: Stream,
}

impl<'a> ContextStream<'a> {
    /// Wraps one of the application's streams in the call's own context.
    fn from_application_stream(cx: &CallContext<'a>, stream: Stream) -> CudaResult<Self> {
        if capture_state::is_capturing(cx, stream)? {
            return Err(
                cx.report_unsupported("a graph that spans leased devices", "each device has its own driver instance")
            );
        }
        cx.require_context()?;
        Ok(Self { cx: *cx, stream })
    }

    /// Makes `successor` wait until this stream's earlier work and then `action` are complete. If either fails, or this
    /// worker is lost, the successor's context gets an error before the stream continues.
    fn order_before(self, successor: Self, action: impl FnOnce() -> CudaResult + Send + 'static) -> CudaResult {
        let (context, semaphore) = (successor.cx.require_context()?, StreamSemaphore::new(&successor.cx)?);
        // The earlier work may still write to host memory that an upload behind the semaphore reads.
        let pending = Mutex::new(Some((action, semaphore.worker.coherence.add_host_dependency())));
        let waiter = semaphore.clone();
        stream_actions::enqueue_status_action(&self.cx, self.stream, move |status| {
            let Some((action, _dependency)) = pending.lock().take() else { return };
            let result = status
                .into_result()
                .and_then(|()| action())
                .and_then(|()| semaphore.worker.coherence.flush_host_writes());
            if result.is_err() && context.set_sticky_error(Status::DEVICE_UNAVAILABLE) {
                log::error!(
                    "a stream waited for work that failed on another leased device; later calls in its context return an error"
                );
            }
            semaphore.signal();
        })?;
        waiter.enqueue_wait(&successor.cx, successor.stream)
    }

    /// Runs `enqueue_work` on a stream of `context`, in this stream's order.
    fn run_in_context(
        self,
        context: &'static ContextState,
        enqueue_work: impl FnOnce(Self) -> CudaResult,
    ) -> CudaResult {
        if context.worker_index == self.cx.worker.index {
            return enqueue_work(self);
        }
        let cx = self.cx.with_context(context);
        // Natively, a copy on the legacy stream is ordered with the legacy stream of each device that it touches.
        let auxiliary = (self.stream != Stream::LEGACY).then(|| AuxiliaryStream::acquire(&cx)).transpose()?;
        let other = Self { cx, stream: auxiliary.as_ref().map_or(Stream::LEGACY, |auxiliary| auxiliary.stream) };
        self.order_before(other, || Ok(()))?;
        let result = enqueue_work(other);
        result.and(other.order_before(self, release_later(auxiliary)))
    }
}

/// Returns an action that only drops `value`.
fn release_later(value: impl Send + 'static) -> impl FnOnce() -> CudaResult + Send {
    move || {
        drop(value);
        Ok(())
    }
}

/// A non-blocking stream for the exclusive use of one operation. Dropping it returns it to its context's pool.
struct AuxiliaryStream {
    context: &'static ContextState,
    generation: ContextGeneration,
    stream: Stream,
}

impl AuxiliaryStream {
    fn acquire(cx: &CallContext) -> CudaResult<Self> {
        let context = cx.require_context()?;
        let idle = context.idle_streams.lock().pop();
        let stream = idle.map_or_else(|| cx.create_stream(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32), Ok)?;
        Ok(Self { context, generation: context.generation(), stream })
    }
}

impl Drop for AuxiliaryStream {
    fn drop(&mut self) {
        if self.context.generation() == self.generation {
            self.context.idle_streams.lock().push(self.stream);
        }
    }
}

/// Makes `stream` wait for `event`, which belongs to the worker `owner`. `wait_in_owner` queues the wait for the event
/// on a stream of that worker.
pub fn wait_for_foreign_event(
    cx: &CallContext,
    stream: Stream,
    event: Event,
    owner: &WorkerConnection,
    wait_in_owner: impl FnOnce(&CallContext, Stream) -> CudaResult,
) -> CudaResult {
    let waiting = ContextStream::from_application_stream(cx, cx.resolve_stream(stream)?)?;
    let context = owner.events.get(event).and_then(|event| owner.find_owning_context(event.context));
    let owner_cx = cx.with_context(context.ok_or(Status::INVALID_HANDLE)?);
    let auxiliary = AuxiliaryStream::acquire(&owner_cx)?;
    wait_in_owner(&owner_cx, auxiliary.stream)?;
    ContextStream { cx: owner_cx, stream: auxiliary.stream }.order_before(waiting, release_later(auxiliary))
}

/// Where a copy has to run.
pub enum CopyRoute {
    /// In the call's worker.
    Local,
    /// In the call's worker, but one end is another worker's pinned memory, which is pageable to this one. The stream
    /// has been synchronized.
    LocalAsPageable,
    /// In another worker, which has all of the copy's device memory.
    Foreign(&'static ContextState),
    /// Through this process, between the devices of two workers.
    Relayed(RelayEnds),
}

#[derive(Clone, Copy)]
pub struct RelayEnds {
    destination: &'static ContextState,
    source: &'static ContextState,
}

/// Selects the route of a copy in `stream`. `ends` holds the destination and the source: addresses or array handles.
pub fn select_copy_route(cx: &CallContext, stream: Stream, ends: [usize; 2]) -> CudaResult<CopyRoute> {
    let (local_index, owners) = (cx.worker.index, ends.map(|end| cx.workers.find_by_address(end)));
    if owners.iter().flatten().all(|owner| owner.index == local_index) {
        return Ok(CopyRoute::Local);
    }
    let find_device_context = |index: usize| {
        let owner = owners[index].filter(|owner| owner.regions.get(ends[index]).is_none());
        owner.map(|owner| owner.find_owning_context(ends[index]).ok_or(Status::INVALID_VALUE)).transpose()
    };
    Ok(match [find_device_context(0)?, find_device_context(1)?] {
        [Some(destination), Some(source)] if destination.worker_index != source.worker_index => {
            CopyRoute::Relayed(RelayEnds { destination, source })
        }
        [Some(context), _] | [_, Some(context)] if context.worker_index != local_index => CopyRoute::Foreign(context),
        _ => {
            // A pageable upload reads its source at once, and earlier work may not have written it yet.
            if !capture_state::is_capturing(cx, stream)? {
                cx.synchronize_stream(stream)?;
            }
            CopyRoute::LocalAsPageable
        }
    })
}

/// Runs `enqueue_work` in `context`, on a stream there that is ordered with `stream`.
pub fn run_in_context(
    cx: &CallContext,
    stream: Stream,
    context: &'static ContextState,
    enqueue_work: impl FnOnce(&CallContext, Stream) -> CudaResult,
) -> CudaResult {
    ContextStream::from_application_stream(cx, stream)?
        .run_in_context(context, |other| enqueue_work(&other.cx, other.stream))
}

/// Copies `row_len` bytes for each destination and source address in `rows`, in the order of `stream`.
pub fn relay_rows(
    cx: &CallContext,
    stream: Stream,
    ends: RelayEnds,
    rows: impl Iterator<Item = (Address, Address)>,
    row_len: usize,
) -> CudaResult {
    let origin = ContextStream::from_application_stream(cx, stream)?;
    origin.run_in_context(ends.source, |from| {
        origin.run_in_context(ends.destination, |to| {
            for (destination, source) in rows {
                location::validate_device_range(&to.cx, destination, row_len)?;
                location::validate_device_range(&from.cx, source, row_len)?;
                for offset in (0..row_len).step_by(STAGING_CHUNK_BYTES) {
                    relay_part(
                        to,
                        destination + offset,
                        from,
                        source + offset,
                        STAGING_CHUNK_BYTES.min(row_len - offset),
                    )?;
                }
            }
            Ok(())
        })
    })
}

/// The staging buffers of one part, which count against `MAX_RELAY_BYTES` until they are dropped.
struct RelayBuffers {
    in_source: StagingBuffer,
    in_destination: StagingBuffer,
    counted_bytes: usize,
    relay_bytes: &'static AtomicUsize,
}

impl Drop for RelayBuffers {
    fn drop(&mut self) {
        self.relay_bytes.fetch_sub(self.counted_bytes, Relaxed);
    }
}

fn relay_part(to: ContextStream, destination: Address, from: ContextStream, source: Address, len: usize) -> CudaResult {
    let staging = Arc::new(RelayBuffers {
        in_source: buffers::acquire_staging_buffer(&from.cx, len)?,
        in_destination: buffers::acquire_staging_buffer(&to.cx, len)?,
        counted_bytes: len.max(MIN_STAGING_BYTES),
        relay_bytes: &to.cx.workers.relay_bytes,
    });
    let is_over_limit = staging.relay_bytes.fetch_add(staging.counted_bytes, Relaxed) > MAX_RELAY_BYTES;
    let enqueue_copy = |ContextStream { cx, stream }, kind, to, from| {
        // SAFETY: both addresses are the worker's, so the call takes no pointers into this process.
        cx.post_if(
            unsafe { Memcpy1D { kind, to, from, len, stream, is_synchronous: false }.build_async_request(&cx) }?,
            true,
        )
    };

    enqueue_copy(from, MemcpyKind::DeviceToHost, staging.in_source.address(), source)?;
    let (sender, receiver, shared) = (from.cx.worker, to.cx.worker, staging.clone());
    from.order_before(to, move || {
        let local = shared.in_source.address();
        let download = TransferRange { direction: Direction::ToClient, local, remote: local, len };
        let upload =
            TransferRange { direction: Direction::ToWorker, remote: shared.in_destination.address(), ..download };
        // SAFETY: `shared` keeps both buffers allocated, and each holds at least `len` bytes.
        unsafe {
            if !sender.session.kind.shares_memory() {
                connection::transfer_blocking(sender.session, download, None)?;
            }
            receiver.memory.scan_upload(local, len, destination)?;
            connection::transfer_blocking(receiver.session, upload, None)
        }
    })?;
    enqueue_copy(to, MemcpyKind::HostToDevice, destination, staging.in_destination.address())?;
    stream_actions::enqueue_status_action(&to.cx, to.stream, move |_| _ = &staging)?;
    if is_over_limit { to.cx.synchronize_stream(to.stream) } else { Ok(()) }
}
