//! Polls a running QEMU and drives its shutdown.
//!
//! QEMU is configured to pause instead of exiting when its guest powers off, so that any later agent can read the
//! reason.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use outboard_appliance::paths::STATE_DIR;
use tokio::time::timeout;

use crate::guest::Guest;
use crate::qmp::Qmp;
use crate::store::space::{DiskSpace, SHUTDOWN_RESERVE_BYTES, STATE_RESERVE_BYTES};

/// The time from the first power button press until the guest is forced off.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(120);
/// The press is repeated because a guest that is still booting misses it.
pub const POWER_BUTTON_INTERVAL: Duration = Duration::from_secs(5);
/// The time that QEMU gets to flush its disks and exit before it is killed.
const QUIT_TIMEOUT: Duration = Duration::from_secs(15);
const QMP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DesiredPowerState {
    Running,
    ShutDown,
    ForceOff,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitReason {
    Requested,
    GuestPowerOff,
    Failure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObservedState {
    /// QEMU responds only after it has set up the guest's memory, which can take minutes.
    Unresponsive,
    Prelaunch,
    Running,
    DiskFull,
    Stopping,
}

impl ObservedState {
    pub fn poll_interval(self) -> Duration {
        Duration::from_millis(if matches!(self, Self::Running | Self::DiskFull) { 1000 } else { 200 })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Wait,
    Pause,
    Resume,
    PressButton,
    Quit(ExitReason),
    Kill,
}

/// The time elapsed since each stage of the shutdown, or `None` for a stage that has not been reached.
#[derive(Clone, Copy, Debug, Default)]
struct ShutdownTimers {
    since_request: Option<Duration>,
    since_button_press: Option<Duration>,
    since_quit: Option<Duration>,
}

/// Chooses the next action. `status` is a QMP `RunState`. A shutdown in progress continues even if `desired` returns to
/// `Running`.
fn choose_action(
    desired: DesiredPowerState,
    status: Option<&str>,
    timers: ShutdownTimers,
    is_space_low: bool,
) -> Action {
    let is_stopping = timers.since_request.is_some();
    match status {
        _ if timers.since_quit.is_some_and(|elapsed| elapsed >= QUIT_TIMEOUT) => Action::Kill,
        _ if desired == DesiredPowerState::ForceOff
            || timers.since_request.is_some_and(|elapsed| elapsed >= SHUTDOWN_TIMEOUT) =>
        {
            Action::Quit(ExitReason::Requested)
        }
        Some("shutdown" | "prelaunch" | "internal-error" | "guest-panicked") if is_stopping => {
            Action::Quit(ExitReason::Requested)
        }
        Some("shutdown") => Action::Quit(ExitReason::GuestPowerOff),
        Some("internal-error" | "guest-panicked") => Action::Quit(ExitReason::Failure),
        Some("running") if is_space_low => Action::Pause,
        _ if is_space_low => Action::Wait,
        Some("prelaunch" | "paused" | "io-error") => Action::Resume,
        Some(_) if is_stopping && timers.since_button_press.is_none_or(|elapsed| elapsed >= POWER_BUTTON_INTERVAL) => {
            Action::PressButton
        }
        _ => Action::Wait,
    }
}

pub struct QemuMonitor<'a> {
    guest: &'a Guest,
    qmp: Option<Qmp>,
    is_on_state_partition: bool,
    requested_at: Option<Instant>,
    pressed_at: Option<Instant>,
    quit_at: Option<Instant>,
    /// Why QEMU was told to quit.
    pub exit_reason: Option<ExitReason>,
}

impl<'a> QemuMonitor<'a> {
    pub fn new(guest: &'a Guest) -> Self {
        let is_on_state_partition = guest.read_record().is_some_and(|record| record.is_on_state_partition);
        let requested_at = guest.is_shutdown_requested().then(Instant::now);
        Self {
            guest,
            qmp: None,
            is_on_state_partition,
            requested_at,
            pressed_at: None,
            quit_at: None,
            exit_reason: None,
        }
    }

    /// Returns `None` on any failure. QEMU is then starting, exiting or hung, and the cgroup and the timers tell which.
    async fn execute(&mut self, command: &str) -> Option<serde_json::Value> {
        let (connection, socket) = (self.qmp.take(), self.guest.monitor_socket());
        let exchange = async {
            let mut qmp = match connection {
                Some(qmp) => qmp,
                None => Qmp::connect(&socket).await?,
            };
            qmp.execute(command).await.map(|response| (qmp, response))
        };
        let (qmp, response) = timeout(QMP_TIMEOUT, exchange).await.ok()?.ok()?;
        self.qmp = Some(qmp);
        Some(response)
    }

    /// Returns whether the guest must be paused to protect the state partition's reserve.
    fn is_space_low(&self) -> bool {
        let reserve = if self.requested_at.is_some() { SHUTDOWN_RESERVE_BYTES } else { STATE_RESERVE_BYTES };
        self.is_on_state_partition
            && DiskSpace::measure(STATE_DIR.as_ref()).is_ok_and(|space| space.free_bytes < reserve)
    }

    /// Queries QEMU's state once and takes the action that is due.
    pub async fn poll(&mut self, desired: DesiredPowerState) -> Result<ObservedState> {
        let name = &self.guest.name;
        self.guest.trim_log();
        if desired != DesiredPowerState::Running && self.requested_at.is_none() {
            self.requested_at = Some(Instant::now());
            self.guest
                .mark_shutdown_requested()
                .unwrap_or_else(|error| log::warn!("{name}: cannot record the shutdown request: {error}"));
        }
        let response = self.execute("query-status").await;
        let status = response.as_ref().and_then(|response| response["status"].as_str());
        let [since_request, since_button_press, since_quit] =
            [self.requested_at, self.pressed_at, self.quit_at].map(|instant| Some(instant?.elapsed()));
        let (timers, is_space_low) =
            (ShutdownTimers { since_request, since_button_press, since_quit }, self.is_space_low());
        match choose_action(desired, status, timers, is_space_low) {
            Action::Pause => {
                log::warn!("pausing {name}, because the state partition is almost full");
                self.execute("stop").await;
            }
            Action::Wait => {}
            Action::Resume => drop(self.execute("cont").await),
            Action::PressButton => {
                self.pressed_at = Some(Instant::now());
                self.execute("system_powerdown").await;
            }
            Action::Quit(exit_reason) => {
                if self.exit_reason.replace(exit_reason).is_none() {
                    self.quit_at = Some(Instant::now());
                    match (exit_reason, status) {
                        (_, Some("shutdown")) => log::info!("{name} has shut down"),
                        (ExitReason::Requested, _) => log::warn!("{name} did not shut down and is forced off"),
                        _ => log::warn!("{name} has stopped with a guest panic or an internal error of QEMU"),
                    }
                }
                self.guest.set_powered_off(exit_reason == ExitReason::GuestPowerOff)?;
                self.execute("quit").await;
            }
            Action::Kill => self.guest.kill().with_context(|| format!("cannot kill {name}'s QEMU"))?,
        }
        Ok(match status {
            _ if self.requested_at.or(self.quit_at).is_some() => ObservedState::Stopping,
            None => ObservedState::Unresponsive,
            Some(_) if is_space_low => ObservedState::DiskFull,
            Some("prelaunch") => ObservedState::Prelaunch,
            Some("io-error") => ObservedState::DiskFull,
            Some(_) => ObservedState::Running,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_timers(
        since_request: Option<u64>,
        since_button_press: Option<u64>,
        since_quit: Option<u64>,
    ) -> ShutdownTimers {
        let [since_request, since_button_press, since_quit] =
            [since_request, since_button_press, since_quit].map(|seconds| seconds.map(Duration::from_secs));
        ShutdownTimers { since_request, since_button_press, since_quit }
    }

    #[test]
    fn running_guest_actions() {
        for (status, action) in [
            (None, Action::Wait),
            (Some("prelaunch"), Action::Resume),
            (Some("running"), Action::Wait),
            (Some("io-error"), Action::Resume),
            (Some("shutdown"), Action::Quit(ExitReason::GuestPowerOff)),
            (Some("internal-error"), Action::Quit(ExitReason::Failure)),
        ] {
            assert_eq!(
                choose_action(DesiredPowerState::Running, status, ShutdownTimers::default(), false),
                action,
                "{status:?}"
            );
        }
    }

    #[test]
    fn low_space_keeps_guest_paused() {
        let choose = |status| choose_action(DesiredPowerState::Running, Some(status), ShutdownTimers::default(), true);
        assert_eq!(choose("running"), Action::Pause);
        assert_eq!(["prelaunch", "paused", "io-error"].map(choose), [Action::Wait; 3]);
        assert_eq!(choose("shutdown"), Action::Quit(ExitReason::GuestPowerOff));
    }

    #[test]
    fn shutdown_escalates_to_kill() {
        let quit_action = Action::Quit(ExitReason::Requested);
        for desired in [DesiredPowerState::ShutDown, DesiredPowerState::Running] {
            for (status, timers, action) in [
                (Some("running"), create_timers(Some(0), None, None), Action::PressButton),
                (Some("running"), create_timers(Some(1), Some(1), None), Action::Wait),
                (Some("running"), create_timers(Some(5), Some(5), None), Action::PressButton),
                (Some("prelaunch"), create_timers(Some(0), None, None), quit_action),
                (Some("shutdown"), create_timers(Some(9), Some(4), None), quit_action),
                (None, create_timers(Some(119), None, None), Action::Wait),
                (Some("running"), create_timers(Some(120), Some(1), None), quit_action),
                (None, create_timers(Some(135), None, Some(15)), Action::Kill),
            ] {
                assert_eq!(choose_action(desired, status, timers, false), action, "{status:?} {timers:?}");
            }
        }
        assert_eq!(
            choose_action(DesiredPowerState::ForceOff, Some("running"), create_timers(Some(0), None, None), false),
            quit_action
        );
    }
}
