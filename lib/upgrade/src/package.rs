//! An upgrade file: a line that names the format, a line of JSON with the signed manifest, the root, and the kernel.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use aws_lc_rs::digest::{Context, SHA256};
use outboard_appliance::{partitions::SLOT_SIZE, slots::Label};
use serde::{Deserialize, Serialize};

use crate::error::{Error, wrap_io_error};

pub const EXTENSION: &str = "upgrade";
pub const MAX_ROOT_SIZE: u64 = SLOT_SIZE - Label::SIZE;
/// Both slots' kernels fit in the EFI partition at this size.
pub const MAX_KERNEL_SIZE: u64 = 128 << 20;
const MAX_HEADER_SIZE: u64 = 64 << 10;
const FIRST_LINE: &str = "Outboard upgrade, format 1\n";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub size: u64,
    pub sha256: String,
}

/// Computes the size and the SHA-256 digest of the bytes that are written to it.
pub(crate) struct HashingWriter {
    hash: Context,
    pub size: u64,
}

impl HashingWriter {
    pub fn new() -> Self {
        Self { hash: Context::new(&SHA256), size: 0 }
    }

    pub fn to_part(&self) -> Part {
        Part { size: self.size, sha256: hex::encode(self.hash.clone().finish()) }
    }
}

impl Write for HashingWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hash.update(bytes);
        self.size += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Part {
    pub fn from_reader(mut bytes: impl Read) -> io::Result<Self> {
        let mut hasher = HashingWriter::new();
        io::copy(&mut bytes, &mut hasher).map(|_| hasher.to_part())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// A UUID that is derived from the image's contents.
    pub image: String,
    pub version: String,
    /// The build time in seconds since 1970. It is the same for all roles of one build.
    pub built: u64,
    pub role: String,
    /// The certificate that signed the kernel for Secure Boot, as DER in hexadecimal.
    pub secure_boot: Option<String>,
    pub root: Part,
    pub kernel: Part,
}

impl Manifest {
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("a manifest has only strings and numbers")
    }

    pub fn decode(text: &str) -> Result<Self, Error> {
        check_size_limit("manifest", text.len() as u64, MAX_HEADER_SIZE)?;
        let manifest: Self = serde_json::from_str(text).map_err(|_| Error::Format)?;
        check_size_limit("root", manifest.root.size, MAX_ROOT_SIZE)?;
        check_size_limit("kernel", manifest.kernel.size, MAX_KERNEL_SIZE)?;
        manifest.label().map(|_| manifest)
    }

    pub(crate) fn label(&self) -> Result<Label, Error> {
        let is_version_valid = self.version.len() <= 64 && self.version.bytes().all(|byte| byte.is_ascii_graphic());
        let image = self.image.parse().ok().filter(|_| is_version_valid).ok_or(Error::Format)?;
        Ok(Label { image, built: self.built, version: self.version.clone() })
    }
}

pub(crate) fn check_size_limit(part: &'static str, size: u64, limit: u64) -> Result<(), Error> {
    if size <= limit { Ok(()) } else { Err(Error::TooLarge { part, size, limit }) }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// The JSON text of a [`Manifest`], exactly as it was signed.
    pub manifest: String,
    /// An admin's signature of [`Self::signed_bytes`].
    pub signature: String,
}

impl Header {
    pub fn signed_bytes(&self) -> Vec<u8> {
        format!("{FIRST_LINE}{}", self.manifest).into_bytes()
    }

    /// Returns the first two lines of an upgrade file.
    pub fn encode(&self) -> String {
        format!("{FIRST_LINE}{}\n", serde_json::to_string(self).expect("a header has only strings"))
    }
}

/// An upgrade file whose contents match its manifest. Only the nodes verify the signature.
pub struct Package {
    pub header: Header,
    pub manifest: Manifest,
    path: PathBuf,
    payload_offset: u64,
}

impl Package {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let mut reader = BufReader::new(File::open(path).map_err(wrap_io_error("read", path))?.take(MAX_HEADER_SIZE));
        let mut lines = Vec::new();
        (0..2).try_for_each(|_| reader.read_until(b'\n', &mut lines).map(drop)).map_err(wrap_io_error("read", path))?;
        let json = lines.strip_prefix(FIRST_LINE.as_bytes()).ok_or(Error::Format)?;
        let header: Header = serde_json::from_slice(json).map_err(|_| Error::Format)?;
        let manifest = Manifest::decode(&header.manifest)?;
        let package = Self { header, manifest, path: path.to_owned(), payload_offset: lines.len() as u64 };

        let mut payload = package.open_payload()?;
        for (name, part) in [("root", &package.manifest.root), ("kernel", &package.manifest.kernel)] {
            if Part::from_reader((&mut payload).take(part.size)).map_err(wrap_io_error("read", path))? != *part {
                return Err(Error::Corrupt(name));
            }
        }
        Ok(package)
    }

    /// Returns a reader of the root image followed by the kernel.
    pub fn open_payload(&self) -> Result<impl Read + use<>, Error> {
        let mut file = File::open(&self.path).map_err(wrap_io_error("read", &self.path))?;
        file.seek(SeekFrom::Start(self.payload_offset)).map_err(wrap_io_error("read", &self.path))?;
        Ok(file.take(self.manifest.root.size + self.manifest.kernel.size))
    }
}
