//! Checks that a code image is complete. Its code is never run.

use crate::abi::{Address, In};
use crate::error::{INVALID_IMAGE, Status, require};

const WRAPPER_MAGIC: u32 = 0x4662_43b1;
const FATBIN_MAGIC: u32 = 0xba55_ed50;
const ELF_MAGIC: u32 = u32::from_le_bytes(*b"\x7fELF");

#[derive(Clone, Copy)]
#[repr(C)]
struct Wrapper {
    magic: u32,
    version: u32,
    fatbin: Address,
    /// In version 2, a null-terminated list of fatbins.
    additional_fatbins: Address,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct FatbinHeader {
    magic: u32,
    version: u16,
    header_bytes: u16,
    payload_bytes: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct EntryHeader {
    kind: u16,
    version: u16,
    header_bytes: u32,
    payload_bytes: usize,
}

pub fn check_image(image: Address) -> Status {
    match In::<u32>::from_address(image).read()? {
        WRAPPER_MAGIC => check_wrapper(In::from_address(image).read()?),
        FATBIN_MAGIC => check_fatbin(image),
        ELF_MAGIC => Ok(()),
        _ => check_ptx(image),
    }
}

fn check_wrapper(wrapper: Wrapper) -> Status {
    check_fatbin(wrapper.fatbin)?;
    if wrapper.version != 2 || wrapper.additional_fatbins == 0 {
        return Ok(());
    }
    let additional_fatbins = In::<Address>::from_address(wrapper.additional_fatbins);
    (0..).map_while(|index| additional_fatbins.get(index).ok().filter(|&fatbin| fatbin != 0)).try_for_each(check_fatbin)
}

/// The entries must fill the payload exactly, which a truncated or shifted copy does not.
fn check_fatbin(fatbin: Address) -> Status {
    let header: FatbinHeader = In::from_address(fatbin).read().or(Err(INVALID_IMAGE))?;
    require(header.magic == FATBIN_MAGIC, INVALID_IMAGE)?;
    let mut next = fatbin + usize::from(header.header_bytes);
    let end = next.saturating_add(header.payload_bytes);
    while next < end {
        let entry: EntryHeader = In::from_address(next).read()?;
        require(entry.kind != 0 && entry.header_bytes != 0, INVALID_IMAGE)?;
        next = next.saturating_add(entry.header_bytes as usize).saturating_add(entry.payload_bytes);
    }
    require(next == end, INVALID_IMAGE)
}

fn check_ptx(text: Address) -> Status {
    let bytes = In::<u8>::from_address(text);
    let text: Vec<u8> = (0..).map_while(|index| bytes.get(index).ok().filter(|&byte| byte != 0)).collect();
    require(String::from_utf8_lossy(&text).contains(".version"), INVALID_IMAGE)
}
