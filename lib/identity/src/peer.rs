//! The name and role in a certificate.

use std::fmt;
use std::str::FromStr;

use outboard_types::Name;
use rustls::pki_types::CertificateDer;

use crate::error::Error;

const DOMAIN: &str = "outboard.internal";
/// An additional DNS name that marks the certificate of a VM.
pub(crate) const VM_MARKER_NAME: &str = "vm.outboard.internal";

/// The permissions of an identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Changes anything.
    Admin,
    /// Reads state and logs.
    Reader,
    /// A machine of the cluster, and the only role that may act as a server.
    Node,
    /// Uses GPUs.
    Tenant,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Admin, Self::Reader, Self::Node, Self::Tenant];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::Reader => "reader",
            Self::Node => "node",
            Self::Tenant => "tenant",
        }
    }

    /// The parent domain of all identities with this role.
    pub(crate) fn domain(self) -> String {
        format!("{self}.{DOMAIN}")
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Role {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let role = Self::ALL.into_iter().find(|role| role.as_str() == text);
        role.ok_or(Error::Malformed("the roles are admin, reader, node and tenant"))
    }
}

/// The holder of a certificate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub name: Name,
    pub role: Role,
    /// The certificate was issued for the VM `name`, and grants nothing unless the cluster file has that VM.
    pub is_vm: bool,
}

impl Peer {
    pub fn new(name: Name, role: Role) -> Self {
        Self { name, role, is_vm: false }
    }

    /// The tenant that the guest of the VM `name` authenticates as.
    pub fn for_vm(name: Name) -> Self {
        Self { name, role: Role::Tenant, is_vm: true }
    }

    /// Returns the remote end of a connection whose handshake is complete.
    pub fn from_connection(connection: &rustls::CommonState) -> Result<Self, Error> {
        Self::from_certificate(connection.peer_certificates().and_then(<[_]>::first).ok_or(Error::MissingIdentity)?)
    }

    /// Reads the name without verifying the certificate.
    pub(crate) fn from_certificate(certificate: &CertificateDer<'_>) -> Result<Self, Error> {
        let certificate = webpki::EndEntityCert::try_from(certificate).map_err(|_| Error::MissingIdentity)?;
        let is_vm = certificate.valid_dns_names().any(|dns_name| dns_name == VM_MARKER_NAME);
        let parse = |dns_name: &str| {
            let (name, domain) = dns_name.split_once('.')?;
            let role = Role::ALL.into_iter().find(|role| role.domain() == domain)?;
            Some(Self { name: name.parse().ok()?, role, is_vm })
        };
        certificate.valid_dns_names().next().and_then(parse).ok_or(Error::MissingIdentity)
    }

    pub(crate) fn dns_name(&self) -> String {
        format!("{}.{}", self.name, self.role.domain())
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, if self.is_vm { "VM" } else { self.role.as_str() })
    }
}
