//! The set of supervisors: one for each VM that is configured on this host or still running on it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use outboard_config::Name;
use outboard_dbus::vm::VmStatus;
use tokio::time::{sleep, timeout};

use crate::host::Host;
use crate::store::{DiskImport, ImageUpload};
use crate::supervisor::Supervisor;
use crate::transfers::Transfers;

const REPLACEMENT_POLL_INTERVAL: Duration = Duration::from_millis(20);
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Agent {
    pub host: Arc<Host>,
    pub uploads: Transfers<ImageUpload>,
    pub imports: Transfers<DiskImport>,
    supervisors: Mutex<BTreeMap<Name, Arc<Supervisor>>>,
}

impl Agent {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, uploads: Transfers::default(), imports: Transfers::default(), supervisors: Mutex::default() }
    }

    fn lock_supervisors(&self) -> MutexGuard<'_, BTreeMap<Name, Arc<Supervisor>>> {
        self.supervisors.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get_supervisor(&self, vm_name: &str) -> Result<Arc<Supervisor>> {
        let supervisor = vm_name.parse().ok().and_then(|name: Name| self.lock_supervisors().get(&name).cloned());
        let node = self.host.config().node.name.clone();
        let supervisor = supervisor
            .with_context(|| format!("{node}'s config has no VM {vm_name:?}; run `outboard config apply`"))?;
        ensure!(!supervisor.is_replaced(), "an earlier VM named {vm_name} is still shutting down; try again later");
        Ok(supervisor)
    }

    /// Brings the store and the supervisors up to date with the config, which a request may follow immediately.
    pub async fn catch_up_with_config(&self) {
        // A request must still be able to free space if this fails, and `maintenance` reports the failure.
        let _ = self.host.record_config().await;
        let wait_for_replacements = async {
            while self
                .lock_supervisors()
                .values()
                .any(|supervisor| supervisor.is_replaced() && !supervisor.is_running())
            {
                sleep(REPLACEMENT_POLL_INTERVAL).await;
                self.update_supervisors(Vec::new());
            }
        };
        let _ = timeout(REPLACEMENT_TIMEOUT, wait_for_replacements).await;
    }

    pub fn list_statuses(&self) -> Vec<VmStatus> {
        self.lock_supervisors().values().map(|supervisor| supervisor.status()).collect()
    }

    /// Makes every supervisor retry immediately.
    pub fn wake_all(&self) {
        self.lock_supervisors().values().for_each(|supervisor| supervisor.wake());
    }

    /// Drops finished supervisors, and spawns one for each configured VM and each of `running` that has none.
    pub fn update_supervisors(&self, running: Vec<Name>) {
        let (config, mut supervisors) = (self.host.config(), self.lock_supervisors());
        supervisors.retain(|_, supervisor| !supervisor.is_finished());
        for name in config.vms().map(|vm| vm.name.clone()).chain(running) {
            supervisors.entry(name).or_insert_with_key(|name| Supervisor::spawn(self.host.clone(), name.clone()));
        }
    }
}
