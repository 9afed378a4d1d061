//! Copies a code image to the worker.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use outboard_calls::{
    CStrPtr, Status,
    table::{outboardCacheImage, outboardLoadCachedImage},
    types::BrokerKey,
};
use outboard_link::LinkKind;
use zerocopy::IntoBytes;

use crate::{
    call::call_context::CallContext, error::CudaResult, loader::extent, rpc::connection, state::arena::ArenaAllocation,
};

const WRAPPER_MAGIC: u32 = 0x4662_43b1;
/// A smaller image is sent in less time than a lookup in the server's cache takes.
const MIN_CACHED_IMAGE_BYTES: usize = 128 << 10;
const PART_ALIGNMENT: usize = 256;

/// The structure that `nvcc` emits for each source file.
#[derive(Clone, Copy)]
#[repr(C)]
struct FatbinWrapper {
    magic: u32,
    version: u32,
    fatbin: usize,
    /// In version 2, a null-terminated array of the fatbins that were linked into this one.
    linked_fatbins: usize,
}

unsafe fn get_image_bytes<'a>(image: usize) -> CudaResult<&'a [u8]> {
    (image != 0).then(|| extent::get_image_bytes(image)).flatten().ok_or(Status::INVALID_IMAGE)
}

/// Writes one part of an image to the arena at `address`, unless the server has cached it for this tenant.
unsafe fn write_part(cx: &CallContext, address: usize, bytes: &[u8]) -> CudaResult {
    let (session, len, start) = (cx.worker.session, bytes.len(), bytes.as_ptr() as usize);
    // The link's threads must not touch paged memory.
    if cx.worker.regions.find_overlapping(start..start + len).is_some() {
        return write_part(cx, address, &Vec::from(bytes));
    }
    if len < MIN_CACHED_IMAGE_BYTES || !matches!(session.kind, LinkKind::Tcp | LinkKind::Rdma) {
        return connection::write_arena(session, address, bytes);
    }
    // Only the tenant itself could choose colliding images, so a fast non-cryptographic hash is enough.
    let digest: &BrokerKey = &zerocopy::transmute!([twox_hash::XxHash3_128::oneshot(bytes), len as u128]);
    if cx.call(outboardLoadCachedImage { digest: digest.into(), to: address, len }).is_err() {
        connection::write_arena(session, address, bytes)?;
        // Caching only saves time later, so a failure is ignored.
        let _ = cx.call(outboardCacheImage { digest: digest.into(), from: address, len });
    }
    Ok(())
}

/// Copies the image at address `image` to the worker. The allocation's address is the one to pass to the driver.
pub unsafe fn upload_image(cx: &CallContext, image: usize) -> CudaResult<ArenaAllocation> {
    if image == 0 {
        return Err(Status::INVALID_VALUE);
    }
    if extent::read_magic(image) != WRAPPER_MAGIC {
        let bytes = get_image_bytes(image)?;
        let allocation = cx.allocate_arena(bytes.len())?;
        return write_part(cx, allocation.address, bytes).map(|()| allocation);
    }
    let wrapper: FatbinWrapper = extent::read_value(image);
    let linked_list = (wrapper.version == 2 && wrapper.linked_fatbins != 0).then_some(wrapper.linked_fatbins);
    let linked = linked_list.into_iter().flat_map(|list| {
        (0..).map(move |index| extent::read_value::<usize>(list + 8 * index)).take_while(|&fatbin| fatbin != 0)
    });
    let parts = [wrapper.fatbin].into_iter().chain(linked).map(|fatbin| get_image_bytes(fatbin));
    let parts = parts.collect::<CudaResult<Vec<_>>>()?;

    // The allocation holds the wrapper, the array of linked fatbins, and then each fatbin.
    let pad_len = |len: usize| len.next_multiple_of(PART_ALIGNMENT);
    let header_len = pad_len(size_of::<FatbinWrapper>() + 8 * parts.len());
    let allocation = cx.allocate_arena(header_len + parts.iter().map(|part| pad_len(part.len())).sum::<usize>())?;
    let (mut addresses, mut next_address) = (Vec::new(), allocation.address + header_len);
    for part in parts {
        write_part(cx, next_address, part)?;
        addresses.push(next_address);
        next_address += pad_len(part.len());
    }
    let list_address = linked_list.map_or(0, |_| allocation.address + size_of::<FatbinWrapper>());
    let mut header = vec![extent::read_value::<usize>(image), addresses[0], list_address];
    header.extend(addresses[1..].iter().chain(&[0]));
    connection::write_arena(cx.worker.session, allocation.address, header.as_bytes())?;
    Ok(allocation)
}

/// Copies to this call's worker the `bytes` that [`upload_image`] wrote at `old_address` in another.
pub fn upload_relocated_image(cx: &CallContext, mut bytes: Vec<u8>, old_address: usize) -> CudaResult<ArenaAllocation> {
    let allocation = cx.allocate_arena(bytes.len())?;
    relocate_wrapper(&mut bytes, old_address, allocation.address);
    // SAFETY: the allocation is `bytes.len()` long.
    unsafe { connection::write_arena(cx.worker.session, allocation.address, &bytes) }.map(|()| allocation)
}

/// If `bytes` starts with a wrapper, moves its pointers and its array of linked fatbins to `new_address`.
fn relocate_wrapper(bytes: &mut [u8], old_address: usize, new_address: usize) {
    if bytes.starts_with(&WRAPPER_MAGIC.to_le_bytes()) {
        let words = bytes.as_chunks_mut().0;
        let header_len = usize::from_le_bytes(words[1]) - old_address;
        for word in words[1..header_len / 8].iter_mut().filter(|word| **word != [0; 8]) {
            *word = (usize::from_le_bytes(*word) - old_address + new_address).to_le_bytes();
        }
    }
}

/// Reads the application's file at `path`, which the worker cannot access. A NUL is appended, in case it is PTX.
pub unsafe fn read_image_file(path: CStrPtr) -> CudaResult<Vec<u8>> {
    let mut bytes = std::fs::read(OsStr::from_bytes(path.read()?.to_bytes())).map_err(|_| Status::FILE_NOT_FOUND)?;
    bytes.push(0);
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relocation_moves_only_header_pointers() {
        let magic = WRAPPER_MAGIC as usize | 2 << 32;
        let mut words = [magic, 0x1028, 0x1018, 0x1030, 0, 0x1028];
        relocate_wrapper(words.as_mut_bytes(), 0x1000, 0x5000);
        assert_eq!(words, [magic, 0x5028, 0x5018, 0x5030, 0, 0x1028]);
    }
}
