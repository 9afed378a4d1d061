//! Detached signatures, which let a node verify an admin's config or image that it received from elsewhere.

use rustls::SignatureScheme;
use rustls::crypto::aws_lc_rs::sign::any_ecdsa_type;
use rustls::pki_types::{CertificateDer, UnixTime};

use crate::authority::Authority;
use crate::bundle::{self, Bundle};
use crate::certificate::Certificate;
use crate::error::Error;
use crate::identity::Identity;
use crate::peer::Peer;
use crate::revocation::{Revocations, compute_fingerprint};

const PEM_TAG: &str = "OUTBOARD SIGNATURE";
/// Domain separation from anything else that the key signs, such as a TLS handshake.
const CONTEXT: &[u8] = b"Outboard signature, format 1\0";

/// The start of the message with which a root endorses its successor.
const ENDORSEMENT_PREFIX: &[u8] = b"next root\0";

/// Returns the key fingerprints of the certificate chain in `signature`, signer first, without verifying anything.
pub fn get_signer_fingerprints(signature: &str) -> Vec<String> {
    bundle::parse_certificates(signature).iter().flatten().filter_map(compute_fingerprint).collect()
}

/// Returns the signer's certificate in `signature`, without verifying anything.
pub fn get_signer_certificate(signature: &str) -> Option<Certificate> {
    Certificate::parse(bundle::parse_certificates(signature).ok()?.first()?).ok()
}

fn sign_message(bundle: &Bundle, message: &[u8]) -> Result<String, Error> {
    let key = any_ecdsa_type(&bundle.key.clone_key().into())?;
    let signer = key.choose_scheme(&[SignatureScheme::ECDSA_NISTP256_SHA256]);
    let signature =
        signer.ok_or(Error::Malformed("the signing key is not P-256"))?.sign(&[CONTEXT, message].concat())?;
    Ok(bundle::encode_pem(PEM_TAG, &signature) + &bundle::encode_certificates(&bundle.chain))
}

/// Checks that the key of `signer` signed `message`. It does not verify `signer` itself.
fn verify_message(signer: &CertificateDer<'_>, message: &[u8], signature: &str) -> Result<(), Error> {
    let block = pem::parse(signature).ok().filter(|block| block.tag() == PEM_TAG).ok_or(Error::InvalidSignature)?;
    let signer = webpki::EndEntityCert::try_from(signer).map_err(|_| Error::InvalidSignature)?;
    signer
        .verify_signature(webpki::aws_lc_rs::ECDSA_P256_SHA256, &[CONTEXT, message].concat(), block.contents())
        .map_err(|_| Error::InvalidSignature)
}

impl Authority {
    /// Returns a signature that lets the nodes under this root accept keys under the root `successor`.
    pub fn endorse_successor(&self, successor: &Self) -> Result<String, Error> {
        sign_message(&self.bundle, &[ENDORSEMENT_PREFIX, successor.bundle.root()].concat())
    }
}

impl Identity {
    /// Signs `message`. The result is PEM, and includes the signer's certificate chain.
    pub fn sign(&self, message: &[u8]) -> Result<String, Error> {
        sign_message(&self.credentials().bundle, message)
    }

    /// Returns the signer of `message`, who must be an unrevoked, unexpired member of this identity's cluster.
    pub fn verify(&self, message: &[u8], signature: &str) -> Result<Peer, Error> {
        self.verify_with(self.revocations(), message, signature)
    }

    /// Like [`Self::verify`], with `revocations` instead of this identity's own.
    pub fn verify_with(&self, revocations: &Revocations, message: &[u8], signature: &str) -> Result<Peer, Error> {
        let chain = bundle::parse_certificates(signature).map_err(|_| Error::InvalidSignature)?;
        self.create_client_verifier(revocations)?.verify_client_cert(&chain[0], &chain[1..], UnixTime::now())?;
        verify_message(&chain[0], message, signature)?;
        Peer::from_certificate(&chain[0])
    }

    /// Checks that `other` is valid under this identity's root, and is neither expired nor revoked.
    pub fn verify_identity(&self, other: &Self) -> Result<Peer, Error> {
        self.verify(b"", &other.sign(b"")?)
    }

    /// Checks that `successor` is valid, has this identity's holder, and has a root that this identity's root endorsed.
    pub fn verify_endorsed_successor(&self, successor: &Self, endorsement: &str) -> Result<(), Error> {
        let message = [ENDORSEMENT_PREFIX, successor.credentials().bundle.root()].concat();
        verify_message(self.credentials().bundle.root(), &message, endorsement)?;
        if successor.verify_identity(successor)? == *self.peer() { Ok(()) } else { Err(Error::IdentityMismatch) }
    }
}
