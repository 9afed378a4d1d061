//! A disk image without its holes, as the netboot server sends it to a node that installs itself.
//!
//! After [`MARKER`] come the image's size and then its extents, each an offset, a length and that many bytes. An empty
//! extent ends the stream. Numbers are 64-bit little-endian.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};

use outboard_common::sparse::read_next_data;

const MARKER: &[u8; 32] = b"Outboard sparse image, format 1\n";
const MAX_EXTENT_BYTES: usize = 1 << 20;

/// Returns the name of the file that has the image for disks with `sector_size`.
pub fn format_file_name(sector_size: u64) -> String {
    format!("disk-{sector_size}")
}

pub fn encode_image(image: &File, mut output: impl Write) -> io::Result<()> {
    output.write_all(&[&MARKER[..], &image.metadata()?.len().to_le_bytes()].concat())?;
    let mut next_offset = 0;
    loop {
        let (offset, bytes) = read_next_data(image, next_offset, MAX_EXTENT_BYTES)?;
        output.write_all(&[&offset.to_le_bytes()[..], &(bytes.len() as u64).to_le_bytes(), &bytes].concat())?;
        if bytes.is_empty() {
            return output.flush();
        }
        next_offset = offset + bytes.len() as u64;
    }
}

pub struct ImageDecoder<R> {
    input: R,
    pub image_size: u64,
}

impl<R: Read> ImageDecoder<R> {
    pub fn new(mut input: R) -> io::Result<Self> {
        if read_array(&mut input)? != *MARKER {
            return Err(io::Error::new(ErrorKind::InvalidData, "the disk image has an unknown format"));
        }
        Ok(Self { image_size: u64::from_le_bytes(read_array(&mut input)?), input })
    }

    /// Returns the offset and the bytes of the next extent, which lies within `image_size`, or `None` after the last.
    pub fn read_extent(&mut self) -> io::Result<Option<(u64, Vec<u8>)>> {
        let offset = u64::from_le_bytes(read_array(&mut self.input)?);
        let length = u64::from_le_bytes(read_array(&mut self.input)?);
        let is_in_bounds =
            |&length: &usize| length <= MAX_EXTENT_BYTES && offset.saturating_add(length as u64) <= self.image_size;
        let Some(length) = usize::try_from(length).ok().filter(is_in_bounds) else {
            let message = format!("the disk image has an invalid extent of {length} bytes at offset {offset}");
            return Err(io::Error::new(ErrorKind::InvalidData, message));
        };
        let mut bytes = vec![0; length];
        self.input.read_exact(&mut bytes)?;
        Ok((length > 0).then_some((offset, bytes)))
    }
}

fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    const IMAGE_SIZE: usize = 1 << 20;

    fn decode_image(encoded: &[u8]) -> io::Result<Vec<u8>> {
        let (mut decoder, mut image) = (ImageDecoder::new(encoded)?, vec![0; IMAGE_SIZE]);
        while let Some((offset, bytes)) = decoder.read_extent()? {
            image[usize::try_from(offset).unwrap()..][..bytes.len()].copy_from_slice(&bytes);
        }
        Ok(image)
    }

    #[test]
    fn only_complete_stream_decodes() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..20 {
            let file = tempfile::NamedTempFile::new().unwrap();
            file.as_file().set_len(IMAGE_SIZE as u64).unwrap();
            for _ in 0..rng.u8(..5) {
                file.as_file().write_all_at(&vec![rng.u8(1..); rng.usize(..9000)], rng.u64(..1_000_000)).unwrap();
            }
            let mut encoded = Vec::new();
            encode_image(file.as_file(), &mut encoded).unwrap();
            assert!(decode_image(&encoded).unwrap() == std::fs::read(&file).unwrap());
            assert!(decode_image(&encoded[..rng.usize(..encoded.len())]).is_err());
            // These are the high bytes of the first extent's offset and length.
            encoded[rng.choice([47, 55]).unwrap()] = rng.u8(1..);
            assert!(decode_image(&encoded).is_err());
        }
    }
}
