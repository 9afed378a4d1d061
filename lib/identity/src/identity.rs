//! An identity and its mutual TLS configurations: TLS 1.3 only, with no resumption.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::SystemTime;

use rustls::client::{ResolvesClientCert, Resumption, WebPkiServerVerifier};
use rustls::pki_types::UnixTime;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig, SignatureScheme};

use crate::bundle::{self, Bundle};
use crate::certificate::Certificate;
use crate::error::Error;
use crate::peer::{Peer, Role};
use crate::revocation::{REVOKED_KEY_PREFIX, RevocationVerifier, Revocations};
use crate::tls::create_crypto_provider;

const INVALID_ROOT: Error = Error::Malformed("the root certificate is invalid");

/// A private key, its certificate chain and the cluster's root.
pub struct Identity {
    peer: Peer,
    resolver: Arc<CredentialResolver>,
    roots: Arc<RootCertStore>,
    revocations: Revocations,
}

pub(crate) struct Credentials {
    pub bundle: Bundle,
    key: Arc<CertifiedKey>,
}

/// The current credentials. All of an identity's TLS configurations share them, so a renewal applies to all at once.
struct CredentialResolver(RwLock<Arc<Credentials>>);

impl CredentialResolver {
    fn get(&self) -> Arc<Credentials> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl fmt::Debug for CredentialResolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CredentialResolver").finish_non_exhaustive()
    }
}

impl ResolvesServerCert for CredentialResolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.get().key.clone())
    }
}

impl ResolvesClientCert for CredentialResolver {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.get().key.clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

impl Identity {
    pub(crate) fn new(bundle: Bundle) -> Result<Self, Error> {
        let peer = Peer::from_certificate(&bundle.chain[0])?;
        let presented = &bundle.chain[..bundle.chain.len() - 1];
        if presented.is_empty() {
            return Err(Error::Malformed("the certificate chain lacks the cluster's root certificate"));
        }
        let key = CertifiedKey::from_der(presented.to_vec(), bundle.key.clone_key().into(), &create_crypto_provider())
            .map_err(|_| Error::Malformed("the private key does not match the certificate"))?;
        let mut roots = RootCertStore::empty();
        roots.add(bundle.root().clone())?;
        let resolver = Arc::new(CredentialResolver(RwLock::new(Arc::new(Credentials { bundle, key: Arc::new(key) }))));
        Ok(Self { peer, resolver, roots: Arc::new(roots), revocations: Revocations::default() })
    }

    pub(crate) fn credentials(&self) -> Arc<Credentials> {
        self.resolver.get()
    }

    pub fn from_pem(text: &str) -> Result<Self, Error> {
        let identity = Self::new(Bundle::from_pem(text)?)?;
        identity
            .revocations
            .extend(text.lines().filter_map(|line| Some(line.strip_prefix(REVOKED_KEY_PREFIX)?.trim())));
        Ok(identity)
    }

    pub fn to_pem(&self) -> String {
        self.credentials().bundle.to_pem()
    }

    pub fn load(path: &Path) -> Result<Self, Error> {
        bundle::load_file(path, Self::from_pem)
    }

    /// Writes a new file with mode 0600.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        bundle::create_private_file(path, &self.to_pem())
    }

    /// The holder of this identity's certificate.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// When the certificate expires.
    pub fn expiry(&self) -> Result<SystemTime, Error> {
        Ok(self.certificate()?.expiry)
    }

    pub fn certificate(&self) -> Result<Certificate, Error> {
        Certificate::parse(&self.credentials().bundle.chain[0])
    }

    /// The keys that this identity rejects in handshakes and signatures. Initially, those that its key file lists.
    pub fn revocations(&self) -> &Revocations {
        &self.revocations
    }

    /// Returns the same key with the certificates in `chain`, which is PEM.
    pub fn with_renewed_chain(&self, chain: &str) -> Result<Self, Error> {
        let (key, chain) = (self.credentials().bundle.key.clone_key(), bundle::parse_certificates(chain)?);
        let new = Self::new(Bundle { key, chain })?;
        self.check_successor(&new)?;
        // Verified as of its expiry time, because this may run before the clock is set.
        let end = UnixTime::since_unix_epoch(new.expiry()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        let chain = &new.credentials().bundle.chain;
        self.client_verifier()?.verify_client_cert(&chain[0], &chain[1..], end)?;
        Ok(new)
    }

    /// Makes every later handshake of this identity present `successor`'s certificate.
    pub fn replace_with(&self, successor: &Self) -> Result<(), Error> {
        self.check_successor(successor)?;
        let credentials = successor.credentials();
        *self.resolver.0.write().unwrap_or_else(PoisonError::into_inner) = credentials;
        Ok(())
    }

    fn check_successor(&self, new: &Self) -> Result<(), Error> {
        let same_root = self.credentials().bundle.root() == new.credentials().bundle.root();
        if same_root && self.peer == new.peer { Ok(()) } else { Err(Error::IdentityMismatch) }
    }

    /// Presents this identity, and accepts only this cluster's nodes. Connect with [`server_name`] or
    /// [`node_server_name`], whatever the address.
    pub fn client_config(&self) -> Result<Arc<ClientConfig>, Error> {
        let verifier =
            WebPkiServerVerifier::builder_with_provider(self.roots.clone(), create_crypto_provider()).build();
        let verifier = RevocationVerifier(verifier.map_err(|_| INVALID_ROOT)?, self.revocations.clone());
        let mut config = ClientConfig::builder_with_provider(create_crypto_provider())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_cert_resolver(self.resolver.clone());
        config.resumption = Resumption::disabled();
        config.enable_sni = false;
        Ok(Arc::new(config))
    }

    /// Presents this node's identity, and requires a certificate of this cluster. [`Peer::of`] returns its role.
    pub fn server_config(&self) -> Result<Arc<ServerConfig>, Error> {
        self.build_server_config(self.client_verifier()?)
    }

    pub(crate) fn build_server_config(
        &self,
        verifier: Arc<dyn ClientCertVerifier>,
    ) -> Result<Arc<ServerConfig>, Error> {
        if self.peer.role != Role::Node {
            return Err(Error::Malformed("only a node's identity can serve; use a file from keys/nodes"));
        }
        let mut config = ServerConfig::builder_with_provider(create_crypto_provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(self.resolver.clone());
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }

    pub(crate) fn client_verifier(&self) -> Result<Arc<dyn ClientCertVerifier>, Error> {
        self.create_client_verifier(&self.revocations)
    }

    pub(crate) fn create_client_verifier(
        &self,
        revocations: &Revocations,
    ) -> Result<Arc<dyn ClientCertVerifier>, Error> {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(self.roots.clone(), create_crypto_provider()).build();
        Ok(Arc::new(RevocationVerifier(verifier.map_err(|_| INVALID_ROOT)?, revocations.clone())))
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").field("peer", &self.peer).finish_non_exhaustive()
    }
}
