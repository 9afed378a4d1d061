//! Issuing certificates.

use std::path::Path;
use std::time::{Duration, SystemTime};

use outboard_types::Name;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, NameConstraints, PublicKeyData, SubjectPublicKeyInfo,
};
use rustls::pki_types::CertificateDer;

use crate::bundle::{self, Bundle};
use crate::certificate::{Certificate, VALIDITY};
use crate::error::Error;
use crate::identity::Identity;
use crate::peer::{Peer, Role, VM_MARKER_NAME};

const AUTHORITY_VALIDITY: Duration = VALIDITY.saturating_mul(5);

/// A key that signs certificates: the cluster's root, or an intermediate that can certify only nodes.
pub struct Authority {
    pub(crate) bundle: Bundle,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Generates the root of a new cluster.
    pub fn generate(cluster: &Name) -> Result<Self, Error> {
        let key = generate_key()?;
        // Two clusters with the same name must have different issuer names.
        let id = hex::encode(&key.public_key_raw()[1..9]);
        let mut params = build_authority_params(&format!("Outboard root {id}"), 1);
        params.distinguished_name.push(DnType::OrganizationName, cluster.as_str());
        let chain = vec![params.self_signed(&key)?.into()];
        Self::new(Bundle { key: key.serialize_der().into(), chain })
    }

    fn new(bundle: Bundle) -> Result<Self, Error> {
        if Peer::from_certificate(&bundle.chain[0]).is_ok() {
            return Err(Error::Malformed("the file contains an identity, which cannot sign certificates"));
        }
        let issuer = Issuer::from_ca_cert_der(&bundle.chain[0], KeyPair::try_from(&bundle.key)?)?;
        Ok(Self { bundle, issuer })
    }

    pub fn from_pem(text: &str) -> Result<Self, Error> {
        Self::new(Bundle::from_pem(text)?)
    }

    pub fn load(path: &Path) -> Result<Self, Error> {
        bundle::load_file(path, Self::from_pem)
    }

    /// Writes a new file with mode 0600.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        bundle::create_private_file(path, &self.bundle.to_pem())
    }

    /// The cluster's root certificate, which is public.
    pub fn root_pem(&self) -> String {
        bundle::encode_certificates(std::slice::from_ref(self.bundle.root()))
    }

    /// Issues an intermediate whose certificates are accepted only if they name a node.
    pub fn issue_node_signer(&self) -> Result<Self, Error> {
        let key = generate_key()?;
        let mut params = build_authority_params("Outboard node signer", 0);
        let permitted_subtrees = vec![GeneralSubtree::DnsName(Role::Node.domain())];
        params.name_constraints = Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
        Self::new(Bundle { chain: self.sign(&params, &key)?, key: key.serialize_der().into() })
    }

    /// Generates a key and its certificate, valid for [`VALIDITY`].
    pub fn issue(&self, name: &Name, role: Role) -> Result<Identity, Error> {
        self.issue_until(name, role, SystemTime::now() + VALIDITY)
    }

    pub fn issue_until(&self, name: &Name, role: Role, expiry: SystemTime) -> Result<Identity, Error> {
        self.issue_for(&Peer::new(name.clone(), role), expiry)
    }

    /// Generates a key and a certificate for `holder`, valid until `expiry`.
    pub fn issue_for(&self, holder: &Peer, expiry: SystemTime) -> Result<Identity, Error> {
        self.check_can_issue(holder.role)?;
        let key = generate_key()?;
        let chain = self.sign(&build_identity_params(holder, expiry)?, &key)?;
        Identity::new(Bundle { key: key.serialize_der().into(), chain })
    }

    /// Certifies a key that a node generated, given as a DER SubjectPublicKeyInfo. Returns the chain as PEM.
    pub fn certify_node(&self, name: &Name, public_key: &[u8]) -> Result<String, Error> {
        self.certify(&Peer::new(name.clone(), Role::Node), public_key, SystemTime::now() + VALIDITY)
    }

    /// Certifies the same key and holder again. Returns the chain as PEM, for [`Identity::renewed`].
    ///
    /// `old` must have been issued by this authority. Otherwise a certificate from a stolen signer would outlive the
    /// signer's revocation.
    pub fn renew(&self, old: &Certificate, expiry: SystemTime) -> Result<String, Error> {
        if old.issuer != Certificate::parse(&self.bundle.chain[0])?.subject {
            return Err(Error::IssuerMismatch);
        }
        self.certify(old.holder.as_ref().ok_or(Error::MissingIdentity)?, &old.public_key, expiry)
    }

    fn check_can_issue(&self, role: Role) -> Result<(), Error> {
        if role == Role::Node || self.bundle.chain.len() == 1 {
            Ok(())
        } else {
            Err(Error::NodeSignerOnly(role.as_str()))
        }
    }

    fn certify(&self, holder: &Peer, public_key: &[u8], expiry: SystemTime) -> Result<String, Error> {
        self.check_can_issue(holder.role)?;
        let params = build_identity_params(holder, expiry)?;
        Ok(bundle::encode_certificates(&self.sign(&params, &SubjectPublicKeyInfo::from_der(public_key)?)?))
    }

    fn sign(
        &self,
        params: &CertificateParams,
        key: &impl PublicKeyData,
    ) -> Result<Vec<CertificateDer<'static>>, Error> {
        let certificate = params.signed_by(key, &self.issuer)?;
        Ok([certificate.into()].into_iter().chain(self.bundle.chain.iter().cloned()).collect())
    }
}

