//! The state of the host that all of the agent's tasks share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use outboard_config::vm::Vm;
use outboard_config::{ClusterFile, Config, Name, Node};
use outboard_dbus::Remote;
use outboard_dbus::node::NodeProxy;
use outboard_dbus::zbus::Connection;
use tokio::sync::{Mutex as AsyncMutex, Notify, OwnedMutexGuard, watch};
use tokio::time::timeout;

use crate::store::{ConfigStatus, Store, StoreOpener};
use crate::util::run_blocking;

const NODED_TIMEOUT: Duration = Duration::from_secs(5);
/// Below the timeout of a D-Bus call.
const DISK_LOCK_TIMEOUT: Duration = Duration::from_secs(15);

/// The cluster config and this node's entry in it.
pub struct HostConfig {
    pub cluster: Config,
    /// The text from which `cluster` was parsed.
    pub text: String,
    pub node: Node,
    /// The node has been removed from the cluster file, and `node` is its last entry.
    pub is_removed: bool,
}

impl HostConfig {
    pub fn new(file: &ClusterFile, node_name: &Name) -> Result<Self> {
        let node = file.require_node(node_name.as_str())?.clone();
        Ok(Self { cluster: file.config.clone(), text: file.text.clone(), node, is_removed: false })
    }

    /// Returns the config that follows this one. A file that omits this node places no VM on it, which stops the guests.
    pub fn with_file(&self, file: &ClusterFile) -> Self {
        let entry = file.config.find_node(self.node.name.as_str());
        let (node, is_removed) = (entry.unwrap_or(&self.node).clone(), entry.is_none());
        Self { cluster: file.config.clone(), text: file.text.clone(), node, is_removed }
    }

    pub fn cluster_name(&self) -> &Name {
        &self.cluster.cluster.name
    }

    /// Iterates over the VMs that this node hosts.
    pub fn vms(&self) -> impl Iterator<Item = &Vm> {
        self.cluster.vms.iter().filter(|vm| vm.host == self.node.name)
    }

    pub fn find_vm(&self, name: &Name) -> Option<&Vm> {
        self.vms().find(|vm| vm.name == *name)
    }

    pub fn require_vm(&self, name: &str) -> Result<&Vm> {
        let vm = self.vms().find(|vm| vm.name.as_str() == name);
        vm.with_context(|| format!("{}'s config has no VM {name:?}; run `outboard config apply`", self.node.name))
    }
}

pub struct Host {
    config: watch::Sender<Arc<HostConfig>>,
    store_opener: Arc<StoreOpener>,
    disk_locks: Mutex<BTreeMap<Name, Arc<AsyncMutex<()>>>>,
    /// The last config that the store has recorded.
    recorded_config: AsyncMutex<Option<Arc<HostConfig>>>,
    pub bus: Connection,
    /// This node's key file.
    pub identity_path: PathBuf,
    /// Notified when the status of a VM changes.
    pub status_changed: Notify,
}

impl Host {
    pub fn new(config: HostConfig, bus: Connection, identity_path: PathBuf) -> Self {
        let config = watch::Sender::new(Arc::new(config));
        Self {
            config,
            store_opener: Arc::default(),
            disk_locks: Mutex::default(),
            recorded_config: AsyncMutex::default(),
            bus,
            identity_path,
            status_changed: Notify::new(),
        }
    }

    pub fn config(&self) -> Arc<HostConfig> {
        self.config.borrow().clone()
    }

    pub fn set_config(&self, config: HostConfig) {
        self.config.send_replace(Arc::new(config));
    }

    /// Asks `noded` for the number of `config`, and whether `config` is still on trial. VMs must start even while
    /// `noded` is unavailable, so the config then counts as confirmed, with an unknown number.
    pub async fn fetch_config_status(&self, config: &HostConfig) -> ConfigStatus {
        let query = async { Remote::create_proxy::<NodeProxy<'_>>(&self.bus).await.ok()?.get_config().await.ok() };
        match timeout(NODED_TIMEOUT, query).await.ok().flatten() {
            Some((revision, is_on_trial, _)) if revision.text == config.text => {
                ConfigStatus { number: Some(revision.number), is_provisional: is_on_trial }
            }
            // Another config is about to replace this one.
            Some(_) => ConfigStatus { number: None, is_provisional: true },
            None => ConfigStatus::default(),
        }
    }

    /// Records the current config in the store, unless it is recorded already or may still be rolled back.
    pub async fn record_config(&self) -> Result<()> {
        let mut recorded = self.recorded_config.lock().await;
        let config = self.config();
        // A node that is being renamed also lacks its entry for a moment, and must keep its disks attached.
        if config.is_removed || recorded.as_ref().is_some_and(|recorded| Arc::ptr_eq(recorded, &config)) {
            return Ok(());
        }
        let (store, status) = (self.open_store().await?, self.fetch_config_status(&config).await);
        if !status.is_provisional {
            let task_config = config.clone();
            run_blocking(move || store.record_config(&task_config.cluster.vms, &task_config.node.name, status.number))
                .await?;
            *recorded = Some(config);
        }
        Ok(())
    }

    /// Serializes the start of `vm` and the operations on its disk.
    pub async fn lock_disk(&self, vm: &Name) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.disk_locks.lock().unwrap_or_else(PoisonError::into_inner);
            locks.retain(|_, lock| Arc::strong_count(lock) > 1);
            locks.entry(vm.clone()).or_default().clone()
        };
        lock.lock_owned().await
    }

    /// Like [`Self::lock_disk`], but fails before a D-Bus caller would time out.
    pub async fn try_lock_disk(&self, vm: &Name) -> Result<OwnedMutexGuard<()>> {
        let guard = timeout(DISK_LOCK_TIMEOUT, self.lock_disk(vm)).await.ok();
        guard.with_context(|| format!("{vm} is starting, or another operation is using its disk; try again later"))
    }

    pub async fn open_store(&self) -> Result<Store> {
        let (opener, data_disk) = (self.store_opener.clone(), self.config().node.data_disk.clone());
        run_blocking(move || opener.open(data_disk.as_deref())).await
    }
}
