//! Blocks a stream until this process signals it, with no thread waiting on either side.

use std::sync::Arc;

use outboard_calls::{
    Status, Stream, sys,
    table::{cuStreamWaitValue32_v2, outboardNotifyDownload, outboardWrite},
    types::Address,
};
use outboard_link::{Direction, FlushMode, TransferObserver, TransferRange};

use crate::{
    call::{call_context::CallContext, capture_state, stream_actions},
    error::CudaResult,
    memory::{
        staging::{SEMAPHORES_PER_DIRECTION, SemaphoreSlot},
        transfers::DirectAccess,
    },
    rpc::connection,
    transfer::buffers,
    worker::WorkerConnection,
};

/// A word in the worker's pinned memory, and the value that signals it.
#[derive(Clone)]
pub struct StreamSemaphore {
    pub worker: &'static WorkerConnection,
    address: Address,
    slot: Arc<SemaphoreSlot>,
}

impl StreamSemaphore {
    pub fn new(cx: &CallContext) -> CudaResult<Self> {
        let pool = cx.worker.staging.get_or_create(cx.require_context()?.handle);
        let slot = match pool.acquire_semaphore() {
            Some(slot) => slot,
            // Natively, too, a call blocks when too much work is queued.
            None => cx.synchronize_context().and_then(|()| pool.acquire_semaphore().ok_or(Status::OUT_OF_MEMORY))?,
        };
        let address = buffers::get_semaphore_address(cx, Direction::ToWorker, slot.index)?;
        Ok(Self { worker: cx.worker, address, slot: Arc::new(slot) })
    }

    /// Makes `stream` wait until the semaphore is signaled.
    pub fn enqueue_wait(&self, cx: &CallContext, stream: Stream) -> CudaResult {
        let flags = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        let call = cuStreamWaitValue32_v2 { stream, address: self.address, value: self.slot.value, flags };
        // SAFETY: the call takes no pointers into this process.
        cx.post_if(unsafe { cx.build_request(call) }?.without_pointer_scan(), true)
    }

    /// Signals through the message ring, and so after all earlier messages. A failure has closed the connection.
    pub fn signal(&self) {
        let bytes = self.slot.value.to_le_bytes();
        let call = outboardWrite { to: self.address, len: bytes.len(), from: bytes[..].into() };
        // SAFETY: the pointer is to a local.
        let _ = unsafe { connection::send_immediate(self.worker.session, call, FlushMode::Immediate) };
    }

    /// Signals without the help of the worker's executors, which may be blocked in the driver on this very stream.
    fn signal_over_bulk(&self) {
        let (local, len) = (&raw const self.slot.value as usize, size_of_val(&self.slot.value));
        let range = TransferRange { direction: Direction::ToWorker, local, remote: self.address, len };
        // SAFETY: the source is a field of `self`, and the destination is in the arena.
        let _ = unsafe { connection::transfer_blocking(self.worker.session, range, None) };
    }
}

/// Signals a semaphore when an upload has arrived.
pub struct UploadObserver {
    pub semaphore: StreamSemaphore,
    pub _access: Arc<DirectAccess>,
}

impl TransferObserver for UploadObserver {
    fn on_transfer_complete(&self) {
        self.semaphore.signal_over_bulk();
    }
}

/// Has the worker report download `id` of `range` when `stream` reaches this point.
pub fn enqueue_notification(cx: &CallContext, stream: Stream, id: usize, range: TransferRange) -> CudaResult {
    let flag = buffers::get_semaphore_address(cx, Direction::ToClient, id % SEMAPHORES_PER_DIRECTION)?;
    // A word starts at 0, and no two consecutive uses of it have the same value.
    let value = u32::try_from(id / SEMAPHORES_PER_DIRECTION % (1 << 31)).unwrap_or(0) + 1;
    let call = outboardNotifyDownload { stream, id, flag, value, address: range.remote, len: range.len };
    // SAFETY: the call takes no pointers into this process.
    cx.post_if(unsafe { cx.build_request(call) }?.without_pointer_scan(), true)
}

/// Runs `transfer` when `stream` reaches this point, and blocks the stream until it returns. `transfer` must not wait
/// for the GPU, and returns whether it has sent messages that must precede the stream's later work. Unlike a host
/// function, it is not delayed by the host functions of other streams.
pub fn enqueue_transfer(
    cx: &CallContext,
    stream: Stream,
    direction: Direction,
    transfer: impl Fn() -> CudaResult<bool> + Clone + Send + Sync + 'static,
) -> CudaResult {
    let (worker, writes_host_memory) = (cx.worker, direction == Direction::ToClient);
    if !capture_state::is_capturing(cx, stream)? {
        let (semaphore, transfer) = (StreamSemaphore::new(cx)?, transfer.clone());
        let guards = (semaphore.clone(), writes_host_memory.then(|| worker.coherence.add_host_dependency()));
        let action = move || {
            let (semaphore, _dependency) = guards;
            // A failure has closed the connection.
            let has_sent = worker.coherence.acquire_for_action().and_then(|()| transfer()) == Ok(true);
            if has_sent || writes_host_memory && worker.memory.cache.scan_cost() > 0 {
                let _ = worker.coherence.flush_host_writes();
                semaphore.signal();
            } else {
                semaphore.signal_over_bulk();
            }
        };
        if let Some(id) = worker.memory.transfers().begin_marker(Box::new(action)) {
            let marker = TransferRange { direction, local: 0, remote: 0, len: 0 };
            enqueue_notification(cx, stream, id, marker)
                .inspect_err(|_| worker.memory.transfers().remove_download(id))?;
            return semaphore.enqueue_wait(cx, stream);
        }
    }
    stream_actions::enqueue_action(cx, stream, writes_host_memory, move || _ = transfer())
}
