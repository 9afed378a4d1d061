//! The node's problems, and the status that follows from them.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use outboard_appliance::control::{ServiceStatus, State};
use outboard_appliance::paths;
use outboard_dbus::node::{Service, Status};

/// A part of the node that reports its own problems. Problems are listed in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subsystem {
    Config,
    Key,
    Certificate,
    Hardware,
    Storage,
    Install,
    Setup,
    Network,
    Fabric,
    Gateway,
    Peers,
    Multicast,
    Modules,
    Nvidia,
    Services,
    Clock,
    Metrics,
    Logs,
}

impl Subsystem {
    /// The code in the `CodedProblems` property. Upgrade tools compare codes across releases, so they never change.
    fn code(self) -> &'static str {
        match self {
            Self::Config => "config",
            Self::Key => "key",
            Self::Certificate => "certificate",
            Self::Hardware => "hardware",
            Self::Storage => "storage",
            Self::Install => "install",
            Self::Setup => "setup",
            Self::Network => "network",
            Self::Fabric => "fabric",
            Self::Gateway => "gateway",
            Self::Peers => "peers",
            Self::Multicast => "multicast",
            Self::Modules => "modules",
            Self::Nvidia => "nvidia",
            Self::Services => "services",
            Self::Clock => "clock",
            Self::Metrics => "metrics",
            Self::Logs => "logs",
        }
    }
}

#[derive(Default)]
pub struct Problems(BTreeMap<Subsystem, Vec<String>>);

impl Problems {
    /// Replaces the problems of `subsystem`, and logs those that are new.
    pub fn set(&mut self, subsystem: Subsystem, problems: Vec<String>) {
        let previous = self.0.entry(subsystem).or_default();
        for problem in problems.iter().filter(|problem| !previous.contains(problem)) {
            log::warn!("{problem}");
        }
        *previous = problems;
    }

    /// Replaces the problems of `subsystem` with the error in `result`, if any, and returns its value.
    pub fn record_result<T>(&mut self, subsystem: Subsystem, result: Result<T>) -> Option<T> {
        self.set(subsystem, result.as_ref().err().map(|error| format!("{error:#}")).into_iter().collect());
        result.ok()
    }

    /// Returns the code and message of each problem.
    pub fn to_coded_list(&self) -> Vec<(String, String)> {
        let problems =
            self.0.iter().flat_map(|(subsystem, messages)| messages.iter().map(move |text| (subsystem, text)));
        problems.map(|(subsystem, message)| (subsystem.code().to_owned(), message.clone())).collect()
    }
}

/// Returns a status with the fields that are constant for the whole boot.
pub fn read_initial_status() -> Status {
    let os_release = fs::read_to_string(paths::VERSION_FILE).unwrap_or_default();
    let version = os_release.lines().find_map(|line| line.strip_prefix("VERSION_ID=")).unwrap_or_default();
    Status {
        version: version.trim_matches('"').to_owned(),
        boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned(),
        health: describe_health(false, false).to_owned(),
        ..Status::default()
    }
}

pub fn describe_health(has_problems: bool, all_services_ready: bool) -> &'static str {
    match (has_problems, all_services_ready) {
        (false, true) => "ok",
        (false, false) => "starting",
        (true, _) => "degraded",
    }
}

pub fn describe_service_failure(service: &ServiceStatus) -> Option<String> {
    let (name, exit) = (&service.name, service.last_exit.as_deref().unwrap_or_default());
    (service.state == State::Backoff)
        .then(|| format!("{name} failed ({exit}); see `outboard logs NODE --source {name}`"))
}

pub fn to_dbus_service(service: &ServiceStatus) -> Service {
    Service {
        name: service.name.clone(),
        state: service.state.to_string(),
        pid: service.pid.unwrap_or(0),
        restarts: service.restarts,
        last_exit: service.last_exit.clone().unwrap_or_default(),
    }
}
