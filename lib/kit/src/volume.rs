//! A labeled FAT file system without subdirectories, which every guest kernel can mount.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Cursor, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use fatfs::{FileSystem, FormatVolumeOptions, FsOptions};

use crate::error::Error;

const CLUSTER_BYTES: u32 = 16 << 10;
/// Space for the allocation tables and the root directory.
const OVERHEAD_BYTES: usize = 1 << 20;

pub struct Volume {
    /// Padded with spaces.
    label: [u8; 11],
    pub files: BTreeMap<String, Vec<u8>>,
}

impl Volume {
    pub(crate) fn new(label: &[u8; 11]) -> Self {
        Self { label: *label, files: BTreeMap::new() }
    }

    pub(crate) fn add(&mut self, name: &str, contents: impl Into<Vec<u8>>) {
        self.files.insert(name.to_owned(), contents.into());
    }

    /// Writes a raw disk image to a new file with mode 0600, because the image contains secrets.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        let save =
            || File::options().write(true).create_new(true).mode(0o600).open(path)?.write_all(&self.build_image()?);
        save().map_err(|source| Error::Write { path: path.to_owned(), source })
    }

    fn build_image(&self) -> io::Result<Vec<u8>> {
        let contents: usize = self.files.values().map(|file| file.len().next_multiple_of(CLUSTER_BYTES as usize)).sum();
        let mut image = vec![0; (contents + OVERHEAD_BYTES).next_multiple_of(OVERHEAD_BYTES)];
        let options = FormatVolumeOptions::new().volume_label(self.label).bytes_per_cluster(CLUSTER_BYTES);
        fatfs::format_volume(Cursor::new(&mut image[..]), options)?;
        let volume = FileSystem::new(Cursor::new(&mut image[..]), FsOptions::new())?;
        for (name, contents) in &self.files {
            volume.root_dir().create_file(name)?.write_all(contents)?;
        }
        volume.unmount()?;
        Ok(image)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn files_round_trip_with_long_names() {
        // The two large sizes straddle the switch from FAT12 to FAT16.
        for size in [0, 1, CLUSTER_BYTES as usize + 1, 62 << 20, 63 << 20] {
            let mut volume = Volume::new(b"CIDATA     ");
            volume.add("libcuda.so.1", vec![7; size]);
            volume.add("network-config", "text");
            let file_system = FileSystem::new(Cursor::new(volume.build_image().unwrap()), FsOptions::new()).unwrap();
            assert_eq!(file_system.read_volume_label_from_root_dir().unwrap().unwrap(), "CIDATA");
            for (name, contents) in &volume.files {
                let mut actual = Vec::new();
                file_system.root_dir().open_file(name).unwrap().read_to_end(&mut actual).unwrap();
                assert!(actual == *contents, "{name} with {size} bytes");
            }
        }
    }
}
