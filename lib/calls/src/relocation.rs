//! Validates a received request and converts its offsets into pointers.

use outboard_link::{MAX_MESSAGE_BYTES, MessageBuffer};

use crate::{
    call::CallInfo,
    table,
    wire::{ARGUMENTS_OFFSET, MalformedRequest, RequestHeader},
};

impl RequestHeader {
    /// Relocates `message` in place, after which it must not move or grow. Returns its header and its call, or `None`
    /// for an unknown call id.
    pub fn relocate(message: &mut MessageBuffer) -> Result<(Self, Option<&'static CallInfo>), MalformedRequest> {
        let header = Self::parse(message)?;
        let Self { call, pointer_count, output_len, reply_offset, .. } = header;
        let info = table::find_call(call);
        let Some(body_len) = message.len().checked_sub(4 * pointer_count as usize) else {
            return Err(MalformedRequest::TruncatedPointerList { len: message.len(), pointer_count });
        };
        if body_len < ARGUMENTS_OFFSET + info.map_or(0, |info| info.arguments_size) {
            return Err(MalformedRequest::TruncatedArguments { len: message.len(), call });
        }
        let relocated_len = body_len + output_len as usize;
        if relocated_len > MAX_MESSAGE_BYTES || reply_offset as usize > relocated_len {
            return Err(MalformedRequest::InvalidReplyRange { start: reply_offset, end: relocated_len });
        }
        message.reserve(output_len as usize);
        let base_address = message.as_ptr() as usize;
        let (body, pointer_offsets) = message.split_at_mut(body_len);
        for offset in pointer_offsets.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) as usize) {
            let pointer =
                body.get_mut(offset..).and_then(<[u8]>::first_chunk_mut).filter(|_| offset >= ARGUMENTS_OFFSET);
            let pointer = pointer.ok_or(MalformedRequest::PointerOutOfBounds(offset))?;
            match usize::from_le_bytes(*pointer) {
                target if target <= relocated_len => *pointer = (base_address + target).to_le_bytes(),
                target => return Err(MalformedRequest::TargetOutOfBounds(target)),
            }
        }
        message.truncate(body_len);
        message.resize(relocated_len, 0);
        Ok((header, info))
    }
}
