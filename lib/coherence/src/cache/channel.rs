//! Typed commands over a [`Transport`], and the queue of updates from the worker.

use std::{collections::VecDeque, ops::Range};

use parking_lot::Mutex;
use zerocopy::{FromBytes, IntoBytes};

use crate::{
    geometry::PAGE_BYTES,
    parallel::try_for_each_chunk,
    patch::Patch,
    wire::{Command, MAX_INLINE_BYTES, Operation, UpdateHeader, WatchMode},
};

/// The most that one command reads or writes.
pub const MAX_TRANSFER_BYTES: usize = 32 << 20;

/// The staging buffer has a half for each direction, because a fetch can cause a write-back before it completes.
pub const STAGING_BYTES: usize = 2 * MAX_TRANSFER_BYTES;
const UPLOAD_OFFSET: usize = MAX_TRANSFER_BYTES;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the connection to the worker is lost")]
    Disconnected,
    #[error("a paging system call failed: {0}")]
    System(#[from] nix::Error),
}

/// The addresses of a page-aligned buffer of [`STAGING_BYTES`] on each side.
#[derive(Clone, Copy)]
pub struct Staging {
    pub local: usize,
    pub remote: usize,
}

/// The connection to the worker. No method may touch memory that the cache pages, or wait for a thread that does.
pub trait Transport: Copy + Send + Sync + 'static {
    /// Sends a command that the worker executes before any later request.
    fn post(&self, command: &Command, input: &[u8]) -> Result<(), Error>;

    /// Sends a command, and waits for its output and for the result of [`crate::HomeMemory::execute`].
    fn call(&self, command: &Command, output: &mut [u8]) -> Result<u64, Error>;

    fn staging(&self) -> Staging;

    /// Copies the bytes at `offsets` of the staging buffer to the worker.
    fn upload(&self, offsets: Range<usize>) -> Result<(), Error>;

    /// Copies the bytes at `offsets` of the staging buffer from the worker.
    fn download(&self, offsets: Range<usize>) -> Result<(), Error>;

    /// Delivers the messages that have arrived.
    fn poll(&self);

    /// Waits for the data that the worker has announced by other means, since an update may hold its flag.
    fn wait_for_downloads(&self);

    /// Observes bytes that the CPU has written, on their way to the worker.
    fn inspect_writes(&self, bytes: &[u8]);

    /// Whether a running kernel may be polling the worker's `address`.
    fn may_be_polled(&self, address: usize) -> bool;

    /// Waits for the submitted work that can access `address`, and for the update with its writes, unless that work is
    /// known to depend on the CPU. It runs on a thread of its own, so it may block indefinitely.
    fn wait_for_gpu(&self, address: usize);

    /// Observes that the CPU and the GPU have written to the byte at `address` concurrently, so that one write was lost.
    fn report_conflict(&self, address: usize);
}

pub struct Channel<T>(pub T);

impl<T: Transport> Channel<T> {
    pub fn post(&self, operation: Operation, mode: WatchMode, range: &Range<usize>) -> Result<(), Error> {
        self.0.post(&Command::new(operation, mode, range), &[])
    }

    /// Returns once the update that holds `range` is in the queue.
    pub fn request_resend(&self, range: &Range<usize>) -> Result<(), Error> {
        self.0.call(&Command::new(Operation::Resend, WatchMode::Patched, range), &mut []).map(drop)
    }

    /// Replaces the worker's memory at `address` with `bytes`.
    pub fn write(&self, address: usize, bytes: &[u8]) -> Result<(), Error> {
        let mut chunks = (address..).step_by(MAX_TRANSFER_BYTES).zip(bytes.chunks(MAX_TRANSFER_BYTES));
        chunks.try_for_each(|(address, chunk)| self.send_input(Operation::Write, address, chunk))
    }

    /// With `is_atomic`, a running kernel sees all of `patches` or none.
    pub fn send_patches(&self, patches: &[Patch], is_atomic: bool) -> Result<(), Error> {
        let chunks = patches.chunks(MAX_TRANSFER_BYTES / size_of::<Patch>());
        (0..chunks.len()).rev().zip(chunks).try_for_each(|(remaining_count, chunk)| {
            let operation = match (is_atomic, remaining_count) {
                (false, _) => Operation::Patch,
                (true, 0) => Operation::AtomicPatch,
                (true, _) => Operation::QueuePatch,
            };
            self.send_input(operation, 0, chunk.as_bytes())
        })
    }

