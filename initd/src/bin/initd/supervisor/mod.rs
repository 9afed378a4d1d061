//! Decides when each service starts and stops. It makes no system call and reads no clock, so it is tested without
//! either.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use nix::unistd::Pid;
use outboard_appliance::{
    control::{ServiceStatus, State},
    services::Service,
};

const INITIAL_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// The failure count of a service is reset once it has been ready for this long.
const FAILURE_RESET_INTERVAL: Duration = Duration::from_secs(30);
/// From SIGTERM to SIGKILL, and from SIGKILL to abandoning a process that is blocked in a driver.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BOOT_ATTEMPTS: u32 = 5;
/// A start or watchdog timeout is extended in steps of this length while the service is starved.
const TIMEOUT_EXTENSION: Duration = Duration::from_secs(15);
/// The limit on the sum of those extensions, because a service that is stuck in a loop also appears starved.
const MAX_TIMEOUT_EXTENSION: Duration = Duration::from_secs(300);

pub trait ProcessControl {
    fn start(&mut self, service: &Service, node: &str) -> anyhow::Result<Pid>;
    /// Returns whether the process is waiting for the CPU or for I/O, as on an overloaded machine.
    fn is_starved(&mut self, pid: Pid) -> bool;
    fn terminate(&mut self, pid: Pid);
    /// Kills the process `main_pid`, and the rest of the service's cgroup unless it has `kill_main_process_only`.
    fn kill_all(&mut self, service: &Service, main_pid: Option<Pid>);
}

#[derive(Clone, Copy, Debug)]
pub enum Notification {
    Ready,
    WatchdogPing,
}

