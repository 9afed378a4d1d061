//! The options that both components share.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use outboard_identity::{Identity, Role};
use outboard_lease::{Holder, Servers};
use outboard_types::Name;

pub const DRIVER_NAME: &str = "outboard.org";

#[derive(Clone, clap::Args)]
pub struct Settings {
    /// The GPU servers, as HOST:PORT
    #[arg(long, required = true, value_delimiter = ',', num_args = 1)]
    servers: Vec<String>,
    /// The directory that has a tenant's identity for each namespace, as NAMESPACE.pem
    #[arg(long, value_name = "DIR")]
    tenant_keys: PathBuf,
    /// The start of each holder name; it must differ between Kubernetes clusters that share GPU servers
    #[arg(long, value_name = "NAME", value_parser = parse_holder_prefix)]
    holder_prefix: Name,
}

const UID_LEN: usize = 36;

fn parse_holder_prefix(text: &str) -> Result<Name> {
    Holder::from_name(&format!("{text}.{}", "0".repeat(UID_LEN))).context("use a name of up to 26 characters")?;
    Ok(text.parse()?)
}

impl Settings {
    pub fn get_servers(&self, identity: &Identity) -> Result<Servers> {
        Ok(Servers { addresses: self.servers.clone(), tls: identity.client_config()? })
    }

    pub fn get_holder(&self, claim_uid: &str) -> Result<Holder> {
        Ok(Holder::from_name(&format!("{}.{claim_uid}", self.holder_prefix))?)
    }

    /// Returns `None` if `holder` does not belong to this Kubernetes cluster.
    pub fn parse_claim_uid<'a>(&self, holder: &'a str) -> Option<&'a str> {
        holder.strip_prefix(self.holder_prefix.as_str())?.strip_prefix('.').filter(|uid| uid.len() == UID_LEN)
    }

    /// Keys are read on every use, because Kubernetes updates the mounted secret in place.
    pub fn load_namespace_key(&self, namespace: &str) -> Result<Identity> {
        let path = self.tenant_keys.join(format!("{namespace}.pem"));
        ensure!(path.exists(), "the namespace {namespace} has no tenant; add {namespace}.pem to the tenants' secret");
        let identity = Identity::load(&path)?;
        let peer = identity.peer();
        ensure!(peer.role == Role::Tenant, "{namespace}.pem is the key of {peer}; use one from `outboard key tenant`");
        Ok(identity)
    }

    pub fn list_tenant_keys(&self) -> Vec<Identity> {
        let paths = fs::read_dir(&self.tenant_keys).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter_map(|path| Identity::load(&path).ok()).collect()
    }
}
