//! Keys that are valid only for the leases to which they were added.
//!
//! A lease key signs its own certificate, so creating one needs no authority. The certificate proves nothing by itself:
//! a server accepts it while one of the named tenant's leases lists the key's fingerprint.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use outboard_types::Name;
use rcgen::SanType;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme};

use crate::authority::{build_identity_params, generate_key};
use crate::bundle::Bundle;
use crate::certificate::VALIDITY;
use crate::error::Error;
use crate::identity::Identity;
use crate::peer::{Peer, Role};
use crate::revocation::compute_fingerprint;

/// An additional DNS name that marks the certificate of a lease key.
const MARKER_NAME: &str = "lease.outboard.internal";

/// Receives a tenant's name and a key's fingerprint, and returns whether a lease of that tenant lists the key.
type KeyLookup = Box<dyn Fn(&str, &str) -> bool + Send + Sync>;

impl Identity {
    /// Generates a lease key for `tenant` that trusts the same servers as this identity.
    pub fn generate_lease_key(&self, tenant: &Name) -> Result<Self, Error> {
        let key = generate_key()?;
        let mut params = build_identity_params(&Peer::new(tenant.clone(), Role::Tenant), SystemTime::now() + VALIDITY)?;
        params.subject_alt_names.push(SanType::DnsName(MARKER_NAME.try_into()?));
        let chain = vec![params.self_signed(&key)?.into(), self.credentials().bundle.root().clone()];
        Self::new(Bundle { key: key.serialize_der().into(), chain })
    }

    /// Like [`Self::server_config`], but also accepts the lease keys for which `is_listed(tenant, fingerprint)` holds.
    /// The caller must restrict each connection for which [`is_lease_key`] holds.
    pub fn server_config_with_lease_keys(
        &self,
        is_listed: impl Fn(&str, &str) -> bool + Send + Sync + 'static,
    ) -> Result<Arc<ServerConfig>, Error> {
        let verifier = LeaseKeyVerifier { inner: self.client_verifier()?, is_listed: Box::new(is_listed) };
        self.build_server_config(Arc::new(verifier))
    }
}

/// Whether the peer of `connection` presented a lease key.
pub fn is_lease_key(connection: &rustls::CommonState) -> bool {
    connection.peer_certificates().and_then(<[_]>::first).is_some_and(has_marker)
}

fn has_marker(certificate: &CertificateDer<'_>) -> bool {
    webpki::EndEntityCert::try_from(certificate)
        .is_ok_and(|certificate| certificate.valid_dns_names().any(|dns_name| dns_name == MARKER_NAME))
}

struct LeaseKeyVerifier {
    inner: Arc<dyn ClientCertVerifier>,
    is_listed: KeyLookup,
}

impl fmt::Debug for LeaseKeyVerifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LeaseKeyVerifier").finish_non_exhaustive()
    }
}

impl ClientCertVerifier for LeaseKeyVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.inner.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        if !has_marker(end_entity) {
            return self.inner.verify_client_cert(end_entity, issuers, now);
        }
        match (Peer::from_certificate(end_entity), compute_fingerprint(end_entity)) {
            (Ok(Peer { name, role: Role::Tenant, is_vm: false }), Some(fingerprint))
                if (self.is_listed)(name.as_str(), &fingerprint) =>
            {
                Ok(ClientCertVerified::assertion())
            }
            _ => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.inner.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.inner.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.inner.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::authority::Authority;

    #[test]
    fn only_listed_tenant_keys_are_accepted() {
        let name: Name = "ada".parse().unwrap();
        let node = Authority::generate(&name).unwrap().issue(&name, Role::Node).unwrap();
        let is_accepted = |certificate: &CertificateDer<'_>, is_listed: bool| {
            let (inner, is_listed) = (node.client_verifier().unwrap(), Box::new(move |_: &str, _: &str| is_listed));
            LeaseKeyVerifier { inner, is_listed }.verify_client_cert(certificate, &[], UnixTime::now()).is_ok()
        };
        let lease_key = node.generate_lease_key(&name).unwrap().credentials();
        assert_eq!([true, false].map(|is_listed| is_accepted(&lease_key.bundle.chain[0], is_listed)), [true, false]);
        for (role, has_marker) in [(Role::Admin, true), (Role::Node, true), (Role::Tenant, false)] {
            let mut params =
                build_identity_params(&Peer::new(name.clone(), role), SystemTime::now() + VALIDITY).unwrap();
            params.subject_alt_names.extend(has_marker.then(|| SanType::DnsName(MARKER_NAME.try_into().unwrap())));
            assert!(!is_accepted(params.self_signed(&generate_key().unwrap()).unwrap().der(), true), "{role}");
        }
    }
}
