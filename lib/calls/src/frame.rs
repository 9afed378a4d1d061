//! Builds a request, and copies the outputs in its reply to the caller's memory.

use std::ops::Range;

use outboard_link::{FlushMode, LinkError, MAX_MESSAGE_BYTES, MessageSender};
use zerocopy::IntoBytes;

use crate::{
    status::Status,
    types::StructKind,
    wire::{ARGUMENTS_OFFSET, RequestHeader},
};

/// A nested structure that the client has yet to pack.
#[derive(Clone, Copy)]
pub struct DeferredStruct {
    pub shape: StructKind,
    /// The offset of the pointer argument in the frame.
    pub slot: usize,
    pub pointer: *mut u8,
}

/// Caller memory that receives `len` bytes from `offset` of the message.
#[derive(Clone)]
struct Destination {
    pointer: *mut u8,
    offset: usize,
    len: usize,
    is_written_on_failure: bool,
}

/// A request under construction. Frames are reused, so that a call allocates nothing.
///
/// A `slot` parameter is the offset of a pointer within the message.
#[derive(Clone, Default)]
pub struct Frame {
    pub header: RequestHeader,
    /// The message without its pointer list. [`Self::send`] fills in the header.
    bytes: Vec<u8>,
    arguments_size: usize,
    pointer_offsets: Vec<u32>,
    destinations: Vec<Destination>,
    deferred: Vec<DeferredStruct>,
}

/// Offsets in a frame have 32 bits.
const MAX_FRAME_BYTES: usize = u32::MAX as usize;
/// The part of a message that is kept free for alignment and for the header of the reply.
const MESSAGE_MARGIN_BYTES: usize = 1024;

/// A request that is too large for a message, split by [`Frame::spill`].
pub struct SpilledFrame {
    /// The bytes to write to the worker's memory before `request` is sent.
    pub contents: Vec<u8>,
    /// The header and the arguments, which point into `contents`. Its reply has no payload.
    pub request: Frame,
    /// The part of `contents` to read back after the call, as the payload for [`Frame::unpack`].
    pub reply_range: Range<usize>,
}

#[allow(clippy::cast_possible_truncation, reason = "offsets are at most MAX_FRAME_BYTES")]
fn to_u32(offset: usize) -> u32 {
    offset as u32
}

impl Frame {
    /// Empties the frame, and adds a zeroed argument structure for the call `call_id`.
    #[inline]
    pub(crate) fn reset(&mut self, call_id: u16, arguments_size: usize) {
        self.header = RequestHeader { call: call_id, ..RequestHeader::default() };
        self.arguments_size = arguments_size;
        self.bytes.clear();
        self.bytes.resize(ARGUMENTS_OFFSET + arguments_size, 0);
        self.pointer_offsets.clear();
        self.destinations.clear();
        self.deferred.clear();
    }

