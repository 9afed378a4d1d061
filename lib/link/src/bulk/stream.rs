//! A bulk channel over a stream of records, for TCP and ivshmem.
//!
//! Only the client sends requests, so a worker can never choose which client memory is written.

use std::{ops::Range, slice, sync::Arc, thread::JoinHandle};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{
    channel::BulkChannel,
    range::{Direction, TransferRange},
};
use crate::{
    error::LinkError,
    os::thread::spawn_thread,
    record::{EncryptedStream, MAX_RECORD_BYTES},
    traffic::TrafficCounters,
};

/// A blocking stream of records of at most [`MAX_RECORD_BYTES`]. The receiver knows each record's length in advance.
pub(crate) trait RecordStream: Send + 'static {
    fn send(&mut self, record: &[u8]) -> Result<(), LinkError>;
    fn receive(&mut self, record: &mut [u8]) -> Result<(), LinkError>;

    /// Sends `request` and then `data`, as two records.
    fn send_request_with_data(&mut self, request: &BulkRequest, data: &[u8]) -> Result<(), LinkError> {
        self.send(request.as_bytes()).and_then(|()| self.send(data))
    }
}

impl RecordStream for EncryptedStream {
    fn send(&mut self, record: &[u8]) -> Result<(), LinkError> {
        self.writer.send(record)
    }

    fn receive(&mut self, record: &mut [u8]) -> Result<(), LinkError> {
        self.reader.receive(record)
    }

    /// Saves a system call, and a wake-up of the worker's thread that would find no data yet.
    fn send_request_with_data(&mut self, request: &BulkRequest, data: &[u8]) -> Result<(), LinkError> {
        self.writer.send_pair(request.as_bytes(), data)
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct BulkRequest {
    pub operation: usize,
    pub address: usize,
    pub len: usize,
}

impl BulkRequest {
    /// The worker responds with the bytes of the range.
    pub const READ: usize = 0;
    /// The bytes of the range follow, and the worker responds with one byte.
    pub const WRITE: usize = 1;
    /// The worker registers the range with its RDMA adapter, and responds with the remote key.
    pub const REGISTER: usize = 2;
    /// The worker deregisters the regions that start in the range. There is no response.
    pub const DEREGISTER: usize = 3;
    /// `address` and `len` hold the bytes that the client has written and read by RDMA since its last report.
    pub const REPORT_TRAFFIC: usize = 4;

    pub fn new(operation: usize, range: Range<usize>) -> Self {
        Self { operation, address: range.start, len: range.len() }
    }
}

/// # Safety
/// The `len` bytes at `address` are readable.
unsafe fn send_memory(stream: &mut impl RecordStream, address: usize, len: usize) -> Result<(), LinkError> {
    // SAFETY: guaranteed by the caller.
    let bytes = unsafe { slice::from_raw_parts(address as *const u8, len) };
    bytes.chunks(MAX_RECORD_BYTES).try_for_each(|record| stream.send(record))
}

/// # Safety
/// The `len` bytes at `address` are writable.
unsafe fn receive_memory(stream: &mut impl RecordStream, address: usize, len: usize) -> Result<(), LinkError> {
    // SAFETY: guaranteed by the caller.
    let bytes = unsafe { slice::from_raw_parts_mut(address as *mut u8, len) };
    bytes.chunks_mut(MAX_RECORD_BYTES).try_for_each(|record| stream.receive(record))
}

/// The client's end of the channel.
impl<S: RecordStream> BulkChannel for S {
    unsafe fn transfer(&mut self, range: TransferRange) -> Result<(), LinkError> {
        let remote = range.remote..range.remote + range.len;
        match range.direction {
            Direction::ToWorker => {
                let (request, first_len) =
                    (BulkRequest::new(BulkRequest::WRITE, remote), range.len.min(MAX_RECORD_BYTES));
                // SAFETY: the caller guarantees the local range.
                unsafe {
                    self.send_request_with_data(&request, slice::from_raw_parts(range.local as _, first_len))?;
                    send_memory(self, range.local + first_len, range.len - first_len)?;
                }
                self.receive(&mut [0])
            }
            Direction::ToClient => {
                self.send(BulkRequest::new(BulkRequest::READ, remote).as_bytes())?;
                // SAFETY: the caller guarantees the local range.
                unsafe { receive_memory(self, range.local, range.len) }
            }
        }
    }
}

/// Starts the worker's end of the channel: a thread that serves requests until the first error, which it passes to
/// `on_error`. `handle_other` gets `REGISTER`, `DEREGISTER` and unknown requests, after their range has been checked.
///
/// # Safety
/// All of `arena` stays mapped, and the client may read and write it.
pub(crate) unsafe fn spawn_channel_server<S: RecordStream>(
    mut stream: S,
    arena: Range<usize>,
    traffic: Arc<TrafficCounters>,
    on_error: impl FnOnce(LinkError) + Send + 'static,
    mut handle_other: impl FnMut(&mut S, &BulkRequest) -> Result<(), LinkError> + Send + 'static,
) -> Result<JoinHandle<()>, LinkError> {
    let serve_request = move || {
        let mut request = BulkRequest::new_zeroed();
        stream.receive(request.as_mut_bytes())?;
        if request.operation == BulkRequest::REPORT_TRAFFIC {
            traffic.add_bulk_bytes(request.address, request.len);
            return Ok(());
        }
        if !arena.contains(&request.address) || request.len > arena.end - request.address {
            return Err(LinkError::Malformed("a transfer outside the arena"));
        }
        match request.operation {
            BulkRequest::READ => {
                traffic.add_bulk_bytes(0, request.len);
                // SAFETY: the range is inside the arena.
                unsafe { send_memory(&mut stream, request.address, request.len) }
            }
            BulkRequest::WRITE => {
                traffic.add_bulk_bytes(request.len, 0);
                // SAFETY: the range is inside the arena.
                unsafe { receive_memory(&mut stream, request.address, request.len) }?;
                stream.send(&[1])
            }
            _ => handle_other(&mut stream, &request),
        }
    };
    let serve_until_error = move || std::iter::repeat_with(serve_request).find_map(Result::err).map_or((), on_error);
    Ok(spawn_thread("bulk", serve_until_error)?)
}

pub(crate) fn reject_request<S>(_: &mut S, _: &BulkRequest) -> Result<(), LinkError> {
    Err(LinkError::Malformed("an unknown request on a bulk channel"))
}
