//! The key file format: a private key, then its certificate chain up to and including the cluster's root.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};

use crate::error::Error;

/// PEM readers skip text outside the blocks, so standard tools can read the file.
const FORMAT_PREFIX: &str = "Outboard key file, format ";
const FORMAT: &str = "1";

pub(crate) struct Bundle {
    pub key: PrivatePkcs8KeyDer<'static>,
    /// The key's own certificate first and the root last. It is never empty.
    pub chain: Vec<CertificateDer<'static>>,
}

impl Bundle {
    pub fn from_pem(text: &str) -> Result<Self, Error> {
        if text.lines().filter_map(|line| line.strip_prefix(FORMAT_PREFIX)).any(|format| format.trim() != FORMAT) {
            return Err(Error::Malformed("the file has the format of another Outboard release"));
        }
        let key = PrivatePkcs8KeyDer::from_pem_slice(text.as_bytes())
            .map_err(|_| Error::Malformed("the file contains no valid private key"))?;
        Ok(Self { key, chain: parse_certificates(text)? })
    }

    pub fn to_pem(&self) -> String {
        let key = encode_pem("PRIVATE KEY", self.key.secret_pkcs8_der());
        format!("{FORMAT_PREFIX}{FORMAT}\n{key}{}", encode_certificates(&self.chain))
    }

    pub fn root(&self) -> &CertificateDer<'static> {
        &self.chain[self.chain.len() - 1]
    }
}

/// Returns the certificates in `text`. Fails if there is none.
pub(crate) fn parse_certificates(text: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    let chain = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
    chain.ok().filter(|chain| !chain.is_empty()).ok_or(Error::Malformed("the file contains no valid certificate"))
}

pub(crate) fn encode_certificates(chain: &[CertificateDer<'_>]) -> String {
    chain.iter().map(|certificate| encode_pem("CERTIFICATE", certificate)).collect()
}

pub(crate) fn encode_pem(tag: &str, der: &[u8]) -> String {
    pem::encode_config(&Pem::new(tag, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}

pub(crate) fn load_file<T>(path: &Path, parse: fn(&str) -> Result<T, Error>) -> Result<T, Error> {
    let text = fs::read_to_string(path).map_err(|source| Error::Read { path: path.to_owned(), source })?;
    parse(&text).map_err(|source| Error::InvalidFile { path: path.to_owned(), source: Box::new(source) })
}

/// Creates a file with mode 0600, and missing parent directories with mode 0700. Fails if `path` exists.
pub(crate) fn create_private_file(path: &Path, text: &str) -> Result<(), Error> {
    let dir = path.parent().unwrap_or(Path::new(""));
    let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    created.map_err(|source| Error::Write { path: dir.to_owned(), source })?;
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all())).map_err(|source| {
        match source.kind() {
            ErrorKind::AlreadyExists => Error::Exists { path: path.to_owned() },
            _ => Error::Write { path: path.to_owned(), source },
        }
    })
}