#[derive(Debug, PartialEq, Eq)]
pub enum BootStatus {
    InProgress,
    /// Every essential service has been ready. From then on no service's failure reboots the node.
    Done,
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Phase {
    Waiting,
    Starting(Pid),
    Ready(Pid, Instant),
    /// The supervisor has sent SIGTERM, so the exit is not a failure.
    Terminating(Pid),
    /// The supervisor has sent SIGKILL, for this reason.
    Killed(Pid, &'static str),
    Backoff,
}

struct Unit {
    service: Service,
    phase: Phase,
    /// The timeout of the current phase.
    deadline: Option<Instant>,
    /// The total by which `deadline` has been extended.
    extension: Duration,
    start_count: u32,
    failure_count: u32,
    was_ready: bool,
    last_exit: Option<String>,
}

impl Unit {
    fn set_phase(&mut self, phase: Phase, deadline: Option<Instant>) {
        (self.phase, self.deadline, self.extension) = (phase, deadline, Duration::ZERO);
    }

    fn pid(&self) -> Option<Pid> {
        match self.phase {
            Phase::Starting(pid) | Phase::Ready(pid, _) | Phase::Terminating(pid) | Phase::Killed(pid, _) => Some(pid),
            Phase::Waiting | Phase::Backoff => None,
        }
    }

    fn start(&mut self, processes: &mut impl ProcessControl, node: &str, now: Instant) {
        self.start_count = self.start_count.saturating_add(1);
        match (processes.start(&self.service, node), self.service.start_timeout_seconds) {
            (Ok(pid), Some(limit)) => self.set_phase(Phase::Starting(pid), get_deadline(now, Some(limit))),
            (Ok(pid), None) => self.become_ready(pid, now),
            (Err(error), _) => self.record_failure(format!("did not start: {error:#}"), now),
        }
    }

    fn become_ready(&mut self, pid: Pid, now: Instant) {
        log::info!("{} is ready", self.service.name);
        self.was_ready = true;
        self.set_phase(Phase::Ready(pid, now), get_deadline(now, self.service.watchdog_timeout_seconds));
    }

    fn stop(&mut self, processes: &mut impl ProcessControl, now: Instant) {
        if let Phase::Starting(pid) | Phase::Ready(pid, _) = self.phase {
            log::info!("stopping {}", self.service.name);
            processes.terminate(pid);
            self.set_phase(
                Phase::Terminating(pid),
                get_deadline(now, self.service.stop_timeout_seconds).or(Some(now + STOP_TIMEOUT)),
            );
        }
    }

    fn reset_failures_if_stable(&mut self, now: Instant) {
        if matches!(self.phase, Phase::Ready(_, since) if now >= since + FAILURE_RESET_INTERVAL) {
            self.failure_count = 0;
        }
    }

    fn record_failure(&mut self, exit_description: String, now: Instant) {
        let backoff = INITIAL_BACKOFF.saturating_mul(2u32.saturating_pow(self.failure_count)).min(MAX_BACKOFF);
        log::error!("{} {exit_description}; restarting in {backoff:?}", self.service.name);
        self.failure_count = self.failure_count.saturating_add(1);
        self.last_exit = Some(exit_description);
        self.set_phase(Phase::Backoff, Some(now + backoff));
    }

    fn handle_timeout(&mut self, processes: &mut impl ProcessControl, now: Instant) {
        if let Phase::Starting(pid) | Phase::Ready(pid, _) = self.phase
            && self.extension < MAX_TIMEOUT_EXTENSION
            && processes.is_starved(pid)
        {
            log::info!("{} is waiting for the CPU or the disk; extending its timeout", self.service.name);
            self.extension += TIMEOUT_EXTENSION;
            self.deadline = Some(now + TIMEOUT_EXTENSION);
            return;
        }
        self.reset_failures_if_stable(now);
        let (pid, reason) = match self.phase {
            Phase::Starting(pid) => (pid, "exceeded its start timeout"),
            Phase::Ready(pid, _) => (pid, "exceeded its watchdog timeout"),
            Phase::Terminating(pid) => (pid, "ignored SIGTERM"),
            Phase::Killed(_, reason) => return self.record_failure(format!("{reason} and cannot be killed"), now),
            Phase::Waiting | Phase::Backoff => return self.set_phase(Phase::Waiting, None),
        };
        processes.kill_all(&self.service, Some(pid));
        self.set_phase(Phase::Killed(pid, reason), Some(now + STOP_TIMEOUT));
    }

    fn is_enabled_on(&self, node: &str) -> bool {
        self.service.nodes.is_empty() || self.service.nodes.iter().any(|name| name == node)
    }
}

fn get_deadline(now: Instant, seconds: Option<u64>) -> Option<Instant> {
    now.checked_add(Duration::from_secs(seconds?))
}

pub struct Supervisor<P> {
    units: Vec<Unit>,
    processes: P,
    node: Option<String>,
    stopping: bool,
}

impl<P: ProcessControl> Supervisor<P> {
    pub fn new(services: Vec<Service>, processes: P) -> Self {
        let unit = |service| Unit {
            service,
            phase: Phase::Waiting,
            deadline: None,
            extension: Duration::ZERO,
            start_count: 0,
            failure_count: 0,
            was_ready: false,
            last_exit: None,
        };
        Self { units: services.into_iter().map(unit).collect(), processes, node: None, stopping: false }
    }

    /// Allows the non-essential services to start. Their arguments contain the node's name, so a new name restarts
    /// them.
    pub fn configure(&mut self, node: String, now: Instant) {
        if self.node.as_ref() != Some(&node) {
            self.node = Some(node);
            for unit in self.units.iter_mut().filter(|unit| !unit.service.essential) {
                unit.stop(&mut self.processes, now);
            }
        }
    }

    pub fn restart(&mut self, name: &str, now: Instant) -> Result<(), String> {
        let unit = self.units.iter_mut().find(|unit| unit.service.name == name);
        let unit = unit.ok_or_else(|| format!("this image has no service named {name:?}"))?;
        unit.failure_count = 0;
        match unit.phase {
            Phase::Backoff => unit.set_phase(Phase::Waiting, None),
            _ => unit.stop(&mut self.processes, now),
        }
        Ok(())
    }

    /// Starts the shutdown, in which the services stop one at a time in reverse order.
    pub fn stop_all(&mut self) {
        self.stopping = true;
    }

    /// Ignores a notification unless `pid` is the main process of a service.
    pub fn handle_notification(&mut self, pid: Pid, notification: Notification, now: Instant) {
        let Some(unit) = self.units.iter_mut().find(|unit| unit.pid() == Some(pid)) else { return };
        match (notification, &unit.phase) {
            (Notification::Ready, Phase::Starting(_)) => unit.become_ready(pid, now),
            (Notification::WatchdogPing, Phase::Ready(..)) => {
                unit.set_phase(unit.phase.clone(), get_deadline(now, unit.service.watchdog_timeout_seconds))
            }
            _ => {}
        }
    }

    pub fn handle_exit(&mut self, pid: Pid, exit_description: String, now: Instant) {
        let Some(unit) = self.units.iter_mut().find(|unit| unit.pid() == Some(pid)) else { return };
        self.processes.kill_all(&unit.service, None);
        unit.reset_failures_if_stable(now);
        match unit.phase {
            Phase::Terminating(_) => unit.set_phase(Phase::Waiting, None),
            Phase::Killed(_, reason) => unit.record_failure(format!("{reason} and {exit_description}"), now),
            _ => unit.record_failure(exit_description, now),
        }
    }

    /// Handles the timeouts that have expired at `now`, and starts and stops services accordingly.
    pub fn advance(&mut self, now: Instant) {
        for unit in &mut self.units {
            if unit.deadline.is_some_and(|deadline| deadline <= now) {
                unit.handle_timeout(&mut self.processes, now);
            }
        }
        if self.stopping {
            if let Some(unit) = self.units.iter_mut().rfind(|unit| unit.pid().is_some()) {
                unit.stop(&mut self.processes, now);
            }
            return;
        }
        for index in 0..self.units.len() {
            let should_run = self.should_run(&self.units[index]);
            let unit = &mut self.units[index];
            if !should_run {
                unit.stop(&mut self.processes, now);
            } else if unit.phase == Phase::Waiting {
                unit.start(&mut self.processes, self.node.as_deref().unwrap_or_default(), now);
            }
        }
    }

    fn should_run(&self, unit: &Unit) -> bool {
        let is_ready = |name: &String| {
            self.units.iter().any(|other| other.service.name == *name && matches!(other.phase, Phase::Ready(..)))
        };
        (unit.service.essential || self.node.as_ref().is_some_and(|node| unit.is_enabled_on(node)))
            && unit.service.dependencies.iter().all(is_ready)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.units.iter().filter_map(|unit| unit.deadline).min()
    }

    pub fn is_idle(&self) -> bool {
        self.units.iter().all(|unit| unit.pid().is_none())
    }

    pub fn boot_status(&self) -> BootStatus {
        match self.units.iter().find(|unit| unit.service.essential && !unit.was_ready) {
            None => BootStatus::Done,
            Some(unit) if unit.failure_count >= MAX_BOOT_ATTEMPTS => BootStatus::Failed(unit.service.name.clone()),
            Some(_) => BootStatus::InProgress,
        }
    }

    pub fn list_services(&self) -> Vec<ServiceStatus> {
        let status = |unit: &Unit| ServiceStatus {
            name: unit.service.name.clone(),
            state: match unit.phase {
                Phase::Waiting => State::Waiting,
                Phase::Starting(_) => State::Starting,
                Phase::Ready(..) => State::Ready,
                Phase::Terminating(_) | Phase::Killed(..) => State::Stopping,
                Phase::Backoff => State::Backoff,
            },
            pid: unit.pid().map(Pid::as_raw),
            restarts: unit.start_count.saturating_sub(1),
            last_exit: unit.last_exit.clone(),
        };
        let node = self.node.as_deref().unwrap_or_default();
        self.units.iter().filter(|unit| unit.is_enabled_on(node)).map(status).collect()
    }
}
