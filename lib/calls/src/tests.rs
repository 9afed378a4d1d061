//! Tests of the table and the request encoding.

use std::{collections::HashSet, ffi::c_void, sync::Mutex};

use outboard_link::{FlushMode, LinkError, MAX_MESSAGE_BYTES, MessageBuffer, MessageSender, new_message_buffer};

use crate::{
    table::*,
    wire::{ARGUMENTS_OFFSET, RequestHeader},
    *,
};

struct RecordingSender(Mutex<MessageBuffer>);

impl MessageSender for RecordingSender {
    fn send(&self, head: &[u8], body: &[u8], _: FlushMode) -> Result<(), LinkError> {
        self.0.lock().unwrap().extend_from_slice(&[head, body].concat());
        Ok(())
    }
}

fn encode_call(call: impl Call) -> (Frame, MessageBuffer) {
    let (mut frame, sender) = (Frame::default(), RecordingSender(new_message_buffer().into()));
    // SAFETY: the tests pass valid pointers.
    unsafe { frame.start(call) }.unwrap();
    frame.send(&sender, FlushMode::Immediate).unwrap();
    (frame, sender.0.into_inner().unwrap())
}

/// Asserts that a generated file contains `expected`. Rewrites the file first if `UPDATE` is set.
fn check_generated_file(path: &str, expected: &str) {
    let path = format!("{}/{path}", env!("CARGO_MANIFEST_DIR"));
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(&path, expected).unwrap();
    }
    assert!(std::fs::read_to_string(&path).unwrap() == expected, "{path} is out of date: run this test with UPDATE=1");
}

#[test]
fn ids_are_unique() {
    let mut ids = HashSet::new();
    assert!(iter_calls().all(|info| usize::from(info.id) < ID_LIMIT && ids.insert(info.id)));
}

#[test]
fn symbols_are_unique() {
    let mut names = HashSet::new();
    let unsupported = UNSUPPORTED.iter().flat_map(|group| group.symbols);
    for symbol in iter_calls().flat_map(|info| info.symbols).chain(unsupported) {
        assert!(names.insert(symbol.name), "{} is listed twice", symbol.name);
    }
}

#[test]
fn wire_ids_are_stable() {
    let current: String =
        iter_calls().map(|info| format!("{} {} {}\n", info.id, info.symbol(), info.arguments_size)).collect();
    for recorded in include_str!("../ids.txt").lines() {
        assert!(current.lines().any(|line| line == recorded), "older clients still send: {recorded}");
    }
    check_generated_file("ids.txt", &current);
}

#[test]
fn manual_is_up_to_date() {
    check_generated_file("../../docs/reference/calls.md", &manual::render_page().unwrap());
}

#[test]
fn roles_distinguish_integer_aliases() {
    use Role::*;
    let get_roles = |info: &CallInfo| info.arguments.iter().map(|argument| argument.role).collect::<Vec<_>>();
    assert_eq!(get_roles(cuMemCreate::INFO), [CreatedObject, Plain, LocationAt(8), Plain]);
    assert_eq!(get_roles(cuMemPoolCreate::INFO), [CreatedObject, LocationAt(8)]);
    assert_eq!(get_roles(cuMemSetAccess::INFO), [Address, Plain, AccessList, Plain]);
    assert_eq!(get_roles(cuLaunchKernelEx::INFO), [StreamAt(32), Function, Plain, Plain]);
    assert_eq!(get_roles(cuLibraryGetModule::INFO), [CreatedObject, Library]);
    assert_eq!(get_roles(cuMemSetMemPool::INFO), [LocationAt(0), Plain, Object]);
    assert_eq!(get_roles(cuDeviceGetName::INFO), [Plain, Plain, Device]);
    assert_eq!(get_roles(cuStreamWaitEvent::INFO), [Stream, Object, Plain]);
}

#[test]
fn request_has_the_documented_layout() {
    let (_, message) = encode_call(cuDeviceGet { device: Out::from(&mut 0), ordinal: 7 });
    let words: Vec<_> = message.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    assert_eq!(words, [107, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 64, 64, 0, 7, 0, 0, 48]);
}

