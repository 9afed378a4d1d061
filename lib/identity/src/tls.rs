//! TLS parameters, server names and error descriptions.

use std::io;
use std::sync::Arc;

use outboard_types::Name;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, cipher_suite, kx_group};
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, CertificateError};

use crate::peer::{Peer, Role};

pub(crate) fn create_crypto_provider() -> Arc<CryptoProvider> {
    // Bulk copies are bound by the cipher, and AES-128 has four rounds fewer than the default first choice.
    let cipher_suites = vec![
        cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher_suite::TLS13_AES_256_GCM_SHA384,
        cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
    ];
    // With the default list a client also generates a P-384 key, which no node selects.
    // The last two are for metrics scrapers.
    let kx_groups = vec![kx_group::X25519MLKEM768, kx_group::X25519, kx_group::SECP256R1];
    Arc::new(CryptoProvider { cipher_suites, kx_groups, ..aws_lc_rs::default_provider() })
}

/// The server name that matches every node's certificate.
pub fn any_node_server_name() -> ServerName<'static> {
    Role::Node.domain().try_into().expect("a constant DNS name")
}

/// The server name that matches only `node`'s certificate.
pub fn node_server_name(node: &Name) -> ServerName<'static> {
    Peer::new(node.clone(), Role::Node).dns_name().try_into().expect("a Name is a DNS label")
}

/// Returns one line with the cause of a TLS failure and its remedy.
pub fn describe_tls_error(error: &rustls::Error) -> String {
    use AlertDescription as Alert;
    use CertificateError as Cert;
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage, NoCertificatesPresented};
    match error {
        InvalidCertificate(Cert::UnknownIssuer | Cert::BadSignature) | AlertReceived(Alert::UnknownCA) => {
            "the two ends hold certificates of different clusters; give both keys from the same `outboard init` or root rotation"
        }
        InvalidCertificate(Cert::Expired | Cert::ExpiredContext { .. }) => {
            "the peer's certificate has expired; check this machine's clock, or issue the peer a new identity"
        }
        AlertReceived(Alert::CertificateExpired) => {
            "the peer reports that this identity has expired; check the peer's clock, or issue a new identity"
        }
        InvalidCertificate(Cert::Revoked) => "the peer's key is revoked in the cluster file; issue it a new identity",
        AlertReceived(Alert::CertificateRevoked) => "this identity's key is revoked; ask the operator for a new one",
        InvalidCertificate(Cert::NotValidForName | Cert::NotValidForNameContext { .. }) => {
            "another node answers at this address; check the addresses in the cluster file"
        }
        InvalidCertificate(Cert::InvalidPurpose | Cert::InvalidPurposeContext { .. }) => {
            "the peer's certificate is not a node's; give the server its file from keys/nodes"
        }
        InvalidCertificate(Cert::ApplicationVerificationFailure) | AlertReceived(Alert::AccessDenied) => {
            "the client's key is valid only for a lease that this server does not have; the lease may have ended"
        }
        NoCertificatesPresented | AlertReceived(Alert::CertificateRequired) => {
            "the client presented no certificate; it needs an identity from the cluster's keys directory"
        }
        InvalidMessage(_) => "the peer does not use Outboard's TLS protocol; check the address and port",
        other => return format!("TLS failed: {other}"),
    }
    .to_owned()
}

/// [`explain`] for an error from a TLS stream, which may also be an ordinary I/O error.
pub fn describe_io_error(error: &io::Error) -> String {
    if error.kind() == io::ErrorKind::UnexpectedEof {
        return "the peer closed the connection".to_owned();
    }
    error.get_ref().and_then(|inner| inner.downcast_ref()).map_or_else(|| error.to_string(), describe_tls_error)
}
