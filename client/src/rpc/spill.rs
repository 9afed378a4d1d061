//! Requests that exceed the message size limit. What their arguments point to goes through the worker's arena.
//!
//! The data is sent in ordinary messages, because an NVML client does not map the arena.

use outboard_calls::{
    Frame, Raw, SpilledFrame, slot,
    table::{outboardRead, outboardWrite},
    wire::MAX_INLINE_BYTES,
};
use outboard_link::{FlushMode, MAX_MESSAGE_BYTES};
use outboard_session::{Reply, Session};

use crate::{error::CudaResult, rpc::connection, state::arena::ArenaAllocation};

/// Runs the request in `frame`, and returns the reply that it would have had as a single message. `buffer` holds at least
/// `frame.size()` bytes. `send_and_wait` receives a small frame to send in place of `frame`.
pub fn run_spilled_request(
    session: &'static Session,
    frame: &Frame,
    buffer: &ArenaAllocation,
    send_and_wait: impl FnOnce(Frame) -> CudaResult<Reply>,
) -> CudaResult<Reply> {
    assert!(buffer.len >= frame.size(), "{} bytes cannot hold a frame of {} bytes", buffer.len, frame.size());
    let SpilledFrame { contents, request, reply_range } = frame.spill(buffer.address);
    for (to, chunk) in (buffer.address..).step_by(MAX_INLINE_BYTES).zip(contents.chunks(MAX_INLINE_BYTES)) {
        let write = outboardWrite { to, len: chunk.len(), from: chunk.into() };
        // SAFETY: the source is `chunk`, and the destination lies in `buffer`.
        unsafe { connection::send_immediate(session, write, FlushMode::Deferred) }?;
    }
    drop(contents);
    let reply = send_and_wait(request)?;
    let results = read_arena(session, buffer.address + reply_range.start, reply_range.len())?;
    Ok(Reply { results, ..reply })
}

fn read_arena(session: &'static Session, address: usize, len: usize) -> CudaResult<Vec<u8>> {
    const CHUNK_BYTES: usize = MAX_MESSAGE_BYTES / 2;
    let (mut bytes, mut frame) = (vec![0; len], Frame::default());
    for (from, chunk) in (address..).step_by(CHUNK_BYTES).zip(bytes.chunks_mut(CHUNK_BYTES)) {
        // SAFETY: the only local pointer is to `chunk`, which outlives `unpack`.
        unsafe {
            frame.start(outboardRead { to: Raw::NULL, from, len: chunk.len() })?;
            frame.add_trailing_output(slot!(outboardRead, to), chunk.as_mut_ptr(), chunk.len())?;
        }
        let reply = session.send_and_wait(&mut frame)?;
        frame.unpack(reply.status, &reply.results)?;
    }
    Ok(bytes)
}
