//! The task that keeps one VM in the power state that the cluster file and the operator request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use outboard_config::Name;
use outboard_config::vm::Vm;
use outboard_dbus::vm::{DISK_FULL_DETAIL, VmStatus, state};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use crate::console::Console;
use crate::guest::{Guest, RunRecord};
use crate::host::{Host, HostConfig};
use crate::launch;
use crate::leases::{GpuClaim, RenewerHandle};
use crate::monitor::{DesiredPowerState, ExitReason, ObservedState, QemuMonitor};
use crate::util::run_blocking;

const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

pub struct Supervisor {
    pub name: Name,
    pub console: Console,
    host: Arc<Host>,
    guest: Guest,
    /// A later VM with the same name gets another supervisor, so that it inherits neither the guest nor its console.
    generation: Option<u32>,
    /// `None` until the store has been read or the operator has made a request.
    requested_state: watch::Sender<Option<DesiredPowerState>>,
    status: watch::Sender<VmStatus>,
    wakeup: Notify,
    /// Set by a restart request, and cleared when QEMU is next started.
    needs_restart: AtomicBool,
    finished: AtomicBool,
}

impl Supervisor {
    pub fn spawn(host: Arc<Host>, name: Name) -> Arc<Self> {
        let status = VmStatus { name: name.to_string(), state: state::STARTING.into(), ..VmStatus::default() };
        let guest = Guest { name: name.clone() };
        let configured_generation = host.config().find_vm(&name).map(|vm| vm.generation);
        let supervisor = Arc::new(Self {
            generation: guest.read_record().map(|record| record.generation).or(configured_generation),
            guest,
            name,
            console: Console::default(),
            host,
            requested_state: watch::Sender::default(),
            status: watch::Sender::new(status),
            wakeup: Notify::new(),
            needs_restart: AtomicBool::new(false),
            finished: AtomicBool::new(false),
        });
        tokio::spawn(supervisor.clone().run());
        supervisor
    }

    pub fn status(&self) -> VmStatus {
        self.status.borrow().clone()
    }

    /// Returns whether the VM has been removed from this host's config and has stopped.
    pub fn is_finished(&self) -> bool {
        self.finished.load(Ordering::Relaxed)
    }

    /// Returns whether the config has a later VM with this name.
    pub fn is_replaced(&self) -> bool {
        let config = self.host.config();
        config.find_vm(&self.name).is_some() && self.find_entry(&config).is_none()
    }

    pub fn is_running(&self) -> bool {
        self.guest.is_alive()
    }