    /// The message after the header.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.bytes[ARGUMENTS_OFFSET..]
    }

    /// Returns bytes that are equal for requests with the same call, arguments and context.
    #[inline]
    pub fn cache_key(&mut self) -> &[u8] {
        // The header's bytes are unused until the request is sent.
        let prefix = [self.header.context, self.header.call.into()];
        let start = ARGUMENTS_OFFSET - size_of_val(&prefix);
        self.set(start, prefix);
        &self.bytes[start..]
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn set<T: Copy>(&mut self, offset: usize, value: T) {
        // SAFETY: the slice has the size of a `T`.
        unsafe { self.bytes[offset..][..size_of::<T>()].as_mut_ptr().cast::<T>().write_unaligned(value) };
    }

    /// # Safety
    /// Every bit pattern is a valid `T`.
    #[inline]
    pub unsafe fn get<T: Copy>(&self, offset: usize) -> T {
        // SAFETY: the slice has the size of a `T`.
        unsafe { self.bytes[offset..][..size_of::<T>()].as_ptr().cast::<T>().read_unaligned() }
    }

    /// Returns the caller memory that receives the output of the pointer at `slot`.
    pub fn get_output_destination(&self, slot: usize) -> Option<*mut [u8]> {
        // SAFETY: every bit pattern is a valid integer.
        let is_target = |destination: &&Destination| destination.offset == unsafe { self.get::<usize>(slot) };
        let destination = self.destinations.iter().find(is_target)?;
        Some(std::ptr::slice_from_raw_parts_mut(destination.pointer, destination.len))
    }

    #[inline]
    pub fn slice_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        &mut self.bytes[offset..][..len]
    }

    /// Appends `len` zero bytes and returns their offset. Fails if the frame would reach 4 GiB.
    #[inline]
    pub fn append_zeroed(&mut self, len: usize, align: usize) -> Result<usize, Status> {
        let offset = self.bytes.len().next_multiple_of(align.max(8));
        let end = offset.checked_add(len).filter(|&end| end <= MAX_FRAME_BYTES).ok_or(Status::INVALID_VALUE)?;
        self.bytes.try_reserve(end - self.bytes.len()).map_err(|_| Status::OUT_OF_MEMORY)?;
        self.bytes.resize(end, 0);
        Ok(offset)
    }

    /// Whether [`Self::send`] can send the frame. If not, use [`Self::spill`].
    #[inline]
    pub fn fits_in_message(&self) -> bool {
        self.bytes.len() + size_of_val(&self.pointer_offsets[..]) + MESSAGE_MARGIN_BYTES <= MAX_MESSAGE_BYTES
    }

    /// Moves everything that the arguments point to out of the message, to [`Self::size`] bytes at `address` in the
    /// worker. `address` must be aligned to 64 bytes, as a message is.
    pub fn spill(&self, address: usize) -> SpilledFrame {
        let mut contents = self.bytes.clone();
        for &slot in &self.pointer_offsets {
            let pointer = &mut contents[slot as usize..].as_chunks_mut().0[0];
            *pointer = (address + usize::from_le_bytes(*pointer)).to_le_bytes();
        }
        let arguments_end = ARGUMENTS_OFFSET + self.arguments_size;
        let header = RequestHeader { reply_offset: 0, ..self.header };
        let request = Self { header, bytes: contents[..arguments_end].into(), ..Self::default() };
        let reply_start =
            if self.header.reply_offset == 0 { contents.len() } else { self.header.reply_offset as usize };
        SpilledFrame { reply_range: reply_start..contents.len(), contents, request }
    }

    /// Makes the pointer at `slot` point to the offset `target`.
    #[inline]
    pub fn set_pointer(&mut self, slot: usize, target: usize) {
        self.set(slot, target);
        self.pointer_offsets.push(to_u32(slot));
    }

    /// Appends a buffer for `count` values and points `slot` to it. Returns its offset and length, or `None` if
    /// `pointer` is null.
    #[inline]
    fn add_array<T>(&mut self, slot: usize, pointer: *const T, count: usize) -> Result<Option<(usize, usize)>, Status> {
        self.add_buffer((!pointer.is_null()).then(|| size_of::<T>().saturating_mul(count)), align_of::<T>(), slot)
    }

    /// Not inlined, because every pointer argument of every call would get a copy.
    #[inline(never)]
    fn add_buffer(&mut self, len: Option<usize>, align: usize, slot: usize) -> Result<Option<(usize, usize)>, Status> {
        let Some(len) = len else {
            self.set(slot, 0usize);
            return Ok(None);
        };
        let offset = self.append_zeroed(len, align)?;
        self.set_pointer(slot, offset);
        Ok(Some((offset, len)))
    }

    /// Appends a copy of `count` values, points `slot` to it, and returns its offset.
    ///
    /// # Safety
    /// `pointer` is null or readable for `count` values.
    #[inline]
    pub unsafe fn add_input<T>(
        &mut self,
        slot: usize,
        pointer: *const T,
        count: usize,
    ) -> Result<Option<usize>, Status> {
        Ok(self.add_array(slot, pointer, count)?.map(|(offset, len)| {
            // SAFETY: the caller guarantees the source, and the destination was just appended.
            unsafe { self.bytes.as_mut_ptr().add(offset).copy_from_nonoverlapping(pointer.cast(), len) };
            offset
        }))
    }

    /// Appends a buffer for `count` values, which are copied to `pointer` if the call succeeds. Returns its offset.
    ///
    /// # Safety
    /// `pointer` is null or writable for `count` values, until [`Self::unpack`].
    #[inline]
    pub unsafe fn add_output<T>(
        &mut self,
        slot: usize,
        pointer: *mut T,
        count: usize,
    ) -> Result<Option<usize>, Status> {
        Ok(self.add_array(slot, pointer, count)?.map(|(offset, len)| {
            // SAFETY: guaranteed by the caller.
            unsafe { self.add_destination(pointer.cast(), offset, len, false) };
            offset
        }))
    }

    /// Like [`Self::add_input`], but the values are also copied back, even if the call fails.
    ///
    /// # Safety
    /// The requirements of both [`Self::add_input`] and [`Self::add_output`] apply.
    pub unsafe fn add_in_out<T>(
        &mut self,
        slot: usize,
        pointer: *mut T,
        count: usize,
    ) -> Result<Option<usize>, Status> {
        // SAFETY: guaranteed by the caller.
        unsafe {
            let offset = self.add_input(slot, pointer, count)?;
            Ok(offset.inspect(|&offset| self.add_destination(pointer.cast(), offset, size_of::<T>() * count, true)))
        }
    }

    /// Like [`Self::add_output`], but the worker allocates the buffer, so it is not sent. Must be the last addition.
    ///
    /// # Safety
    /// `pointer` is writable for `len` bytes, until [`Self::unpack`].
    pub unsafe fn add_trailing_output(&mut self, slot: usize, pointer: *mut u8, len: usize) -> Result<(), Status> {
        let offset = self.append_zeroed(0, 64)?;
        if len > MAX_MESSAGE_BYTES.saturating_sub(offset) || !self.fits_in_message() {
            return Err(Status::INVALID_VALUE);
        }
        self.set_pointer(slot, offset);
        self.header.output_len = to_u32(len);
        // SAFETY: guaranteed by the caller.
        unsafe { self.add_destination(pointer, offset, len, false) };
        Ok(())
    }

    /// Makes [`Self::unpack`] copy the `len` bytes at `offset` to `pointer`.
    ///
    /// # Safety
    /// `pointer` is writable for `len` bytes, until [`Self::unpack`].
    #[inline(never)]
    pub unsafe fn add_destination(&mut self, pointer: *mut u8, offset: usize, len: usize, is_written_on_failure: bool) {
        if self.header.reply_offset == 0 || to_u32(offset) < self.header.reply_offset {
            self.header.reply_offset = to_u32(offset);
        }
        self.destinations.push(Destination { pointer, offset, len, is_written_on_failure });
    }

    pub(crate) fn push_deferred(&mut self, deferred: DeferredStruct) {
        self.deferred.push(deferred);
    }

    #[inline]
    pub fn pop_deferred(&mut self) -> Option<DeferredStruct> {
        self.deferred.pop()
    }

    #[inline]
    pub fn send(&mut self, sender: &dyn MessageSender, mode: FlushMode) -> Result<(), LinkError> {
        self.header.pointer_count = to_u32(self.pointer_offsets.len());
        self.set(0, self.header);
        sender.send(&self.bytes, self.pointer_offsets.as_bytes(), mode)
    }

    /// Copies the outputs in a reply's `payload` to their destinations, and returns `status` as a result.
    #[inline]
    pub fn unpack(&self, status: Status, payload: &[u8]) -> Result<(), Status> {
        let is_written = |destination: &&Destination| destination.is_written_on_failure || status == Status::SUCCESS;
        for &Destination { pointer, offset, len, .. } in self.destinations.iter().filter(is_written) {
            let bytes = payload.get(offset - self.header.reply_offset as usize..).and_then(|rest| rest.get(..len));
            let bytes = bytes.ok_or(status.into_result().err().unwrap_or(Status::UNKNOWN))?;
            // SAFETY: guaranteed by the caller of `add_destination`.
            unsafe { pointer.copy_from_nonoverlapping(bytes.as_ptr(), len) };
        }
        status.into_result()
    }
}
