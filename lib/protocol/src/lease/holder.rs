//! Lease holders.

use serde::{Deserialize, Serialize};

use super::error::InvalidRequest;
use super::format::generate_random_id;

const MAX_NAME_LEN: usize = 63;

/// The name that groups the leases of one job or VM. It is unique within a tenant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub name: String,
    /// `None` selects the caller. An admin may name any tenant, and a node may name its own VMs.
    pub tenant: Option<String>,
    #[serde(skip)]
    is_generated: bool,
}

impl Holder {
    pub fn from_name(name: &str) -> Result<Self, InvalidRequest> {
        let holder = Self { name: name.into(), tenant: None, is_generated: false };
        holder.validate().map(|()| holder)
    }

    /// Creates a holder with a random name.
    pub fn random() -> Self {
        Self { name: format!("run-{}", generate_random_id()), tenant: None, is_generated: true }
    }

    pub fn with_tenant(self, tenant: &str) -> Result<Self, InvalidRequest> {
        let holder = Self { tenant: Some(tenant.into()), ..self };
        holder.validate().map(|()| holder)
    }

    /// Whether the name comes from [`Self::random`], and therefore cannot be in use.
    pub fn is_generated(&self) -> bool {
        self.is_generated
    }

    pub fn validate(&self) -> Result<(), InvalidRequest> {
        match self.tenant.iter().chain([&self.name]).find(|name| !is_valid_name(name)) {
            Some(name) => Err(InvalidRequest(format!(
                "invalid holder or tenant name \"{:.80}\"; use up to {MAX_NAME_LEN} letters, digits and `._-`",
                name.escape_debug().to_string()
            ))),
            None => Ok(()),
        }
    }
}

/// A valid name needs no escaping in a path, an environment variable or a log line.
fn is_valid_name(name: &str) -> bool {
    name.len() <= MAX_NAME_LEN
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_names_are_accepted() {
        Holder::from_name("slurm-12_3.0").unwrap();
        Holder::random().validate().unwrap();
    }

    #[test]
    fn unsafe_names_are_rejected() {
        for name in ["", "-x", "a b", "a,b", "a\n", "../a", "é", &"a".repeat(64)] {
            assert!(Holder::from_name(name).is_err(), "{name:?}");
        }
    }
}