    fn find_entry<'a>(&self, config: &'a HostConfig) -> Option<&'a Vm> {
        config.find_vm(&self.name).filter(|vm| Some(vm.generation) == self.generation)
    }

    pub fn wake(&self) {
        self.wakeup.notify_one();
    }

    /// Acts on `desired` immediately, and then stores it for the host's next boot.
    pub async fn set_power_state(&self, desired: DesiredPowerState) -> Result<()> {
        let should_run = desired == DesiredPowerState::Running;
        self.requested_state.send_replace(Some(desired));
        if should_run {
            self.guest.set_powered_off(false)?;
        }
        // Clears an earlier failure, which the caller would otherwise mistake for the result of this request.
        if !self.guest.is_alive() {
            self.publish_status(if should_run { state::STARTING } else { state::STOPPING }, "", &RunRecord::default());
        }
        self.wake();
        let directory = self.host.open_store().await?.locate_vm(&self.name)?;
        run_blocking(move || directory.set_stopped(!should_run)).await
    }

    /// Shuts the guest down if it is running, and starts it again.
    pub async fn restart(&self) -> Result<()> {
        self.needs_restart.store(true, Ordering::Relaxed);
        // Otherwise the caller could mistake the current run for the new one.
        self.publish_status(state::STOPPING, "", &self.guest.read_record().unwrap_or_default());
        self.set_power_state(DesiredPowerState::Running).await
    }

    fn publish_status(&self, state: &str, detail: &str, record: &RunRecord) {
        let status = VmStatus {
            name: self.name.to_string(),
            state: state.to_owned(),
            // The detail can contain QEMU's output, and D-Bus strings must not contain NUL.
            detail: detail.replace(char::is_control, " "),
            vf_pci_address: record.vf_pci_address.clone(),
            fabric_address: record.fabric_address.clone(),
        };
        if self.status.send_replace(status.clone()) != status {
            self.host.status_changed.notify_one();
        }
    }

    async fn run(self: Arc<Self>) {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(MIN_RETRY_DELAY)
            .with_max_delay(MAX_RETRY_DELAY)
            .without_max_times();
        let (mut delays, mut logged_error) = (backoff.build(), String::new());
        loop {
            let started_at = Instant::now();
            let result = self.reconcile_once().await;
            if result.is_ok() || started_at.elapsed() > MAX_RETRY_DELAY {
                delays = backoff.build();
                logged_error.clear();
            }
            if self.is_finished() {
                return self.host.status_changed.notify_one();
            }
            if let Err(error) = result {
                let message = format!("{error:#}");
                self.publish_status(state::WAITING, &message, &RunRecord::default());
                if message != logged_error {
                    log::warn!("{}: {message}", self.name);
                }
                logged_error = message;
                let _ = timeout(delays.next().unwrap_or(MAX_RETRY_DELAY), self.wakeup.notified()).await;
            }
        }
    }

    /// Handles one run of QEMU, or one period during which the VM is stopped.
    async fn reconcile_once(&self) -> Result<()> {
        let disk_lock = self.host.lock_disk(&self.name).await;
        let config = self.host.config();
        let store = self.host.open_store().await;
        if let Some(directory) = store.as_ref().ok().and_then(|store| store.locate_vm(&self.name).ok()) {
            let is_stopped = directory.is_stopped();
            let stored = if is_stopped { DesiredPowerState::ShutDown } else { DesiredPowerState::Running };
            self.requested_state.send_modify(|requested| *requested = requested.or(Some(stored)));
        }
        if !self.guest.is_alive() {
            launch::clean_up(&config, &self.guest).await?;
            let Some(vm) = self.find_entry(&config) else {
                self.finished.store(true, Ordering::Relaxed);
                return self.guest.set_powered_off(false);
            };
            let should_run = self.desired_state() == DesiredPowerState::Running;
            if !should_run || self.guest.is_powered_off() {
                let detail = if should_run { "the guest turned itself off" } else { "" };
                self.publish_status(state::STOPPED, detail, &RunRecord::default());
                drop(disk_lock);
                self.wakeup.notified().await;
                return Ok(());
            }
            self.needs_restart.store(false, Ordering::Relaxed);
            self.publish_status(state::STARTING, "", &RunRecord::default());
            if let Err(error) = launch::start_vm(&self.host, &config, vm, store?).await {
                launch::clean_up(&config, &self.guest).await?;
                return Err(error);
            }
        }
        drop(disk_lock);
        let record = self.guest.read_record().unwrap_or_default();
        let renewer = record.gpus.clone().map(GpuClaim::spawn_renewer);
        let exit_reason = self.monitor_qemu(&record, renewer.as_ref()).await;
        if let Some(renewer) = renewer {
            renewer.stop().await;
        }
        let exit_reason = exit_reason?;
        let log_tail = self.guest.read_log_tail().map(|text| format!(": {text}")).unwrap_or_default();
        launch::clean_up(&self.host.config(), &self.guest).await?;
        match exit_reason {
            Some(ExitReason::Requested | ExitReason::GuestPowerOff) => Ok(()),
            Some(ExitReason::Failure) | None => bail!("QEMU exited unexpectedly and will be restarted{log_tail}"),
        }
    }

    fn desired_state(&self) -> DesiredPowerState {
        match self.requested_state.borrow().unwrap_or(DesiredPowerState::Running) {
            DesiredPowerState::Running if self.find_entry(&self.host.config()).is_none() => DesiredPowerState::ShutDown,
            requested => requested,
        }
    }

    /// Publishes the VM's status until QEMU exits. Returns `None` if QEMU exited without being told to.
    async fn monitor_qemu(&self, record: &RunRecord, renewer: Option<&RenewerHandle>) -> Result<Option<ExitReason>> {
        // Attached before the guest is resumed, so that its first output is captured.
        let _reader = self.console.attach(&self.guest.console_socket()).await;
        let mut monitor = QemuMonitor::new(&self.guest);
        let mut has_run = false;
        while self.guest.is_alive() {
            let is_restarting = || self.needs_restart.load(Ordering::Relaxed);
            let desired = match self.desired_state() {
                DesiredPowerState::Running if is_restarting() => DesiredPowerState::ShutDown,
                desired => desired,
            };
            let observed = monitor.poll(desired).await?;
            let config = self.host.config();
            let has_changed =
                config.find_vm(&self.name).is_some_and(|vm| RunRecord::summarize_config(vm) != record.config_summary);
            let lease_error = renewer.map(RenewerHandle::last_error).unwrap_or_default();
            let (state, detail) = match observed {
                _ if is_restarting() => (state::STOPPING, ""),
                ObservedState::Stopping => (state::STOPPING, ""),
                ObservedState::Unresponsive | ObservedState::Prelaunch if !has_run => (state::STARTING, ""),
                ObservedState::Unresponsive | ObservedState::Prelaunch => (state::RUNNING, "QEMU does not respond"),
                ObservedState::DiskFull => (state::RUNNING, DISK_FULL_DETAIL),
                ObservedState::Running if !lease_error.is_empty() => (state::RUNNING, lease_error.as_str()),
                ObservedState::Running if has_changed => {
                    (state::RUNNING, "the VM's entry has changed; `outboard vm restart` applies the change")
                }
                ObservedState::Running => (state::RUNNING, record.warning.as_str()),
            };
            if state == state::RUNNING && !has_run {
                log::info!("{} is running", self.name);
                has_run = true;
            }
            self.publish_status(state, detail, record);
            let _ = timeout(observed.poll_interval(), self.wakeup.notified()).await;
        }
        log::info!("{} has stopped", self.name);
        Ok(monitor.exit_reason)
    }
}
