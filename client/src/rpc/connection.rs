//! Messages and transfers that belong to no application thread. They bypass callback barriers and coherence.

use outboard_calls::{
    Call, Frame,
    table::outboardWrite,
    wire::{MAX_INLINE_BYTES, flag},
};
use outboard_link::{Direction, FlushMode, TransferObserver, TransferRange};
use outboard_session::Session;

use crate::error::CudaResult;

/// Sends an internal call, which the worker runs on receipt, before any later request of any thread.
pub unsafe fn send_immediate(session: &Session, call: impl Call, flush: FlushMode) -> CudaResult {
    let mut frame = Frame::default();
    frame.start(call)?;
    frame.header.flags = flag::IMMEDIATE;
    session.send(&mut frame, flush)
}

/// Transfers `range` over the bulk channels and waits for completion. A failure closes the connection.
pub unsafe fn transfer_blocking(
    session: &Session,
    range: TransferRange,
    observer: Option<Box<dyn TransferObserver>>,
) -> CudaResult {
    session.bulk.transfer_blocking(range, observer).map_err(|error| session.mark_disconnected(error))
}

/// Writes `bytes` to the worker's arena at `address`. Later requests see them.
///
/// # Safety
/// The destination lies in an arena allocation of the caller's.
pub unsafe fn write_arena(session: &Session, address: usize, bytes: &[u8]) -> CudaResult {
    let len = bytes.len();
    if len > MAX_INLINE_BYTES || session.kind.shares_memory() {
        let range =
            TransferRange { direction: Direction::ToWorker, local: bytes.as_ptr() as usize, remote: address, len };
        return transfer_blocking(session, range, None);
    }
    send_immediate(session, outboardWrite { to: address, len, from: bytes.into() }, FlushMode::Deferred)
}
