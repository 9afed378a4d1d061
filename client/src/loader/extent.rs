//! Finds the extent of a code image, which CUDA passes without a length.

use std::ffi::CStr;

use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Shdr};

const FATBIN_MAGIC: u32 = 0xba55_ed50;
const ELF_MAGIC: u32 = u32::from_le_bytes(*b"\x7fELF");
const SHT_NOBITS: u32 = 8;
/// Far larger than any real image.
pub const MAX_IMAGE_BYTES: usize = 8 << 30;
/// The limit on sections or segments, so that a corrupt count is rejected quickly.
const MAX_ENTRIES: u64 = 1 << 20;

#[repr(C)]
struct FatbinHeader {
    magic: u32,
    version: u16,
    header_size: u16,
    payload_size: u64,
}

pub unsafe fn read_value<T>(address: usize) -> T {
    (address as *const T).read_unaligned()
}

/// Returns the first four bytes of `image`, or 0 for a shorter string, whose end it does not read past.
pub unsafe fn read_magic(image: usize) -> u32 {
    if libc::strnlen(image as _, 4) < 4 { 0 } else { read_value(image) }
}

/// Returns the bytes of the fatbin, cubin or PTX string at `image`, or `None` if its headers are invalid.
pub unsafe fn get_image_bytes<'a>(image: usize) -> Option<&'a [u8]> {
    let len = match read_magic(image) {
        FATBIN_MAGIC => {
            let header: FatbinHeader = read_value(image);
            let has_valid_header = usize::from(header.header_size) >= size_of::<FatbinHeader>();
            header.payload_size.checked_add(header.header_size.into()).filter(|_| has_valid_header)
        }
        ELF_MAGIC => get_elf_len(image),
        _ => Some(CStr::from_ptr(image as _).count_bytes() as u64 + 1),
    };
    get_mapped_bytes(image, 0, len?)
}

/// Returns the `len` bytes at `offset`, unless they end beyond `MAX_IMAGE_BYTES` or are not mapped.
unsafe fn get_mapped_bytes<'a>(image: usize, offset: u64, len: u64) -> Option<&'a [u8]> {
    let end = offset.checked_add(len).filter(|&end| end <= MAX_IMAGE_BYTES as u64)?;
    let (start, end) = (image + usize::try_from(offset).ok()?, image + usize::try_from(end).ok()?);
    let page = start & !0xfff;
    // With `MS_ASYNC`, the call only checks that the pages are mapped.
    let is_unmapped =
        libc::msync(page as _, end - page, libc::MS_ASYNC) != 0 && *libc::__errno_location() == libc::ENOMEM;
    (!is_unmapped).then(|| std::slice::from_raw_parts(start as _, end - start))
}

/// Returns the `count` entries of `size` bytes at `offset`, and their end offset.
unsafe fn read_table<T>(image: usize, offset: u64, count: u64, size: u16) -> Option<(impl Iterator<Item = T>, u64)> {
    if count > MAX_ENTRIES || count > 0 && usize::from(size) != size_of::<T>() {
        return None;
    }
    let (offset, len) = if count == 0 { (0, 0) } else { (offset, count * u64::from(size)) };
    let entries = get_mapped_bytes(image, offset, len)?.chunks_exact(size_of::<T>());
    Some((entries.map(|entry| read_value(entry.as_ptr() as usize)), offset + len))
}