#[test]
fn output_arrays_are_written_only_on_success() {
    unsafe extern "C" fn double_values(outputs: *mut u32, inputs: *const u32, count: u32, status: i32) -> Status {
        for index in 0..count as usize {
            // SAFETY: the table gives both arrays `count` elements.
            unsafe { *outputs.add(index) = 2 * *inputs.add(index) };
        }
        Status(status)
    }
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (count, status) = (rng.u32(..2000), rng.i32(0..2));
        let inputs: Vec<_> = (0..count).map(|_| rng.u32(..1 << 30)).collect();
        let mut outputs = vec![1; inputs.len()];
        let (capabilities, operations) = (Out(outputs.as_mut_ptr()), inputs[..].into());
        let (frame, mut message) =
            encode_call(cuDeviceGetHostAtomicCapabilities { capabilities, operations, count, device: status });
        let (header, info) = RequestHeader::relocate(&mut message).unwrap();
        let arguments = message[ARGUMENTS_OFFSET..].as_ptr();
        // SAFETY: the function has the call's signature.
        let returned = unsafe { (info.unwrap().invoke)(double_values as *const c_void, arguments) };
        assert_eq!(frame.unpack(returned, header.get_reply_payload(&message)), Status(status).into_result());
        assert!(outputs.into_iter().eq(inputs.iter().map(|input| if status == 0 { 2 * input } else { 1 })));
    }
}

#[test]
fn spilled_request_has_the_same_effect() {
    unsafe extern "C" fn copy_values(outputs: *mut u32, inputs: *const u32, count: u32, _: i32) -> Status {
        // SAFETY: the table gives both arrays `count` elements.
        unsafe { outputs.copy_from_nonoverlapping(inputs, count as usize) };
        Status::SUCCESS
    }
    let mut rng = fastrand::Rng::with_seed(3);
    for count in [0, 1, 130_000, 131_072, 400_000] {
        let inputs: Vec<_> = (0..count).map(|_| rng.u32(..)).collect();
        let (mut outputs, mut frame) = (vec![0; inputs.len()], Frame::default());
        let (capabilities, operations) = (Out(outputs.as_mut_ptr()), inputs[..].into());
        // SAFETY: both arrays have `count` elements.
        unsafe { frame.start(cuDeviceGetHostAtomicCapabilities { capabilities, operations, count, device: 0 }) }
            .unwrap();
        assert_eq!(frame.fits_in_message(), count <= 130_000);

        let (mut worker_memory, sender) = (new_message_buffer(), RecordingSender(new_message_buffer().into()));
        worker_memory.resize(frame.size(), 0);
        let mut spilled = frame.spill(worker_memory.as_ptr() as usize);
        worker_memory.copy_from_slice(&spilled.contents);
        spilled.request.send(&sender, FlushMode::Immediate).unwrap();
        let mut message = sender.0.into_inner().unwrap();
        let (_, info) = RequestHeader::relocate(&mut message).unwrap();
        // SAFETY: the function has the call's signature.
        let status =
            unsafe { (info.unwrap().invoke)(copy_values as *const c_void, message[ARGUMENTS_OFFSET..].as_ptr()) };
        frame.unpack(status, &worker_memory[spilled.reply_range]).unwrap();
        assert!(outputs == inputs, "{count} elements");
    }
}

#[test]
fn oversized_array_is_rejected_unread() {
    let call = cuMemPoolSetAccess { pool: 0, access: In(std::ptr::dangling_mut()), count: usize::MAX / 2 };
    // SAFETY: the pointer is never read.
    assert_eq!(unsafe { Frame::default().start(call) }, Err(Status::INVALID_VALUE));
}

#[test]
fn corrupted_request_stays_in_bounds() {
    let mut rng = fastrand::Rng::with_seed(2);
    let (_, valid_message) = encode_call(cuModuleGetFunction {
        function: Out::from(&mut Function(0)),
        module: 1,
        name: CStrPtr(c"kernel".as_ptr()),
    });
    let mut rejected_count = 0;
    for _ in 0..20_000 {
        let mut message = valid_message.clone();
        for _ in 0..rng.usize(1..4) {
            message[rng.usize(..valid_message.len())] = rng.u8(..);
        }
        if rng.usize(..10) == 0 {
            message.truncate(rng.usize(..valid_message.len()));
        }
        match RequestHeader::relocate(&mut message) {
            Ok((header, info)) => {
                assert!(message.len() >= ARGUMENTS_OFFSET + info.map_or(0, |info| info.arguments_size));
                assert!(header.get_reply_payload(&message).len() <= MAX_MESSAGE_BYTES);
            }
            Err(_) => rejected_count += 1,
        }
    }
    assert!(rejected_count > 1000);
}