    fn send_input(&self, operation: Operation, address: usize, input: &[u8]) -> Result<(), Error> {
        let command = Command::new(operation, WatchMode::Unwatched, &(address..address + input.len()));
        let inspect = |chunk: Range<usize>| match operation {
            Operation::Write => self.0.inspect_writes(&input[chunk]),
            _ => {
                let patches = <[Patch]>::ref_from_bytes(input).unwrap_or_default();
                let [start, end] = [chunk.start, chunk.end].map(|offset| offset / size_of::<Patch>());
                patches[start..end].iter().for_each(|patch| self.0.inspect_writes(patch.words.as_bytes()));
            }
        };
        if input.len() <= MAX_INLINE_BYTES {
            inspect(0..input.len());
            return self.0.post(&command, input);
        }
        let staging = self.0.staging();
        try_for_each_chunk(input.len(), |chunk| {
            let offsets = UPLOAD_OFFSET + chunk.start..UPLOAD_OFFSET + chunk.end;
            // SAFETY: the input fits the staging buffer, which the cache's lock reserves.
            unsafe {
                input[chunk.clone()].as_ptr().copy_to_nonoverlapping((staging.local + offsets.start) as _, chunk.len())
            };
            inspect(chunk);
            self.0.upload(offsets)
        })?;
        self.0.call(&Command { staging: staging.remote + UPLOAD_OFFSET, ..command }, &mut []).map(drop)
    }

    /// Has the worker read `range`, which starts at a page boundary.
    pub fn read(&self, range: &Range<usize>, mode: WatchMode) -> Result<Snapshot, Error> {
        let (command, staging) = (Command::new(Operation::Read, mode, range), self.0.staging());
        let padded_len = range.len().next_multiple_of(PAGE_BYTES);
        if range.len() > MAX_INLINE_BYTES {
            let sequence = self.0.call(&Command { staging: staging.remote, ..command }, &mut [])?;
            return Ok(Snapshot { sequence, padded_len, inline_bytes: None });
        }
        let mut bytes = vec![0; padded_len];
        let sequence = self.0.call(&command, &mut bytes[..range.len()])?;
        Ok(Snapshot { sequence, padded_len, inline_bytes: Some(bytes) })
    }

    /// Calls `consume` concurrently with the offsets and the address of each chunk of `snapshot`.
    pub fn receive(
        &self,
        snapshot: &Snapshot,
        consume: impl Fn(Range<usize>, usize) -> Result<(), Error> + Sync,
    ) -> Result<(), Error> {
        match &snapshot.inline_bytes {
            Some(bytes) => consume(0..bytes.len(), bytes.as_ptr() as usize),
            None => try_for_each_chunk(snapshot.padded_len, |chunk| {
                self.0.download(chunk.clone())?;
                consume(chunk.clone(), self.0.staging().local + chunk.start)
            }),
        }
    }
}

/// Memory that the worker has read. It is valid until the next read.
pub struct Snapshot {
    /// The last update that precedes it.
    pub sequence: u64,
    padded_len: usize,
    inline_bytes: Option<Vec<u8>>,
}

/// The GPU's writes between two consistent snapshots.
#[derive(Default)]
pub struct Update {
    pub invalidated: Vec<usize>,
    pub patches: Vec<Patch>,
    /// The addresses of bytes that the CPU and the GPU have written concurrently.
    pub conflicts: Vec<usize>,
    /// It includes blocks that the client asked for again, and all updates before those.
    pub has_resent: bool,
}

/// Holds updates until a thread has the cache's lock. The thread that reads the link must never wait for that lock.
#[derive(Default)]
pub struct Inbox(Mutex<VecDeque<(UpdateHeader, Vec<u8>)>>);

impl Inbox {
    pub fn push(&self, message: &[u8]) {
        if let Ok((header, body)) = UpdateHeader::read_from_prefix(message) {
            self.0.lock().push_back((header, body.to_vec()));
        }
    }

    /// Appends the complete updates up to `max_sequence` to `update`. Returns whether there were any.
    pub fn drain_into(&self, update: &mut Update, max_sequence: u64) -> bool {
        let mut messages = self.0.lock();
        let is_end = |(header, _): &(UpdateHeader, _)| header.is_last_message != 0 && header.sequence <= max_sequence;
        let Some(last_index) = messages.iter().rposition(is_end) else { return false };
        for (header, body) in messages.drain(..=last_index) {
            let (addresses, patches) = body.split_at(body.len().min(8 * header.invalidated_count as usize));
            update.invalidated.extend(addresses.as_chunks().0.iter().map(|&bytes| usize::from_le_bytes(bytes)));
            let patches =
                patches.chunks_exact(size_of::<Patch>()).filter_map(|bytes| Patch::read_from_bytes(bytes).ok());
            update.patches.extend(patches.filter(|patch| patch.address.is_multiple_of(crate::patch::LINE_BYTES)));
            update.conflicts.extend(Some(header.conflict_address).filter(|&address| address != 0));
        }
        true
    }
}
