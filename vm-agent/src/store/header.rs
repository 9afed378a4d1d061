//! Inspects disk images.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::util::run_tool;

pub const QEMU_IMG: &str = "/usr/bin/qemu-img";
/// The exit code of `qemu-img check` if it finds only leaked clusters, which are harmless.
const CHECK_FOUND_LEAKS: i32 = 3;
const SECTOR_BYTES: usize = 512;
const QCOW2_MAGIC: &[u8] = b"QFI\xfb";
/// GPT disks also have this signature, in their protective MBR.
const MBR_SIGNATURE: [u8; 2] = [0x55, 0xaa];
const EXTERNAL_DATA_FILE_FLAG: u64 = 1 << 2;

/// The qcow2 offsets are those of QEMU's docs/interop/qcow2.
#[derive(Debug, PartialEq, Eq)]
pub struct ImageHeader {
    pub format: &'static str,
    /// The size of the disk that a guest sees.
    pub virtual_size: u64,
    has_backing_file: bool,
    has_data_file_or_encryption: bool,
}

impl ImageHeader {
    pub fn read(path: &Path) -> Result<Self> {
        let mut sector = Vec::new();
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        (&file).take(SECTOR_BYTES as u64).read_to_end(&mut sector)?;
        let read_integer = |offset: usize, length: usize| {
            sector[offset..][..length].iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
        };
        if sector.len() == SECTOR_BYTES && sector.starts_with(QCOW2_MAGIC) {
            let has_data_file = read_integer(4, 4) >= 3 && read_integer(72, 8) & EXTERNAL_DATA_FILE_FLAG != 0;
            return Ok(Self {
                format: "qcow2",
                virtual_size: read_integer(24, 8),
                has_backing_file: read_integer(8, 8) != 0,
                has_data_file_or_encryption: has_data_file || read_integer(32, 4) != 0,
            });
        }
        ensure!(
            sector.get(510..) == Some(&MBR_SIGNATURE),
            "the file is neither qcow2 nor a raw disk; unpack it, or convert it with `qemu-img convert -O qcow2`"
        );
        let virtual_size = file.metadata()?.len();
        Ok(Self { format: "raw", virtual_size, has_backing_file: false, has_data_file_or_encryption: false })
    }

    /// Reads the header of a VM's disk, which may refer to no file other than its backing file.
    pub fn read_overlay(path: &Path) -> Result<Self> {
        let header = Self::read(path)?;
        ensure!(
            header.has_backing_file && !header.has_data_file_or_encryption,
            "the file is not a qcow2 overlay, or has a data file or encryption"
        );
        Ok(header)
    }

    /// Reads the header of a base image, which must not refer to other files of the host or need a key.
    pub fn read_standalone(path: &Path) -> Result<Self> {
        let header = Self::read(path)?;
        ensure!(
            !header.has_backing_file && !header.has_data_file_or_encryption,
            "the image has a backing file, a data file or encryption; flatten it with `qemu-img convert -O qcow2`"
        );
        Ok(header)
    }
}

/// The fields of `qemu-img info` that the store uses.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Qcow2Info {
    pub backing_filename: String,
    pub backing_filename_format: String,
    pub snapshots: Vec<Qcow2Snapshot>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Qcow2Snapshot {
    pub name: String,
    pub date_sec: u64,
}

impl Qcow2Info {
    /// Works while QEMU has the file open, and does not open the backing file.
    pub fn read(path: &Path) -> Result<Self> {
        let options = ["info", "--force-share", "--output=json", "-f", "qcow2"];
        Ok(serde_json::from_slice(&run_tool(Command::new(QEMU_IMG).args(options).arg(path), &[])?)?)
    }
}

/// Checks the consistency of a qcow2 file's metadata.
pub fn check_qcow2(path: &Path) -> Result<()> {
    run_tool(Command::new(QEMU_IMG).args(["check", "-q", "-f", "qcow2"]).arg(path), &[CHECK_FOUND_LEAKS]).map(drop)
}
