//! Fuzzes the code that finds the length of a code image, which CUDA does not pass. The input is followed by zeros up
//! to the maximum image size, and then by a guard region. A read of the guard region or a timeout is a failure.

#![no_main]
#![allow(unsafe_op_in_unsafe_fn, reason = "as in the client")]

#[path = "../../../client/src/loader/extent.rs"]
mod extent;

use std::sync::LazyLock;

use extent::MAX_IMAGE_BYTES;
use libc::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};

libfuzzer_sys::fuzz_target!(init: outboard_fuzz::seed_corpus(build_seeds()), |bytes: &[u8]| check_input(bytes));

// SAFETY: this maps new memory, and makes its first half accessible.
static BUFFER_ADDRESS: LazyLock<usize> = LazyLock::new(|| unsafe {
    let start = libc::mmap(
        std::ptr::null_mut(),
        2 * MAX_IMAGE_BYTES,
        PROT_NONE,
        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
        -1,
        0,
    );
    assert_eq!(libc::mprotect(start, MAX_IMAGE_BYTES, PROT_READ | PROT_WRITE), 0);
    start as usize
});

fn build_seeds() -> [Vec<u8>; 3] {
    let mut elf = vec![0; 256];
    // The magic number, the offsets of the segment and section tables, and each table's entry size and count.
    for (offset, bytes) in [(0, &b"\x7fELF\x02"[..]), (32, &[64]), (40, &[128]), (54, &[56, 0, 1, 0, 64, 0, 2, 0])] {
        elf[offset..][..bytes.len()].copy_from_slice(bytes);
    }
    [elf, b"\x50\xed\x55\xba\x01\0\x10\0\x28\0\0\0\0\0\0\0".into(), b".version 8.0\0".into()]
}

fn check_input(bytes: &[u8]) {
    let start = *BUFFER_ADDRESS as *mut u8;
    // SAFETY: the buffer is much larger than an input, is zeroed between calls, and has no other user.
    let len = unsafe {
        start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        let len = extent::get_image_bytes(*BUFFER_ADDRESS).map(<[u8]>::len);
        start.write_bytes(0, bytes.len());
        len
    };
    assert!(len.is_none_or(|len| (1..=MAX_IMAGE_BYTES).contains(&len)), "{len:?}");
}