/// P-256 rather than rcgen's default of P-384, because every CUDA program starts with a handshake and it is faster.
pub(crate) fn generate_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn build_base_params(common_name: &str, expiry: SystemTime) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // A machine whose clock has been reset to 1970 must still accept its operator.
    params.not_before = SystemTime::UNIX_EPOCH.into();
    params.not_after = expiry.into();
    params.use_authority_key_identifier_extension = true;
    params
}

fn build_authority_params(common_name: &str, max_path_length: u8) -> CertificateParams {
    let mut params = build_base_params(common_name, SystemTime::now() + AUTHORITY_VALIDITY);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(max_path_length));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

pub(crate) fn build_identity_params(peer: &Peer, expiry: SystemTime) -> Result<CertificateParams, Error> {
    let mut params = build_base_params(peer.name.as_str(), expiry);
    let mut names = vec![peer.dns_name()];
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    if peer.role == Role::Node {
        names.push(Role::Node.domain());
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
    }
    if peer.is_vm {
        names.push(VM_MARKER_NAME.to_owned());
    }
    params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
    Ok(params)
}

#[cfg(test)]
mod tests {
    use rustls::pki_types::UnixTime;

    use super::*;

    #[test]
    fn node_signer_cannot_certify_other_roles() {
        let name: Name = "x".parse().unwrap();
        let root = Authority::generate(&name).unwrap();
        let (signer, node) = (root.issue_node_signer().unwrap(), root.issue(&name, Role::Node).unwrap());
        for role in Role::ALL {
            let params = build_identity_params(&Peer::new(name.clone(), role), SystemTime::now() + VALIDITY).unwrap();
            let chain = signer.sign(&params, &generate_key().unwrap()).unwrap();
            let result = node.client_verifier().unwrap().verify_client_cert(&chain[0], &chain[1..], UnixTime::now());
            assert_eq!(result.is_ok(), role == Role::Node, "{role}");
        }
    }

    #[test]
    fn root_renews_only_its_own_certificates() {
        let name: Name = "x".parse().unwrap();
        let root = Authority::generate(&name).unwrap();
        let renew = |issuer: &Authority| {
            root.renew(&issuer.issue(&name, Role::Node).unwrap().certificate().unwrap(), SystemTime::now() + VALIDITY)
        };
        assert!(renew(&root).is_ok());
        assert!(matches!(renew(&root.issue_node_signer().unwrap()), Err(Error::IssuerMismatch)));
    }
}
