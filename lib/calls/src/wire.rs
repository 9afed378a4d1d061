//! The messages on the link. Integers are little-endian, and structures have their x86-64 C layout.
//!
//! A request consists of a [`RequestHeader`], the call's arguments as a C structure, the data that they point to, and
//! the offsets of those pointers. Each pointer holds the offset of its target, so the worker relocates it by adding the
//! message's address and then passes the arguments to the driver unchanged.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{status::Status, types::Enum};

/// The offset of the arguments in a request.
pub const ARGUMENTS_OFFSET: usize = size_of::<RequestHeader>();

/// The largest copy whose data is sent inside a message.
pub const MAX_INLINE_BYTES: usize = 64 << 10;

/// Set in the cookie of a host function whose stream continues without waiting for `outboardResume`.
pub const NON_BLOCKING_CALLBACK_BIT: usize = 1 << 63;

/// The bits of [`RequestHeader::flags`].
pub mod flag {
    /// The caller waits for a reply. A request without this flag is posted.
    pub const REPLY: u16 = 1;
    /// Another request follows immediately, so the reply need not be flushed.
    pub const MORE: u16 = 1 << 1;
    /// The request does not wait for requests of other threads.
    pub const UNORDERED: u16 = 1 << 2;
    /// The request runs on receipt, before any later request. It never blocks and has no reply.
    pub const IMMEDIATE: u16 = 1 << 3;
    /// The GPU's writes to host memory are sent before the reply.
    pub const SYNC: u16 = 1 << 4;
    /// The stream is synchronized after the call.
    pub const THEN_SYNC: u16 = 1 << 5;
    /// The stream does not synchronize with the legacy stream.
    pub const NON_BLOCKING: u16 = 1 << 6;
    /// The client thread is capturing a graph. The driver binds a capture to one thread of the worker.
    pub const DEDICATED_THREAD: u16 = 1 << 7;
    /// The client thread no longer needs its dedicated thread after this request.
    pub const RELEASE_THREAD: u16 = 1 << 8;
    /// The two bits that hold the client thread's stream capture mode.
    pub const CAPTURE_MODE: u16 = 3 << 9;
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RequestHeader {
    /// The call's id in the table.
    pub call: u16,
    pub flags: u16,
    /// The id of the client thread. One thread's requests run, and are answered, in order.
    pub thread: u32,
    /// The client thread's current context.
    pub context: usize,
    /// The stream that the call uses, or 0.
    pub stream: usize,
    /// The event that the call uses, or 0.
    pub event: usize,
    /// While a profiler is active, identifies the application's call in activity records. Otherwise 0.
    pub correlation_id: u32,
    /// The number of 32-bit pointer offsets at the end of the message.
    pub pointer_count: u32,
    /// The number of zero bytes with which the worker replaces the pointer offsets, as a buffer for a large output.
    pub output_len: u32,
    /// The reply contains the message from this offset on. 0 means an empty reply.
    pub reply_offset: u32,
}

impl RequestHeader {
    pub fn has_flag(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    #[inline]
    pub fn capture_mode(&self) -> Enum {
        ((self.flags & flag::CAPTURE_MODE) >> flag::CAPTURE_MODE.trailing_zeros()).into()
    }

    #[inline]
    pub fn set_capture_mode(&mut self, mode: Enum) {
        let bits = u16::from(mode.to_le_bytes()[0]) << flag::CAPTURE_MODE.trailing_zeros();
        self.flags = self.flags & !flag::CAPTURE_MODE | bits & flag::CAPTURE_MODE;
    }

    pub fn parse(message: &[u8]) -> Result<Self, MalformedRequest> {
        let (header, _) =
            Self::read_from_prefix(message).map_err(|_| MalformedRequest::TruncatedHeader(message.len()))?;
        Ok(header)
    }

    /// Returns the part of the relocated `message` that is sent back to the client.
    pub fn get_reply_payload<'a>(&self, message: &'a [u8]) -> &'a [u8] {
        if self.reply_offset == 0 { &[] } else { &message[self.reply_offset as usize..] }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum MalformedRequest {
    #[error("a request of {0} bytes is shorter than its header")]
    TruncatedHeader(usize),
    #[error("a request of {len} bytes lacks its pointer list ({pointer_count} entries)")]
    TruncatedPointerList { len: usize, pointer_count: u32 },
    #[error("a request of {len} bytes lacks its arguments (call {call})")]
    TruncatedArguments { len: usize, call: u16 },
    #[error("a request has an invalid reply range {start}..{end}")]
    InvalidReplyRange { start: u32, end: usize },
    #[error("a request has a pointer at offset {0}, outside its body")]
    PointerOutOfBounds(usize),
    #[error("a request has a pointer to offset {0}, beyond its end")]
    TargetOutOfBounds(usize),
}

/// The values of [`WorkerMessage::kind`]. A client ignores unknown kinds.
pub mod notice {
    /// The oldest unanswered request of thread `subject` returned `status`. The payload holds its outputs.
    pub const REPLY: u32 = 0;
    /// The posted call with id `detail` returned `status` in context `subject`.
    pub const FAILED: u32 = 1;
    /// A stream has reached the callback `subject`, and waits for `outboardResume(detail)`.
    pub const CALLBACK: u32 = 2;
    /// Download `subject` has completed in the worker's memory. The payload holds its data, if that fits.
    pub const DOWNLOAD_COMPLETE: u32 = 3;
    /// The payload is part of an update of the coherence protocol, or empty.
    pub const MEMORY_UPDATE: u32 = 4;
    /// The driver printed the payload to file descriptor `subject`.
    pub const OUTPUT: u32 = 5;
    /// The driver called the listener `subject` with the argument `detail` and the payload, and does not wait.
    pub const LISTENER_EVENT: u32 = 6;

    /// The `detail` of a download that may be the flag for the preceding update, and must become visible after it.
    pub const FOLLOWS_UPDATE: usize = 1;
    /// The `detail` of a reply to a call that the server or its driver does not implement.
    pub const UNIMPLEMENTED: usize = 1;
}

/// The header of every message from the worker. [`notice`] gives the meaning of the fields for each kind.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct WorkerMessage {
    pub kind: u32,
    pub status: Status,
    pub subject: usize,
    pub detail: usize,
}
