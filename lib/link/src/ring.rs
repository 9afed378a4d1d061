//! A ring buffer of messages with one writer and one reader, which may be in different processes.
//!
//! A message is stored as an 8-byte length and then its bytes, padded to a multiple of 8. Positions count bytes since
//! the start of the connection and never wrap. Neither side trusts the other: every offset is taken modulo the capacity.

use std::{
    io,
    mem::offset_of,
    ops::Range,
    sync::{
        Arc,
        atomic::{
            AtomicU32, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
        },
    },
};

use crossbeam_utils::CachePadded;

use crate::{
    error::LinkError,
    limits::MAX_MESSAGE_BYTES,
    message::{MessageBuffer, MessageReceiver},
    os::mapping::{FileOffset, Mapping},
};

pub(crate) const CAPACITY: usize = 2 * MAX_MESSAGE_BYTES;
pub(crate) const HEADER_BYTES: usize = 4096;
/// The size of a ring's mapping: the header page and then the messages.
pub(crate) const MAPPING_BYTES: usize = HEADER_BYTES + CAPACITY;
const LENGTH_BYTES: usize = size_of::<usize>();

#[repr(C)]
struct Header {
    write_position: CachePadded<AtomicUsize>,
    read_position: CachePadded<AtomicUsize>,
    is_reader_asleep: CachePadded<AtomicU32>,
}

// The layout is part of the wire format, so it must not change with crossbeam's choice of padding.
const _: () = assert!(offset_of!(Header, read_position) == 128 && offset_of!(Header, is_reader_asleep) == 256);

#[derive(Clone)]
pub(crate) struct Ring(Arc<Mapping>);

impl Ring {
    /// Maps [`MAPPING_BYTES`] of `file`, or creates a private ring if `file` is `None`.
    pub fn new(file: Option<FileOffset>) -> io::Result<Self> {
        Ok(Self(Arc::new(Mapping::new(MAPPING_BYTES, file)?)))
    }

    pub fn create_writer(&self) -> RingWriter {
        RingWriter { ring: self.clone(), write_position: 0, cached_read_position: 0, acked_position: None }
    }

    pub fn create_reader(&self) -> RingReader {
        RingReader { ring: self.clone(), cached_write_position: 0, read_position: 0 }
    }

    /// Replaces the previous reader with one that starts at `position`, whose bytes must still be in the ring.
    pub fn create_reader_at(&self, position: usize) -> RingReader {
        self.header().read_position.store(position, SeqCst);
        RingReader { ring: self.clone(), cached_write_position: position, read_position: position }
    }

    /// The addresses of the message area, which excludes the header.
    pub fn data_addresses(&self) -> Range<usize> {
        let mapping = self.0.addresses();
        mapping.start + HEADER_BYTES..mapping.end
    }

    pub fn write_position(&self) -> usize {
        self.header().write_position.load(Acquire)
    }

    pub fn read_position(&self) -> usize {
        self.header().read_position.load(Acquire)
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with the header page, and the header's atomics are valid with any contents.
        unsafe { self.0.start().cast().as_ref() }
    }

    /// Returns the `len` bytes at `position`, truncated at the end of the ring.
    fn get_segment(&self, position: usize, len: usize) -> *mut [u8] {
        let offset = position % CAPACITY;
        std::ptr::slice_from_raw_parts_mut(
            self.0.start().as_ptr().wrapping_add(HEADER_BYTES + offset),
            len.min(CAPACITY - offset),
        )
    }

    /// Returns the `len` bytes at `position` as two segments. The second is empty unless the range wraps.
    fn get_segments(&self, position: usize, len: usize) -> [*mut [u8]; 2] {
        let first = self.get_segment(position, len);
        [first, self.get_segment(0, len - first.len())]
    }

    pub fn is_empty(&self) -> bool {
        self.header().write_position.load(SeqCst) == self.header().read_position.load(SeqCst)
    }

    /// Calls `sleep` if the ring is empty. A concurrent writer gets `true` from [`Self::claim_wakeup`].
    pub fn sleep_if_empty(&self, sleep: impl FnOnce()) {
        self.header().is_reader_asleep.store(1, SeqCst);
        if self.is_empty() {
            sleep();
        }
        self.header().is_reader_asleep.store(0, Relaxed);
    }

    /// Returns `true` to one caller for each sleep of the reader. That caller must wake the reader.
    pub fn claim_wakeup(&self) -> bool {
        let is_asleep = &self.header().is_reader_asleep;
        is_asleep.load(SeqCst) != 0 && is_asleep.swap(0, SeqCst) != 0
    }
}

