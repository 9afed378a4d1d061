//! The request that a node posts, and the code by which an operator approves it.

use std::{fmt, str::FromStr};

use aws_lc_rs::{
    digest::{SHA256, digest},
    signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey},
};
use serde::{Deserialize, Serialize};

use crate::error::Error;

pub(crate) const VERSION: u32 = 1;

/// The HTTP status of a reply whose body is the certificate chain, in PEM.
pub const STATUS_ISSUED: u16 = 200;
/// The HTTP status of a reply to a request that has not been approved yet.
pub const STATUS_PENDING: u16 = 202;

/// A key fingerprint that is short enough to compare by eye. At 80 bits, finding another key with the same code is
/// infeasible.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code([u8; 10]);

impl Code {
    fn from_key(kind: &str, key: &[u8]) -> Self {
        let hash = digest(&SHA256, &[kind.as_bytes(), key].concat());
        Self(std::array::from_fn(|index| hash.as_ref()[index]))
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0.chunks(2).map(hex::encode).collect::<Vec<_>>().join("-"))
    }
}

impl FromStr for Code {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        hex::FromHex::from_hex(text.replace('-', "")).map(Self).map_err(|_| Error::Code(text.to_owned()))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EnrollmentRequest {
    pub(crate) version: u32,
    /// The key to certify, as a DER SubjectPublicKeyInfo.
    #[serde(with = "hex")]
    pub public_key: Vec<u8>,
    pub(crate) tpm: Option<TpmSignature>,
}

/// A TPM's signature of `public_key`, which shows that the key belongs to the TPM's machine. Replaying it only
/// certifies the same key again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TpmSignature {
    /// An uncompressed P-256 point. The TPM derives the same key at every boot.
    #[serde(with = "hex")]
    pub key: Vec<u8>,
    #[serde(with = "hex")]
    pub signature: Vec<u8>,
}

pub(crate) fn format_signed_message(public_key: &[u8]) -> Vec<u8> {
    [b"outboard enrolment 1\0", public_key].concat()
}

impl EnrollmentRequest {
    /// Returns the code that the operator must approve: that of the TPM's key if there is one, or else that of
    /// `public_key`.
    pub fn code(&self) -> Result<Code, Error> {
        if self.version != VERSION {
            return Err(Error::Version { actual: self.version, expected: VERSION });
        }
        let Some(TpmSignature { key, signature }) = &self.tpm else {
            return Ok(Code::from_key("key", &self.public_key));
        };
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, key)
            .verify(&format_signed_message(&self.public_key), signature)
            .map_err(|_| Error::Signature)?;
        Ok(Code::from_key("tpm", key))
    }

    pub fn has_tpm(&self) -> bool {
        self.tpm.is_some()
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::{
        rand::SystemRandom,
        signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
    };

    use super::*;

    fn create_signed_request(tpm: &EcdsaKeyPair, public_key: &[u8]) -> EnrollmentRequest {
        let signature = tpm.sign(&SystemRandom::new(), &format_signed_message(public_key)).unwrap().as_ref().to_vec();
        let tpm_signature = TpmSignature { key: tpm.public_key().as_ref().to_vec(), signature };
        EnrollmentRequest { version: VERSION, public_key: public_key.to_vec(), tpm: Some(tpm_signature) }
    }

    #[test]
    fn tpm_code_requires_tpm_signature() {
        let tpm = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        let first = create_signed_request(&tpm, b"first boot");
        assert_eq!(first.code().unwrap(), create_signed_request(&tpm, b"second boot").code().unwrap());

        let copied = EnrollmentRequest { public_key: b"another machine".to_vec(), ..first.clone() };
        assert!(matches!(copied.code(), Err(Error::Signature)));
        let request_for_tpm_key =
            EnrollmentRequest { version: VERSION, public_key: tpm.public_key().as_ref().to_vec(), tpm: None };
        assert_ne!(request_for_tpm_key.code().unwrap(), first.code().unwrap());
        assert!(matches!(EnrollmentRequest { version: 2, ..first }.code(), Err(Error::Version { actual: 2, .. })));
    }

    #[test]
    fn code_round_trips_through_text() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..500 {
            let code = Code(std::array::from_fn(|_| rng.u8(..)));
            let text = code.to_string();
            assert_eq!(text.parse::<Code>().unwrap(), code);
            assert_eq!(text.to_uppercase().replace('-', "").parse::<Code>().unwrap(), code);
            assert!(text[..rng.usize(..text.len())].parse::<Code>().is_err());
        }
    }
}
