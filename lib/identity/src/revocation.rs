//! Key fingerprints, and certificate verifiers that reject revoked keys.

use std::collections::BTreeSet;
use std::sync::{Arc, PoisonError, RwLock};

use aws_lc_rs::digest::{SHA256, digest};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

/// The environment variable with the comma-separated fingerprints that the client library rejects.
pub const REVOKED_KEYS_VARIABLE: &str = "OUTBOARD_REVOKED";
/// The start of a line in a key file that names a key which its holder rejects.
pub(crate) const REVOKED_KEY_PREFIX: &str = "Revoked key: ";

/// Returns `key_file` with `fingerprints` listed as revoked, for a holder that has no cluster file.
pub fn append_revoked_keys(key_file: &str, fingerprints: impl Iterator<Item = String>) -> String {
    fingerprints.fold(key_file.to_owned(), |text, fingerprint| text + REVOKED_KEY_PREFIX + &fingerprint + "\n")
}

/// Returns the SHA-256 of `bytes`, in hexadecimal.
pub fn compute_digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}

/// Returns the SHA-256 of a certificate's public key, which a renewal does not change.
pub(crate) fn compute_fingerprint(certificate: &CertificateDer<'_>) -> Option<String> {
    let key = webpki::EndEntityCert::try_from(certificate).ok()?.subject_public_key_info();
    Some(compute_digest(key))
}

/// Returns the key fingerprints of the peer's certificate chain, end entity first.
pub fn get_peer_fingerprints(connection: &rustls::CommonState) -> Vec<String> {
    connection.peer_certificates().into_iter().flatten().filter_map(compute_fingerprint).collect()
}

/// A set of revoked key fingerprints, which only grows. Clones share the set, so a revocation applies to all TLS
/// configurations of an identity at once.
#[derive(Clone, Debug, Default)]
pub struct Revocations(Arc<RwLock<BTreeSet<String>>>);

impl Revocations {
    pub fn extend(&self, fingerprints: impl IntoIterator<Item = impl AsRef<str>>) {
        let fingerprints = fingerprints.into_iter().map(|fingerprint| fingerprint.as_ref().to_ascii_lowercase());
        self.0.write().unwrap_or_else(PoisonError::into_inner).extend(fingerprints);
    }

    pub fn to_set(&self) -> BTreeSet<String> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn is_any_revoked(&self, fingerprints: &[String]) -> bool {
        let revoked = self.0.read().unwrap_or_else(PoisonError::into_inner);
        fingerprints.iter().any(|fingerprint| revoked.contains(fingerprint))
    }

    fn check_chain(&self, end_entity: &CertificateDer<'_>, issuers: &[CertificateDer<'_>]) -> Result<(), Error> {
        let keys: Vec<_> = [end_entity].into_iter().chain(issuers).filter_map(compute_fingerprint).collect();
        if self.is_any_revoked(&keys) { Err(CertificateError::Revoked.into()) } else { Ok(()) }
    }
}

/// Runs the wrapped verifier, then checks the chain against the revoked keys.
#[derive(Debug)]
pub(crate) struct RevocationVerifier<V: ?Sized>(pub Arc<V>, pub Revocations);

macro_rules! delegate_signature_methods {
    () => {
        delegate_signature_methods!(verify_tls12_signature, verify_tls13_signature);

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.0.supported_verify_schemes()
        }
    };
    ($($verify:ident),+) => {$(
        fn $verify(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.0.$verify(message, certificate, signature)
        }
    )+};
}

impl ClientCertVerifier for RevocationVerifier<dyn ClientCertVerifier> {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.0.verify_client_cert(end_entity, issuers, now)?;
        self.1.check_chain(end_entity, issuers).map(|()| verified)
    }

    delegate_signature_methods!();
}

impl ServerCertVerifier for RevocationVerifier<WebPkiServerVerifier> {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verified = self.0.verify_server_cert(end_entity, issuers, name, ocsp, now)?;
        self.1.check_chain(end_entity, issuers).map(|()| verified)
    }

    delegate_signature_methods!();
}