pub(crate) struct RingWriter {
    ring: Ring,
    write_position: usize,
    /// Avoids fetching the reader's cache line for every message.
    cached_read_position: usize,
    /// Replaces the read position where bytes must be kept for retransmission after they have been read.
    acked_position: Option<Arc<AtomicUsize>>,
}

impl RingWriter {
    /// Makes the writer overwrite only bytes before `acked_position`.
    pub fn with_acked_position(self, acked_position: Arc<AtomicUsize>) -> Self {
        Self { acked_position: Some(acked_position), ..self }
    }

    /// Whether the acknowledged position has not moved since the writer last found the ring full.
    pub fn is_waiting_for_ack(&self) -> bool {
        self.acked_position.as_ref().is_some_and(|position| position.load(Acquire) == self.cached_read_position)
    }

    fn has_space(&mut self, len: usize) -> bool {
        let end = self.write_position + len;
        if end.wrapping_sub(self.cached_read_position) > CAPACITY {
            let position = self.acked_position.as_deref().unwrap_or(&self.ring.header().read_position);
            self.cached_read_position = position.load(Acquire);
        }
        end.wrapping_sub(self.cached_read_position) <= CAPACITY
    }

    #[inline]
    fn copy_in(&self, position: usize, bytes: &[u8]) {
        let [first, second] = self.ring.get_segments(position, bytes.len());
        // SAFETY: both segments are inside the mapping, and their lengths add up to `bytes.len()`.
        unsafe {
            first.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), first.len());
            if !second.is_empty() {
                second.cast::<u8>().copy_from_nonoverlapping(bytes[first.len()..].as_ptr(), second.len());
            }
        }
    }

    fn advance(&mut self, len: usize) {
        self.write_position += len;
        self.ring.header().write_position.store(self.write_position, SeqCst);
    }

    /// Writes `head` followed by `body` as one message. Returns `false` if there is not enough space.
    #[inline]
    pub fn write(&mut self, head: &[u8], body: &[u8]) -> Result<bool, LinkError> {
        let len = head.len() + body.len();
        if len > MAX_MESSAGE_BYTES {
            return Err(LinkError::Oversized(len));
        }
        let stored_len = LENGTH_BYTES + len.next_multiple_of(LENGTH_BYTES);
        if !self.has_space(stored_len) {
            return Ok(false);
        }
        self.copy_in(self.write_position, &len.to_le_bytes());
        self.copy_in(self.write_position + LENGTH_BYTES, head);
        self.copy_in(self.write_position + LENGTH_BYTES + head.len(), body);
        self.advance(stored_len);
        // The following lines are in the reader's cache. Prefetching hides that latency from the next message.
        for line in 1..=4 {
            prefetch_for_writing(self.ring.get_segment(self.write_position + 64 * line, 1).cast());
        }
        Ok(true)
    }

    /// Appends `len` raw bytes, which `fill` provides. They are one segment that [`RingReader::drain`] took from the
    /// peer's ring, of which this ring is a replica.
    pub fn append_segment(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), LinkError>,
    ) -> Result<(), LinkError> {
        let segment = self.ring.get_segment(self.write_position, len);
        if segment.len() != len || !self.has_space(len) {
            return Err(LinkError::Malformed("a record that does not fit the ring"));
        }
        // SAFETY: the segment is inside a private mapping, and the reader does not access it before `advance`.
        fill(unsafe { &mut *segment })?;
        self.advance(len);
        Ok(())
    }
}

#[inline]
fn prefetch_for_writing(address: *const u8) {
    // SAFETY: a prefetch does not modify memory and cannot fault.
    unsafe { std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) };
}

pub(crate) struct RingReader {
    ring: Ring,
    /// Avoids fetching the writer's cache line for every message.
    cached_write_position: usize,
    read_position: usize,
}

impl RingReader {
    fn has_bytes(&mut self, len: usize) -> Result<bool, LinkError> {
        if self.cached_write_position.wrapping_sub(self.read_position) < len {
            self.cached_write_position = self.ring.header().write_position.load(Acquire);
        }
        match self.cached_write_position.wrapping_sub(self.read_position) {
            available @ ..=CAPACITY => Ok(available >= len),
            _ => Err(LinkError::Malformed("an invalid ring position")),
        }
    }

    fn advance(&mut self, len: usize) {
        self.read_position += len;
        self.ring.header().read_position.store(self.read_position, Release);
    }

