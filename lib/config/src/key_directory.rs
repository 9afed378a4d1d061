//! The `keys` directory beside a cluster file.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use outboard_common::fs::{MODE_PUBLIC, write_if_changed};
use outboard_identity::{Authority, Certificate, Error, Identity, Peer, Role, VALIDITY};
use outboard_types::Name;

pub(crate) const REVOKED_KEYS_FILE: &str = "revoked.txt";

/// The paths in a `keys` directory. Each machine needs only the files that it uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyDirectory(pub(crate) PathBuf);

impl KeyDirectory {
    pub fn in_cluster_dir(dir: &Path) -> Self {
        Self(dir.join("keys"))
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    /// The cluster's root key, which only the operator has.
    pub fn authority_path(&self) -> PathBuf {
        self.0.join("authority.pem")
    }

    /// The cluster's root certificate, which is public.
    pub fn root_certificate_path(&self) -> PathBuf {
        self.0.join("root.crt")
    }

    /// The key that can issue only node certificates.
    pub fn signer_path(&self) -> PathBuf {
        self.0.join("signer.pem")
    }

    pub fn admin_path(&self) -> PathBuf {
        self.0.join("admin.pem")
    }

    pub fn reader_path(&self) -> PathBuf {
        self.0.join("reader.pem")
    }

    pub fn tenant_path(&self) -> PathBuf {
        self.0.join("tenant.pem")
    }

    /// The identity of the tenant `name`.
    pub fn named_tenant_path(&self, name: &Name) -> PathBuf {
        self.0.join(format!("tenant-{name}.pem"))
    }

    /// The identity of the VM `name`.
    pub fn vm_path(&self, name: &Name) -> PathBuf {
        self.vms_dir().join(format!("{name}.pem"))
    }

    pub(crate) fn vms_dir(&self) -> PathBuf {
        self.0.join("vms")
    }

    pub(crate) fn records_dir(&self) -> PathBuf {
        self.0.join("issued")
    }

    /// The directory of the nodes' identities.
    pub fn nodes_dir(&self) -> PathBuf {
        self.0.join("nodes")
    }

    pub fn node_path(&self, name: &Name) -> PathBuf {
        self.nodes_dir().join(format!("{name}.pem"))
    }

    /// Revoked keys in addition to those in the cluster file. `noded` writes this file for the node's other services.
    pub fn revoked_keys_path(&self) -> PathBuf {
        self.0.join(REVOKED_KEYS_FILE)
    }

    /// Returns the paths of all key files, sorted.
    pub fn list_key_files(&self) -> Vec<PathBuf> {
        list_files(&[self.0.clone(), self.nodes_dir(), self.vms_dir()], "pem")
    }

    /// Returns the paths of the certificates that [`record_certificate`](Self::record_certificate) stored, sorted.
    pub fn list_recorded_certificates(&self) -> Vec<PathBuf> {
        list_files(&[self.records_dir()], "crt")
    }

    /// Stores a copy of `certificate`, so that its key can be listed and revoked once the key file is elsewhere.
    pub fn record_certificate(&self, certificate: &Certificate) -> Result<(), Error> {
        let path = self.records_dir().join(format!("{}.crt", certificate.fingerprint));
        // The netboot server runs as root, and the directory's owner must be able to add records afterwards.
        if let (Ok(()), Ok(owner)) = (fs::create_dir(self.records_dir()), self.0.metadata()) {
            let _ = chown(self.records_dir(), Some(owner.uid()), Some(owner.gid()));
        }
        write_if_changed(&path, certificate.to_pem(), MODE_PUBLIC).map_err(|source| Error::Write { path, source })
    }

    /// Issues an identity for `holder` with the root key, writes it to the new file `path`, and records it.
    pub fn issue_identity(&self, holder: &Peer, expiry: SystemTime, path: &Path) -> Result<Identity, Error> {
        let identity = Authority::load(&self.authority_path())?.issue_for(holder, expiry)?;
        identity.save(path)?;
        // A key that is not on record must not exist.
        self.record_certificate(&identity.certificate()?).inspect_err(|_| drop(fs::remove_file(path)))?;
        Ok(identity)
    }
}

pub(crate) fn list_files(directories: &[PathBuf], extension: &str) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        directories.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension() == Some(extension.as_ref()));
    paths.sort();
    paths
}

/// Loads `node`'s identity from `keys`, or issues it there if the file does not exist.
pub fn load_or_issue_node_identity(keys: &KeyDirectory, node: &Name) -> Result<Identity, Error> {
    let path = keys.node_path(node);
    if path.exists() {
        return Identity::load(&path);
    }
    keys.issue_identity(&Peer::new(node.clone(), Role::Node), SystemTime::now() + VALIDITY, &path)
}
