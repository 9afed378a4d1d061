//! The error type of this crate.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the key file {}; copy it from the directory that `outboard init` wrote", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write {}", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("{} exists already and is never overwritten; choose another path or remove it", path.display())]
    Exists { path: PathBuf },
    #[error("cannot use the key file {}; copy it again or issue a new one", path.display())]
    InvalidFile { path: PathBuf, source: Box<Error> },
    #[error("{0}")]
    Malformed(&'static str),
    #[error("the certificate contains no Outboard identity")]
    MissingIdentity,
    #[error("this key signs only node certificates; use the cluster's authority.pem for the role {0}")]
    NodeSignerOnly(&'static str),
    #[error("the new certificate is for another name or cluster")]
    IdentityMismatch,
    #[error(
        "the certificate was issued by another cluster or by the netboot signer; a netbooted node gets a new one when \
         it reboots"
    )]
    IssuerMismatch,
    #[error("the signature does not match")]
    InvalidSignature,
    #[error("cannot create a certificate")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot configure TLS")]
    Tls(#[from] rustls::Error),
}
