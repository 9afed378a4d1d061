//! Reading sparse files without their holes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

/// Reads at most `max_bytes` of the first allocated range at or after `offset`, and returns their offset with them.
/// If only a hole remains, returns the file's size and no bytes.
pub fn read_next_data(file: &File, offset: u64, max_bytes: usize) -> io::Result<(u64, Vec<u8>)> {
    let start = match lseek(file, offset.try_into().map_err(io::Error::other)?, Whence::SeekData) {
        Err(Errno::ENXIO) => return Ok((file.metadata()?.len(), Vec::new())),
        result => result?,
    };
    let length = lseek(file, start, Whence::SeekHole)? - start;
    let mut bytes = vec![0; usize::try_from(length).unwrap_or(usize::MAX).min(max_bytes)];
    file.read_exact_at(&mut bytes, start.cast_unsigned())?;
    Ok((start.cast_unsigned(), bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_are_skipped() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(64 << 20).unwrap();
        file.write_all_at(&vec![7; 2 << 20], 8 << 20).unwrap();
        assert!(read_next_data(&file, 0, 16).unwrap() == (8 << 20, vec![7; 16]));
        assert!(read_next_data(&file, 9 << 20, 4 << 20).unwrap() == (9 << 20, vec![7; 1 << 20]));
        assert_eq!(read_next_data(&file, 10 << 20, 16).unwrap(), (64 << 20, Vec::new()));
    }
}
