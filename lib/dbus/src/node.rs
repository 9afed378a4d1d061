//! `org.outboard.Node1`: a node's health, logs, config and power.

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use zbus::object_server::SignalEmitter;
use zbus::{Type, fdo, interface};

use crate::service::{Reply, send_request};

pub const NAME: &str = "org.outboard.Node1";
pub const PATH: &str = "/org/outboard/Node1";

/// The values of the `ConfigState` property.
pub mod config_state {
    /// The node has no usable config.
    pub const NONE: &str = "none";
    /// The active config is committed.
    pub const GOOD: &str = "good";
    /// The active config is rolled back unless it is confirmed in time.
    pub const TRIAL: &str = "trial";
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub name: String,
    pub cluster: String,
    pub role: String,
    pub version: String,
    pub boot_id: String,
    pub health: String,
    /// The code and message of each problem.
    pub problems: Vec<(String, String)>,
    pub services: Vec<Service>,
    pub config_number: u64,
    pub config_state: String,
    pub config_sync_digest: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Service {
    pub name: String,
    pub state: String,
    /// 0 while it does not run.
    pub pid: i32,
    pub restarts: u32,
    /// The exit status of its previous run, if any.
    pub last_exit: String,
}

/// A cluster file with its sequence number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Revision {
    pub number: u64,
    pub text: String,
    /// An admin's signature of [`Self::signed_bytes`]. Without one, other nodes do not adopt this revision.
    pub signature: String,
}

impl Revision {
    pub fn signed_bytes(&self) -> Vec<u8> {
        format!("cluster file {}\n{}", self.number, self.text).into_bytes()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ActiveConfig {
    pub revision: Revision,
    pub on_trial: bool,
    /// The SHA-256 digests of the files that this node ran before it.
    pub previous_digests: Vec<String>,
}

impl From<(Revision, bool, Vec<String>)> for ActiveConfig {
    fn from((revision, on_trial, earlier): (Revision, bool, Vec<String>)) -> Self {
        Self { revision, on_trial, previous_digests: earlier }
    }
}

/// A revision that a node has committed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct HistoryEntry {
    pub revision: Revision,
    /// When the node committed it, in seconds since 1970.
    pub time: u64,
}

/// A signed revision that proves to other nodes that an admin revoked the keys which it lists.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct RevocationRecord {
    pub revision: Revision,
    /// Whether a node has committed the revision. If not, only its revocations may be adopted.
    pub is_committed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct LogEntry {
    /// Increases with each entry of a boot, starting at 1.
    pub cursor: u64,
    /// Microseconds since 1970.
    pub time: i64,
    /// As in syslog: 0 is an emergency and 7 is for debugging.
    pub level: u8,
    /// `kernel`, or a service's name.
    pub source: String,
    pub text: String,
}

#[derive(Clone, Debug, Default)]
pub struct LogQuery {
    pub previous_boot: bool,
    pub source: String,
    pub after: u64,
    pub limit: u32,
}

/// A method call for the daemon to handle.
#[derive(Debug)]
pub enum Request {
    GetConfig(Reply<ActiveConfig>),
    GetConfigHistory(Reply<Vec<HistoryEntry>>),
    GetRevocations(Reply<(Vec<String>, Vec<RevocationRecord>)>),
    ApplyConfig(Revision, Reply<Vec<String>>),
    ConfirmConfig(u64, Reply<()>),
    GetLogs(LogQuery, Reply<Vec<LogEntry>>),
    RestartService(String, Reply<()>),
    RenewCertificate(String, Reply<()>),
    ReplaceIdentity(String, Reply<()>),
    ReplaceRoot { key_file: String, endorsement: String, reply: Reply<()> },
    Wipe { power_off: bool, reply: Reply<()> },
    Reboot(Reply<()>),
    PowerOff(Reply<()>),
}

#[derive(Clone)]
pub struct Node {
    pub status: watch::Receiver<Status>,
    pub requests: mpsc::Sender<Request>,
}

impl Node {
    async fn call_daemon<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> fdo::Result<T> {
        send_request("noded", &self.requests, request).await
    }

    /// Emits `PropertiesChanged` for each property that differs from `old`.
    pub async fn emit_property_changes(&self, old: &Status, emitter: &SignalEmitter<'_>) -> zbus::Result<()> {
        let new = self.status.borrow().clone();
        macro_rules! emit_if_changed {
            ($($field:ident => $emit:ident),+) => {$(
                if new.$field != old.$field {
                    self.$emit(emitter).await?;
                }
            )+};
        }
        emit_if_changed!(name => name_changed, cluster => cluster_changed, role => role_changed, health => health_changed);
        emit_if_changed!(problems => problems_changed, problems => coded_problems_changed, services => services_changed);
        emit_if_changed!(config_number => config_number_changed, config_state => config_state_changed);
        Ok(())
    }
}

#[interface(
    name = "org.outboard.Node1",
    proxy(default_service = "org.outboard.Node1", default_path = "/org/outboard/Node1")
)]
impl Node {
    /// The active config: its number, text and signature, whether it is on trial, and the digests of previous ones.
    #[zbus(out_args("revision", "on_trial", "earlier"))]
    pub async fn get_config(&self) -> fdo::Result<(Revision, bool, Vec<String>)> {
        let ActiveConfig { revision, on_trial, previous_digests: earlier } =
            self.call_daemon(Request::GetConfig).await?;
        Ok((revision, on_trial, earlier))
    }

