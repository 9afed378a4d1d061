//! Identities and roles, as X.509 certificates under one root per cluster.
//!
//! A certificate's first DNS name is `NAME.ROLE.outboard.internal`. With the role in that name, standard name
//! constraints can restrict the netboot signer to node certificates, and a standard verifier can require a node.

mod authority;
mod bundle;
mod certificate;
mod error;
mod identity;
mod lease_key;
mod peer;
mod revocation;
mod signature;
mod tls;

pub use authority::Authority;
pub use certificate::{Certificate, VALIDITY};
pub use error::Error;
pub use identity::Identity;
pub use lease_key::is_lease_key;
pub use peer::{Peer, Role};
pub use revocation::{REVOKED_KEYS_VARIABLE, Revocations, append_revoked_keys, compute_digest, get_peer_fingerprints};
pub use signature::{get_signer_certificate, get_signer_fingerprints};
pub use tls::{any_node_server_name, describe_io_error, describe_tls_error, node_server_name};