    /// Returns the length of the next message, or `None` if it is not complete yet.
    pub fn peek_len(&mut self) -> Result<Option<usize>, LinkError> {
        if !self.has_bytes(LENGTH_BYTES)? {
            return Ok(None);
        }
        // SAFETY: positions are multiples of `LENGTH_BYTES`, so the length is aligned and does not wrap.
        let len = unsafe { self.ring.get_segment(self.read_position, LENGTH_BYTES).cast::<usize>().read_volatile() };
        if len > MAX_MESSAGE_BYTES {
            return Err(LinkError::Oversized(len));
        }
        Ok(self.has_bytes(LENGTH_BYTES + len.next_multiple_of(LENGTH_BYTES))?.then_some(len))
    }

    pub fn position(&self) -> usize {
        self.read_position
    }

    /// Copies the next message to `destination` and consumes it.
    ///
    /// # Safety
    /// [`Self::peek_len`] has returned `len`, and `destination` is valid for `len` bytes.
    #[inline]
    unsafe fn copy_out(&mut self, destination: *mut u8, len: usize) {
        let [first, second] = self.ring.get_segments(self.read_position + LENGTH_BYTES, len);
        // SAFETY: both segments are inside the mapping, and their lengths add up to `len`.
        unsafe {
            destination.copy_from_nonoverlapping(first.cast(), first.len());
            destination.add(first.len()).copy_from_nonoverlapping(second.cast(), second.len());
        }
        self.advance(LENGTH_BYTES + len.next_multiple_of(LENGTH_BYTES));
    }

    /// Moves the next message into `message`. Returns `false` if there is none.
    pub fn read(&mut self, message: &mut MessageBuffer) -> Result<bool, LinkError> {
        let Some(len) = self.peek_len()? else { return Ok(false) };
        message.clear();
        message.reserve(len);
        // SAFETY: this initializes exactly the `len` bytes reserved above.
        unsafe {
            self.copy_out(message.as_mut_ptr(), len);
            message.set_len(len);
        }
        Ok(true)
    }

    /// Like [`Self::read`], but the message's length must equal `message.len()`.
    pub fn read_exact(&mut self, message: &mut [u8]) -> Result<bool, LinkError> {
        let Some(len) = self.peek_len()? else { return Ok(false) };
        if len != message.len() {
            return Err(LinkError::Malformed("a record of the wrong length"));
        }
        // SAFETY: the length was checked above.
        unsafe { self.copy_out(message.as_mut_ptr(), len) };
        Ok(true)
    }

    /// Passes all unread bytes to `sink`, in segments of at most `max_len` bytes that ignore message boundaries.
    pub fn drain(
        &mut self,
        max_len: usize,
        mut sink: impl FnMut(&[u8]) -> Result<(), LinkError>,
    ) -> Result<(), LinkError> {
        self.has_bytes(CAPACITY)?;
        while self.read_position != self.cached_write_position {
            let len = max_len.min(self.cached_write_position - self.read_position);
            let segment = self.ring.get_segment(self.read_position, len);
            // SAFETY: the segment is inside a private mapping, and the writer does not access it before `advance`.
            sink(unsafe { &*segment })?;
            self.advance(segment.len());
        }
        Ok(())
    }
}

impl MessageReceiver for RingReader {
    fn has_message(&mut self) -> Result<bool, LinkError> {
        Ok(self.peek_len()?.is_some())
    }

    fn receive(&mut self, message: &mut MessageBuffer) -> Result<bool, LinkError> {
        self.read(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::new_message_buffer;

    #[test]
    fn random_contents_never_cause_out_of_bounds_read() {
        let mut error_count = 0;
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let ring = Ring::new(None).unwrap();
            let contents: Vec<u8> = (0..512).flat_map(|_| rng.u64(..1 << (seed % 40 + 1)).to_le_bytes()).collect();
            let fill = |segment: &mut [u8]| {
                segment.copy_from_slice(&contents);
                Ok(())
            };
            ring.create_writer().append_segment(contents.len(), fill).unwrap();
            let (mut reader, mut message) = (ring.create_reader(), new_message_buffer());
            let last = std::iter::repeat_with(|| reader.read(&mut message)).find(|result| !matches!(result, Ok(true)));
            error_count += usize::from(matches!(last, Some(Err(LinkError::Oversized(_)))));
            assert!(message.len() < contents.len());
        }
        assert!(error_count > 0);
    }
}
