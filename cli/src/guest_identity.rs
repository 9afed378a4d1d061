//! The identities that are sent to guests, where every user of the guest can read them.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use outboard_config::{ClusterFile, Name};
use outboard_identity::{Certificate, Identity, Peer, Role, VALIDITY};

/// Loads the identity of the VM `name`, or issues it. The result is never the key of a tenant that has the same name.
pub fn load_or_issue_vm_identity(file: &ClusterFile, name: &Name) -> Result<Identity> {
    let (keys, holder) = (file.keys(), Peer::for_vm(name.clone()));
    // `outboard key tenant NAME` writes this file, for a VM as for a person.
    let tenant_path = keys.named_tenant_path(name);
    let is_vm_key =
        Certificate::load(&tenant_path).is_ok_and(|certificate| certificate.holder.as_ref() == Some(&holder));
    load_or_issue_identity(file, &holder, &if is_vm_key { tenant_path } else { keys.vm_path(name) })
}

/// Loads or issues the identity for a guest named `name`: the VM's if the cluster has that VM, or else the tenant's.
pub fn load_or_issue_guest_identity(file: &ClusterFile, name: &Name) -> Result<Identity> {
    if file.config.find_vm(name.as_str()).is_some() {
        return load_or_issue_vm_identity(file, name);
    }
    load_or_issue_identity(file, &Peer::new(name.clone(), Role::Tenant), &file.keys().named_tenant_path(name))
}

fn load_or_issue_identity(file: &ClusterFile, holder: &Peer, path: &Path) -> Result<Identity> {
    let (name, shown_path) = (&holder.name, path.display());
    if !path.exists() {
        return file.keys().issue_identity(holder, SystemTime::now() + VALIDITY, path).with_context(|| {
            format!(
                "{shown_path} is missing; write it with `outboard key tenant {name} --out FILE` beside the root key"
            )
        });
    }
    let identity = Identity::load(path)?;
    let (actual_holder, certificate) = (identity.peer(), identity.certificate()?);
    ensure!(actual_holder == holder, "{shown_path} belongs to {actual_holder}, so {holder} must not have it");
    ensure!(!certificate.remaining_validity().is_zero(), "{shown_path} has expired; remove it to issue a new key");
    ensure!(!file.config.is_revoked(&certificate.fingerprint), "{shown_path} is revoked; remove it to issue a new key");
    Ok(identity)
}
