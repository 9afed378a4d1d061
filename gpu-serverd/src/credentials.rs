//! Checks that a client's credentials are still valid. TLS verifies them only when a connection starts.

use outboard_config::ClusterFileWatcher;
use outboard_identity::Revocations;
use outboard_protocol::Response;
use serde::{Deserialize, Serialize};

use crate::refusal::refuse_not_permitted;

/// The certificate chain that a client presented.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Credentials {
    pub key_fingerprints: Vec<String>,
    /// The VM that the certificate was issued for.
    pub vm_name: Option<String>,
    /// The key is valid only for the leases that list it.
    #[serde(default)]
    pub is_lease_key: bool,
}

impl Credentials {
    /// Whether these come from a worker record of release 0.1.0.
    pub fn is_unknown(&self) -> bool {
        self.key_fingerprints.is_empty()
    }

    /// Returns the fingerprint of the key, if it is a lease key.
    pub fn get_lease_key(&self) -> Option<&String> {
        self.key_fingerprints.first().filter(|_| self.is_lease_key)
    }
}

pub struct CredentialValidator {
    pub config: ClusterFileWatcher,
    pub revocations: Revocations,
}

impl CredentialValidator {
    pub fn validate(&self, credentials: &Credentials) -> Response<()> {
        if self.revocations.is_any_revoked(&credentials.key_fingerprints) {
            return Err(refuse_not_permitted("the client's key is revoked; use a new identity"));
        }
        match &credentials.vm_name {
            Some(name) if self.config.current().config.find_vm(name).is_none() => Err(refuse_not_permitted(format!(
                "the client's key is for the VM {name}, which is not in the server's cluster file"
            ))),
            _ => Ok(()),
        }
    }
}
