//! Monitors GPU health. An NVML call on a faulty GPU may never return, so each GPU has its own thread.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::checks::{Fault, GpuChecker, Telemetry};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A GPU whose check takes longer counts as hung until the check returns.
const HANG_TIMEOUT: Duration = Duration::from_secs(5);
/// One check in this many is a full check.
const FULL_CHECK_PERIOD: u32 = 5;

#[derive(Default)]
struct HealthState {
    /// Set while a check is running.
    check_started_at: Option<Instant>,
    fault: Option<Fault>,
    telemetry: Telemetry,
}

pub struct HealthMonitor {
    is_enabled: bool,
    /// Keyed by UUID.
    states: Mutex<BTreeMap<String, Arc<Mutex<HealthState>>>>,
}

impl HealthMonitor {
    pub fn new(is_enabled: bool) -> Self {
        Self { is_enabled, states: Mutex::default() }
    }

    pub(super) fn start_monitoring(&self, uuid: &str) {
        if !self.is_enabled {
            return;
        }
        let (state, thread_uuid) =
            (Arc::downgrade(self.states.lock().entry(uuid.into()).or_default()), uuid.to_owned());
        if let Err(error) = outboard_link::spawn_thread("health", move || monitor_gpu(&thread_uuid, &state)) {
            log::warn!("cannot monitor {uuid}: {error}");
        }
    }

    /// Returns why the GPU must get no new work.
    pub fn get_fault(&self, uuid: &str) -> Option<String> {
        let states = self.states.lock();
        let state = states.get(uuid)?.lock();
        let is_hung = state.check_started_at.is_some_and(|start| start.elapsed() > HANG_TIMEOUT);
        if is_hung { Some("not responding".into()) } else { state.fault.clone() }
    }

    pub fn get_utilization(&self, uuid: &str) -> Option<u32> {
        self.get_telemetry(uuid).utilization_percent
    }

    pub fn get_telemetry(&self, uuid: &str) -> Telemetry {
        self.states.lock().get(uuid).map(|state| state.lock().telemetry).unwrap_or_default()
    }
}

fn monitor_gpu(uuid: &str, state: &Weak<Mutex<HealthState>>) {
    let mut checker = match GpuChecker::new(uuid.to_owned()) {
        Ok(checker) => checker,
        Err(error) => return log::warn!("cannot monitor {uuid}: {error}"),
    };
    for check_index in (0..FULL_CHECK_PERIOD).cycle() {
        let Some(state) = state.upgrade() else { return };
        let (start, previous_fault) = (Instant::now(), state.lock().fault.clone());
        state.lock().check_started_at = Some(start);
        let fault = checker.check_health(check_index == 0 || previous_fault.is_some()).err();
        match &fault {
            Some(reason) if fault != previous_fault => {
                log::error!("{uuid} gets no new work ({reason}); see the NVRM lines in the kernel's log")
            }
            None if previous_fault.is_some() || start.elapsed() > HANG_TIMEOUT => log::info!("{uuid} has recovered"),
            _ => {}
        }
        *state.lock() = HealthState { check_started_at: None, fault, telemetry: checker.telemetry };
        std::thread::sleep(CHECK_INTERVAL);
    }
}
