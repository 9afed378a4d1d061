//! Fuzzes the worker's decoding of a request.

#![no_main]

use outboard_calls::{
    table,
    wire::{ARGUMENTS_OFFSET, RequestHeader},
};
use outboard_link::MAX_MESSAGE_BYTES;
use zerocopy::IntoBytes;

libfuzzer_sys::fuzz_target!(init: outboard_fuzz::seed_corpus(build_seeds()), |bytes: &[u8]| check_input(bytes));

/// Requests whose first argument points to an output.
fn build_seeds() -> impl Iterator<Item = Vec<u8>> {
    table::iter_calls().filter(|info| info.arguments_size >= 8).step_by(50).map(|info| {
        let output_offset = u32::try_from(ARGUMENTS_OFFSET + info.arguments_size).unwrap();
        let mut bytes = RequestHeader {
            call: info.id,
            pointer_count: 1,
            output_len: 8,
            reply_offset: output_offset,
            ..RequestHeader::default()
        }
        .as_bytes()
        .to_vec();
        bytes.extend(output_offset.to_le_bytes());
        bytes.resize(output_offset as usize, 0);
        bytes.extend(u32::try_from(ARGUMENTS_OFFSET).unwrap().to_le_bytes());
        bytes
    })
}

fn check_input(bytes: &[u8]) {
    let mut message = outboard_link::new_message_buffer();
    message.extend_from_slice(bytes);
    let Ok((request, info)) = RequestHeader::relocate(&mut message) else { return };
    assert!(
        (ARGUMENTS_OFFSET + info.map_or(0, |info| info.arguments_size)..=MAX_MESSAGE_BYTES).contains(&message.len())
    );
    assert_eq!(&message[..ARGUMENTS_OFFSET], request.as_bytes());
    assert!(request.get_reply_payload(&message).len() <= message.len());

    let pointer_list = &bytes[bytes.len() - 4 * request.pointer_count as usize..];
    let pointer_offsets: Vec<_> =
        pointer_list.as_chunks().0.iter().map(|&offset| u32::from_le_bytes(offset) as usize).collect();
    let message_range = message.as_ptr_range();
    for &offset in &pointer_offsets {
        let pointer = usize::from_le_bytes(*message[offset..].first_chunk().unwrap());
        assert!(
            (message_range.start.addr()..=message_range.end.addr()).contains(&pointer),
            "the pointer at {offset} points outside the message"
        );
    }
}
