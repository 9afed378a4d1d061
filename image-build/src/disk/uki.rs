//! A unified kernel image: systemd's EFI stub, with the kernel and its inputs appended as PE sections.

use std::fs;

use anyhow::{Context, Result, ensure};
use goblin::pe::{header::Header, section_table::IMAGE_SCN_CNT_INITIALIZED_DATA, section_table::IMAGE_SCN_MEM_READ};
use outboard_appliance::cmdline::Root;
use uuid::Uuid;

use crate::{
    cache::CacheKey,
    system::{Builder, OS_RELEASE, System},
};

pub const EFI_DIR: &str = "/usr/lib/systemd/boot/efi";
const SECTION_HEADER: usize = 40;
// Offsets from the PE signature.
const SECTION_COUNT: usize = 6;
const OPTIONAL_HEADER: usize = 24;
const IMAGE_SIZE: usize = OPTIONAL_HEADER + 56;
const CHECKSUM: usize = OPTIONAL_HEADER + 64;

/// Returns the image's ID, by which `initd` finds the root in either slot, and the unified kernel image.
pub fn build_uki(builder: &Builder, system: &System) -> Result<(Uuid, Vec<u8>)> {
    let stub = builder.tree.host_path(EFI_DIR).join("linuxx64.efi.stub");
    // The command line holds the root's hash.
    let key = CacheKey::new((system.cmdline(Root::Ram), builder.signer.as_ref().map(|signer| &signer.certificate)));
    let image = key
        .with_file_contents(&stub)?
        .with_file_contents(&system.kernel)?
        .with_file_contents(&system.initrd())?
        .to_uuid();
    let cmdline = system.cmdline(Root::Slot(image));
    let sections = [
        (".osrel", OS_RELEASE.as_bytes()),
        (".cmdline", cmdline.as_bytes()),
        (".initrd", &fs::read(system.initrd())?),
        (".linux", &fs::read(&system.kernel)?),
    ];
    Ok((image, builder.sign_if_enabled(append_sections(fs::read(stub)?, &sections)?)?))
}

fn append_sections(mut image: Vec<u8>, sections: &[(&str, &[u8])]) -> Result<Vec<u8>> {
    let header = Header::parse(&image).context("the EFI stub is not a PE file")?;
    let layout = header.optional_header.context("the EFI stub is not a PE image")?.windows_fields;
    let (pe_offset, coff) = (header.dos_header.pe_pointer as usize, header.coff_header);
    let mut header_offset = pe_offset
        + OPTIONAL_HEADER
        + usize::from(coff.size_of_optional_header)
        + usize::from(coff.number_of_sections) * SECTION_HEADER;
    ensure!(
        header_offset + sections.len() * SECTION_HEADER <= layout.size_of_headers as usize,
        "the EFI stub header has no space for {} more sections",
        sections.len()
    );
    let count = coff.number_of_sections + u16::try_from(sections.len())?;

    let pad = |image: &mut Vec<u8>| {
        image.resize(image.len().next_multiple_of(layout.file_alignment as usize), 0);
        u32::try_from(image.len())
    };
    let mut address = layout.size_of_image;
    for (name, data) in sections {
        let start = pad(&mut image)?;
        image.extend_from_slice(data);
        let (raw_size, size) = (pad(&mut image)? - start, u32::try_from(data.len())?);
        let fields = [size, address, raw_size, start, 0, 0, 0, IMAGE_SCN_CNT_INITIALIZED_DATA | IMAGE_SCN_MEM_READ];
        let entry = [format!("{name:\0<8}").as_bytes(), fields.map(u32::to_le_bytes).as_flattened()].concat();
        write_at(&mut image, header_offset, &entry);
        header_offset += SECTION_HEADER;
        address += size.next_multiple_of(layout.section_alignment);
    }
    write_at(&mut image, pe_offset + SECTION_COUNT, &count.to_le_bytes());
    write_at(&mut image, pe_offset + IMAGE_SIZE, &address.to_le_bytes());
    // Firmware ignores the checksum, and zero says that there is none.
    write_at(&mut image, pe_offset + CHECKSUM, &[0; 4]);
    Ok(image)
}

fn write_at(image: &mut [u8], offset: usize, bytes: &[u8]) {
    image[offset..][..bytes.len()].copy_from_slice(bytes);
}
