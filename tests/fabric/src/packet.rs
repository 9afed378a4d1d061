//! The header of a packet between two queue pairs.

pub const MAX_PAYLOAD_BYTES: usize = 32 << 10;
/// A header occupies one cache line, and packets are padded to a multiple of this.
pub const HEADER_BYTES: usize = 64;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum PacketKind {
    #[default]
    Write,
    /// The last packet of a write that has an immediate value.
    WriteWithImmediate,
    ReadRequest,
    ReadResponse,
    Ack,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Packet {
    pub address: usize,
    /// For `ReadRequest`, the address for the response. For `WriteWithImmediate`, the arrival time.
    pub detail: u64,
    /// The request's number on its queue pair, starting at 1. The packet that announces a connection has 0.
    pub serial: u64,
    pub request_id: u64,
    /// When the sender's completion is due, or 0 if the request is not signaled.
    pub completion_time: u64,
    pub len: u32,
    pub key: u32,
    /// For `WriteWithImmediate`, the immediate value. For `ReadRequest`, the local key. For `Ack`, the status.
    pub value: u32,
    pub kind: PacketKind,
}

impl Packet {
    /// The size of the header, the payload and the padding.
    pub fn stored_len(&self) -> usize {
        let payload_len = if self.kind == PacketKind::ReadRequest { 0 } else { self.len as usize };
        (HEADER_BYTES + payload_len).next_multiple_of(HEADER_BYTES)
    }

    /// Splits the payload into packets, and passes each to `send` with its offset. All but the last are unsignaled and
    /// have `leading_kind`.
    pub fn for_each_fragment(self, leading_kind: PacketKind, mut send: impl FnMut(Self, usize)) {
        let total_len = self.len as usize;
        for offset in (0..total_len.max(1)).step_by(MAX_PAYLOAD_BYTES) {
            let len = MAX_PAYLOAD_BYTES.min(total_len - offset);
            let fragment = Self { address: self.address + offset, len: len.try_into().unwrap_or(0), ..self };
            let is_last = offset + len == total_len;
            send(if is_last { fragment } else { Self { kind: leading_kind, completion_time: 0, ..fragment } }, offset);
        }
    }
}
