//! The fields of a certificate that are needed to list, renew and revoke it.

use std::path::Path;
use std::time::{Duration, SystemTime};

use rustls::pki_types::CertificateDer;

use crate::bundle;
use crate::error::Error;
use crate::peer::Peer;
use crate::revocation::compute_fingerprint;

/// The default and maximum validity period of an identity.
pub const VALIDITY: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(Clone, Debug)]
pub struct Certificate {
    /// `None` for a key that signs certificates.
    pub holder: Option<Peer>,
    pub fingerprint: String,
    pub expiry: SystemTime,
    pub is_root: bool,
    /// As a DER SubjectPublicKeyInfo.
    pub(crate) public_key: Vec<u8>,
    /// The distinguished names of the subject and the issuer, as DER.
    pub(crate) subject: Vec<u8>,
    pub(crate) issuer: Vec<u8>,
    der: Vec<u8>,
}

impl Certificate {
    pub fn parse(der: &CertificateDer<'_>) -> Result<Self, Error> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).map_err(|_| Error::MissingIdentity)?;
        Ok(Self {
            holder: Peer::from_certificate(der).ok(),
            fingerprint: compute_fingerprint(der).ok_or(Error::MissingIdentity)?,
            expiry: certificate.validity().not_after.to_datetime().into(),
            is_root: certificate.subject().as_raw() == certificate.issuer().as_raw(),
            public_key: certificate.public_key().raw.to_vec(),
            subject: certificate.subject().as_raw().to_vec(),
            issuer: certificate.issuer().as_raw().to_vec(),
            der: der.to_vec(),
        })
    }

    /// Loads the first certificate in a PEM file, which in a key file is the key's own.
    pub fn load(path: &Path) -> Result<Self, Error> {
        bundle::load_file(path, Self::from_pem)
    }

    /// Parses the first certificate in `text`.
    pub fn from_pem(text: &str) -> Result<Self, Error> {
        Self::parse(&bundle::parse_certificates(text)?[0])
    }

    /// Returns this certificate as PEM, without its issuers.
    pub fn to_pem(&self) -> String {
        bundle::encode_pem("CERTIFICATE", &self.der)
    }

    pub fn describe_holder(&self) -> String {
        let authority = if self.is_root { "the root" } else { "a signer of nodes" };
        self.holder.as_ref().map_or_else(|| authority.to_owned(), Peer::to_string)
    }

    pub fn remaining_validity(&self) -> Duration {
        self.expiry.duration_since(SystemTime::now()).unwrap_or_default()
    }

    /// Whether less than a fifth of [`VALIDITY`] remains.
    pub fn needs_renewal(&self) -> bool {
        self.remaining_validity() < VALIDITY / 5
    }
}
