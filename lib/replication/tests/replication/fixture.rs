//! A cluster's keys, and nodes whose disks are temporary directories.

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use outboard_dbus::node::Revision;
use outboard_identity::{Authority, Identity, Role};
use outboard_replication::{ConfigStore, PeerState, merge_peer_states};
use tempfile::TempDir;

pub const NODE_COUNT: usize = 5;

/// Returns a cluster file named `label`, in which node `nN` has the address 192.0.2.N.
pub fn build_text(label: &str) -> String {
    let build_node = |number| format!("[[node]]\nname = 'n{number}'\nrole = 'both'\naddress = '192.0.2.{number}'\n");
    format!("cluster.name = '{label}'\n{}", (1..=NODE_COUNT).map(build_node).collect::<String>())
}

pub fn get_fingerprint(identity: &Identity) -> String {
    identity.certificate().unwrap().fingerprint
}

pub fn format_revocation(identity: &Identity) -> String {
    format!("[[revoked]]\nkey = '{}'\n", get_fingerprint(identity))
}

pub fn sign_revision(signer: &Identity, number: u64, text: &str) -> Revision {
    let revision = Revision { number, text: text.to_owned(), signature: String::new() };
    Revision { signature: signer.sign(&revision.signed_bytes()).unwrap(), ..revision }
}

pub struct TestCluster {
    root: Authority,
    pub admin: Identity,
}

impl TestCluster {
    pub fn new() -> Self {
        let root = Authority::generate(&"lab".parse().unwrap()).unwrap();
        Self { admin: root.issue(&"admin".parse().unwrap(), Role::Admin).unwrap(), root }
    }

    pub fn issue_identity(&self, role: Role) -> Identity {
        self.root.issue(&"other".parse().unwrap(), role).unwrap()
    }

    /// Returns the file named `label`, signed by the admin.
    pub fn build_revision(&self, number: u64, label: &str) -> Revision {
        sign_revision(&self.admin, number, &build_text(label))
    }

    /// Boots node `nNUMBER` from a disk that has the file named "flashed".
    pub fn flash_node(&self, number: usize) -> TestNode {
        let identity = self.root.issue(&format!("n{number}").parse().unwrap(), Role::Node).unwrap();
        // A tmpfs makes the thousands of fsync calls free.
        let disk = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        fs::write(disk.path().join("cluster.toml"), build_text("flashed")).unwrap();
        TestNode { store: open_store(&disk, &identity), disk, identity }
    }
}

fn open_store(disk: &TempDir, identity: &Identity) -> ConfigStore {
    ConfigStore::open(&disk.path().join("cluster.toml"), disk.path(), Some(identity.peer().name.clone()))
}

pub struct TestNode {
    disk: TempDir,
    pub identity: Identity,
    pub store: ConfigStore,
}

impl TestNode {
    pub fn get_path(&self, file_name: &str) -> PathBuf {
        self.disk.path().join(file_name)
    }

    pub fn reboot(&mut self) {
        self.store = open_store(&self.disk, &self.identity);
    }

    pub fn reboot_with_file(&mut self, file_name: &str, contents: &str) {
        fs::write(self.get_path(file_name), contents).unwrap();
        self.reboot();
    }

    /// Returns the number and the cluster name of the active config.
    pub fn describe_active(&self) -> (u64, &str) {
        (self.store.number(), self.store.config().map_or("", |config| config.cluster.name.as_str()))
    }

    pub fn is_revoked(&self, identity: &Identity) -> bool {
        self.store.revoked_keys().contains(&get_fingerprint(identity))
    }

    pub fn start_trial(&mut self, revision: &Revision) -> anyhow::Result<()> {
        self.store.start_trial(revision.clone(), &self.identity, Instant::now())
    }

    pub fn confirm(&mut self, number: u64) -> anyhow::Result<()> {
        self.store.confirm(number, &self.identity)
    }

    pub fn expire_trial(&mut self) {
        self.store.expire_trial(self.store.trial_deadline().unwrap()).unwrap();
    }

    #[track_caller]
    pub fn commit(&mut self, revision: &Revision) {
        self.start_trial(revision).unwrap();
        self.confirm(revision.number).unwrap();
    }

    pub fn to_peer_state(&self) -> PeerState {
        PeerState { active: self.store.to_active_config(), revocation_records: self.store.revocation_records() }
    }

    /// Runs one round of anti-entropy, and commits the revision that it selects.
    #[track_caller]
    pub fn sync_from(&mut self, peers: &[PeerState]) {
        if let Some(revision) = merge_peer_states(&mut self.store, &self.identity, peers) {
            self.commit(&revision);
        }
    }
}