    /// The most recent configs that the node has committed, oldest first, each with the time of its commit.
    pub async fn get_config_history(&self) -> fdo::Result<Vec<HistoryEntry>> {
        self.call_daemon(Request::GetConfigHistory).await
    }

    /// The fingerprints of all keys that the node knows to be revoked, and the signed configs that revoked them.
    #[zbus(out_args("keys", "records"))]
    pub async fn get_revocations(&self) -> fdo::Result<(Vec<String>, Vec<RevocationRecord>)> {
        self.call_daemon(Request::GetRevocations).await
    }

    /// Puts a config on trial, and returns its changes that need a new image. The number must be above ConfigNumber.
    /// The signature may be empty. The config's revocations are permanent, even if it is rolled back.
    pub async fn apply_config(&self, number: u64, text: String, signature: String) -> fdo::Result<Vec<String>> {
        self.call_daemon(|reply| Request::ApplyConfig(Revision { number, text, signature }, reply)).await
    }

    /// Commits the config on trial. Call it only once GetConfig has returned that config over the changed network.
    /// For a config that is committed already, it clears the report of a rollback or of an unusable file on the boot partition.
    pub async fn confirm_config(&self, number: u64) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::ConfirmConfig(number, reply)).await
    }

    /// The last `limit` log entries after the cursor `after`, from `source` unless that is empty.
    pub async fn get_logs(
        &self,
        previous_boot: bool,
        source: String,
        after: u64,
        limit: u32,
    ) -> fdo::Result<Vec<LogEntry>> {
        self.call_daemon(|reply| Request::GetLogs(LogQuery { previous_boot, source, after, limit }, reply)).await
    }

    /// Stops a service and starts it again.
    pub async fn restart_service(&self, name: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::RestartService(name, reply)).await
    }

    /// Installs a newer certificate for the node's key, with its chain, as PEM.
    pub async fn renew_certificate(&self, chain: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::RenewCertificate(chain, reply)).await
    }

    /// Renames the node, by replacing its key file. The committed config must have the new name and not the old one.
    /// `noded` and the services then restart.
    pub async fn replace_identity(&self, key_file: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::ReplaceIdentity(key_file, reply)).await
    }

    /// Replaces the node's key file with one under a new root, which the current root has endorsed, and reboots.
    pub async fn replace_root(&self, key_file: String, endorsement: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::ReplaceRoot { key_file, endorsement, reply }).await
    }

    /// Stops every service, erases the boot disk with the node's key and any VM disks on it, and reboots or powers off.
    pub async fn wipe(&self, power_off: bool) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Wipe { power_off, reply }).await
    }

    /// Stops every service and restarts the machine.
    pub async fn reboot(&self) -> fdo::Result<()> {
        self.call_daemon(Request::Reboot).await
    }

    /// Stops every service and turns the machine off.
    pub async fn power_off(&self) -> fdo::Result<()> {
        self.call_daemon(Request::PowerOff).await
    }

    /// The config with this number was "applied", "confirmed" or "rolled-back".
    #[zbus(signal)]
    pub async fn config_changed(emitter: &SignalEmitter<'_>, number: u64, event: &str) -> zbus::Result<()>;

    #[zbus(property)]
    pub fn name(&self) -> String {
        self.status.borrow().name.clone()
    }

    #[zbus(property)]
    pub fn cluster(&self) -> String {
        self.status.borrow().cluster.clone()
    }

    #[zbus(property)]
    pub fn role(&self) -> String {
        self.status.borrow().role.clone()
    }

    /// The image's version.
    #[zbus(property(emits_changed_signal = "const"))]
    pub fn version(&self) -> String {
        self.status.borrow().version.clone()
    }

    /// Differs after every boot.
    #[zbus(property(emits_changed_signal = "const"))]
    pub fn boot_id(&self) -> String {
        self.status.borrow().boot_id.clone()
    }

    /// The node's clock, in seconds since 1970.
    #[zbus(property(emits_changed_signal = "false"))]
    pub fn time(&self) -> u64 {
        std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
    }

    /// "starting", "ok", or "degraded" while there are Problems.
    #[zbus(property)]
    pub fn health(&self) -> String {
        self.status.borrow().health.clone()
    }

    #[zbus(property)]
    pub fn problems(&self) -> Vec<String> {
        self.status.borrow().problems.iter().map(|(_, message)| message.clone()).collect()
    }

    /// Each of Problems with a code for its subsystem, such as "network". Codes are stable across releases.
    #[zbus(property)]
    pub fn coded_problems(&self) -> Vec<(String, String)> {
        self.status.borrow().problems.clone()
    }

    /// Each service: name, state, process id, restarts, and last exit status.
    #[zbus(property)]
    pub fn services(&self) -> Vec<Service> {
        self.status.borrow().services.clone()
    }

    /// The number of the active config.
    #[zbus(property)]
    pub fn config_number(&self) -> u64 {
        self.status.borrow().config_number
    }

    /// Equal on two nodes if they have the same committed config and revocation records.
    #[zbus(property(emits_changed_signal = "false"))]
    pub fn config_sync_digest(&self) -> String {
        self.status.borrow().config_sync_digest.clone()
    }

    /// "none", "good" or "trial".
    #[zbus(property)]
    pub fn config_state(&self) -> String {
        self.status.borrow().config_state.clone()
    }
}