/// An ELF file ends with its furthest table, section or segment.
unsafe fn get_elf_len(image: usize) -> Option<u64> {
    let header: Elf64_Ehdr = read_value(image);
    let read_sections = |count| read_table::<Elf64_Shdr>(image, header.e_shoff, count, header.e_shentsize);
    // With 65,280 sections or more, the first section header holds the count.
    let has_extended_count = header.e_shnum == 0 && header.e_shoff != 0;
    let (sections, sections_end) =
        read_sections(if has_extended_count { read_sections(1)?.0.next()?.sh_size } else { header.e_shnum.into() })?;
    let (segments, segments_end) =
        read_table::<Elf64_Phdr>(image, header.e_phoff, header.e_phnum.into(), header.e_phentsize)?;
    let sections = sections
        .skip(1)
        .filter(|section| section.sh_type != SHT_NOBITS)
        .map(|section| section.sh_offset.saturating_add(section.sh_size));
    let segments = segments.map(|segment| segment.p_offset.saturating_add(segment.p_filesz));
    sections.chain(segments).chain([size_of::<Elf64_Ehdr>() as u64, sections_end, segments_end]).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_image_len(image: &[u8]) -> Option<usize> {
        // SAFETY: each test's image holds all that its headers point to.
        unsafe { get_image_bytes(image.as_ptr() as usize) }.map(<[u8]>::len)
    }

    #[test]
    fn ptx_ends_at_its_nul() {
        assert_eq!(get_image_len(b".version 8.0\0more"), Some(13));
        assert_eq!(get_image_len(b"\0"), Some(1));
    }

    #[test]
    fn fatbin_ends_with_its_payload() {
        let create_fatbin =
            |payload: u64| [&FATBIN_MAGIC.to_le_bytes()[..], &[1, 0, 16, 0], &payload.to_le_bytes(), &[0; 50]].concat();
        assert_eq!(get_image_len(&create_fatbin(40)), Some(56));
        assert_eq!(get_image_len(&create_fatbin(u64::MAX)), None);
    }

    #[test]
    fn corrupt_header_is_rejected() {
        assert_eq!(get_image_len(&[&FATBIN_MAGIC.to_le_bytes()[..], &[0; 12]].concat()), None);
        // The section table's offset, its entry size, and the section count in its first entry.
        for (table, size, count) in [(8 << 30, 64, 1), (64, 0xffff, 1 << 20), (64, 0, 8 << 30), (64, 64, 1 << 26)] {
            let mut image = [0; 128];
            for (offset, value) in [(0, ELF_MAGIC.into()), (40, table), (58, size), (96, count)] {
                image[offset..][..8].copy_from_slice(&u64::to_le_bytes(value));
            }
            assert_eq!(get_image_len(&image), None, "{table} {size} {count}");
        }
    }

    #[test]
    fn image_beyond_its_mapping_is_rejected() {
        // SAFETY: the call maps a new page.
        let page = unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
            // A low address, so that no other thread's mapping ends up adjacent to it.
            let start = libc::mmap(0x1000_0000_0000_usize as _, 4096, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            assert_ne!(start, libc::MAP_FAILED);
            std::slice::from_raw_parts_mut(start.cast::<u8>(), 4096)
        };
        for (payload, len) in [(4080, Some(4096)), (4081, None)] {
            page[..16].copy_from_slice(
                &[&FATBIN_MAGIC.to_le_bytes()[..], &[1, 0, 16, 0], &u64::to_le_bytes(payload)].concat(),
            );
            assert_eq!(get_image_len(page), len);
        }
    }

    #[test]
    fn real_elf_length_equals_file_size() {
        let file = std::fs::read(std::env::current_exe().unwrap()).unwrap();
        assert_eq!(get_image_len(&file), Some(file.len()));
    }

    #[test]
    fn elf_ends_at_its_furthest_section() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut image, table, count) = (vec![0; 1 << 16], rng.usize(64..1 << 15), rng.u16(1..20));
            let mut write_bytes = |offset: usize, bytes: &[u8]| image[offset..][..bytes.len()].copy_from_slice(bytes);
            write_bytes(0, b"\x7fELF");
            write_bytes(40, &table.to_le_bytes());
            write_bytes(58, &[64, 0]);
            // The number of sections is in the header or in the first section.
            write_bytes(if rng.bool() { 60 } else { table + 32 }, &count.to_le_bytes());
            let mut end = table + 64 * usize::from(count);
            for entry in (1..usize::from(count)).map(|index| table + 64 * index) {
                let (is_nobits, offset, size) = (rng.bool(), rng.usize(..1 << 15), rng.usize(..1 << 15));
                write_bytes(entry + 4, &[if is_nobits { 8 } else { 1 }]);
                write_bytes(entry + 24, &[offset.to_le_bytes(), size.to_le_bytes()].concat());
                end = if is_nobits { end } else { end.max(offset + size) };
            }
            assert_eq!(get_image_len(&image), Some(end), "seed {seed}");
        }
    }
}
