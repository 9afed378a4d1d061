use super::*;

/// Records each call. PIDs count up from 1.
#[derive(Default)]
struct MockProcesses {
    calls: Vec<String>,
    last_pid: i32,
    is_overloaded: bool,
}

impl ProcessControl for MockProcesses {
    fn start(&mut self, service: &Service, node: &str) -> anyhow::Result<Pid> {
        anyhow::ensure!(service.name != "missing", "no such file");
        self.calls.push(format!("start {} {node}", service.name).trim_end().to_owned());
        self.last_pid += 1;
        Ok(Pid::from_raw(self.last_pid))
    }

    fn is_starved(&mut self, _: Pid) -> bool {
        self.is_overloaded
    }

    fn terminate(&mut self, pid: Pid) {
        self.calls.push(format!("term {pid}"));
    }

    fn kill_all(&mut self, service: &Service, _: Option<Pid>) {
        self.calls.push(format!("kill {}", service.name));
    }
}

struct Harness {
    supervisor: Supervisor<MockProcesses>,
    now: Instant,
}

impl Harness {
    fn new(services: Vec<Service>) -> Self {
        Self { supervisor: Supervisor::new(services, MockProcesses::default()), now: Instant::now() }
    }

    /// The bus (pid 1) and `noded` (pid 2) are ready, and two more services wait for the config.
    fn booted() -> Self {
        let mut harness = Self::new(vec![
            create_essential_service("dbus"),
            Service {
                dependencies: vec!["dbus".into()],
                watchdog_timeout_seconds: Some(15),
                ..create_essential_service("noded")
            },
            Service { name: "gpu".into(), ..Service::default() },
            Service { name: "sm".into(), nodes: vec!["other".into()], ..Service::default() },
        ]);
        assert_eq!(harness.advance_seconds(0), ["start dbus"]);
        assert_eq!(harness.notify(1, Notification::Ready), ["start noded"]);
        assert_eq!(harness.supervisor.boot_status(), BootStatus::InProgress);
        assert!(harness.notify(2, Notification::Ready).is_empty());
        assert_eq!(harness.supervisor.boot_status(), BootStatus::Done);
        harness
    }

    fn advance_seconds(&mut self, seconds: u64) -> Vec<String> {
        self.now += Duration::from_secs(seconds);
        self.supervisor.advance(self.now);
        std::mem::take(&mut self.supervisor.processes.calls)
    }

    fn notify(&mut self, pid: i32, notification: Notification) -> Vec<String> {
        self.supervisor.handle_notification(Pid::from_raw(pid), notification, self.now);
        self.advance_seconds(0)
    }

    fn exit_process(&mut self, pid: i32) -> Vec<String> {
        self.supervisor.handle_exit(Pid::from_raw(pid), "exited".into(), self.now);
        self.advance_seconds(0)
    }

    fn configure(&mut self, node: &str) -> Vec<String> {
        self.supervisor.configure(node.into(), self.now);
        self.advance_seconds(0)
    }

    fn skip_to_deadline(&mut self) -> Duration {
        let delay = self.supervisor.next_deadline().unwrap() - self.now;
        self.now += delay;
        self.advance_seconds(0);
        delay
    }
}

fn create_essential_service(name: &str) -> Service {
    Service { name: name.into(), essential: true, start_timeout_seconds: Some(60), ..Service::default() }
}

#[test]
fn services_follow_node_name() {
    let mut harness = Harness::booted();
    assert_eq!(harness.configure("a"), ["start gpu a"]);
    assert!(harness.configure("a").is_empty());
    assert_eq!(harness.supervisor.list_services().len(), 3);
    assert_eq!(harness.configure("other"), ["term 3", "start sm other"]);
    assert_eq!(harness.exit_process(3), ["kill gpu", "start gpu other"]);
}

#[test]
fn backoff_doubles_until_stable() {
    let mut harness = Harness::new(vec![Service { start_timeout_seconds: None, ..create_essential_service("a") }]);
    harness.advance_seconds(0);
    let backoffs: Vec<_> = (1..=40)
        .map(|pid| {
            harness.exit_process(pid);
            harness.skip_to_deadline().as_millis()
        })
        .collect();
    assert_eq!(backoffs[..9], [250, 500, 1000, 2000, 4000, 8000, 16000, 30000, 30000]);
    assert_eq!(backoffs[39], 30000);
    assert_eq!(harness.supervisor.boot_status(), BootStatus::Done);
    harness.advance_seconds(30);
    harness.exit_process(41);
    assert_eq!(harness.skip_to_deadline(), INITIAL_BACKOFF);
}

#[test]
fn starved_service_is_not_killed() {
    let mut harness = Harness::booted();
    harness.supervisor.processes.is_overloaded = true;
    for _ in 0..3 {
        for _ in 0..15 {
            assert!(harness.advance_seconds(15).is_empty());
        }
        harness.notify(2, Notification::WatchdogPing);
    }
}

#[test]
fn timeout_extension_is_limited() {
    let mut harness = Harness::booted();
    harness.supervisor.processes.is_overloaded = true;
    let kill_second = (1..1000).find(|_| harness.advance_seconds(1) == ["kill noded"]);
    assert_eq!(kill_second, Some(15 + MAX_TIMEOUT_EXTENSION.as_secs()));
}

#[test]
fn only_main_process_resets_watchdog() {
    let mut harness = Harness::booted();
    harness.advance_seconds(14);
    harness.notify(2, Notification::WatchdogPing);
    assert!(harness.advance_seconds(14).is_empty());
    harness.notify(99, Notification::WatchdogPing);
    assert_eq!(harness.advance_seconds(1), ["kill noded"]);
    harness.exit_process(2);
    assert_eq!(
        harness.supervisor.list_services()[1].last_exit.as_deref(),
        Some("exceeded its watchdog timeout and exited")
    );
    assert_eq!(harness.advance_seconds(1), ["start noded"]);
}

#[test]
fn bus_exit_restarts_only_dependents() {
    let mut harness = Harness::booted();
    harness.configure("a");
    assert_eq!(harness.exit_process(1), ["kill dbus", "term 2"]);
    assert_eq!(harness.exit_process(2), ["kill noded"]);
    assert_eq!(harness.advance_seconds(1), ["start dbus a"]);
    assert_eq!(harness.notify(4, Notification::Ready), ["start noded a"]);
}

#[test]
fn failing_essential_service_fails_boot() {
    let mut harness = Harness::new(vec![create_essential_service("missing")]);
    harness.advance_seconds(0);
    for _ in 1..MAX_BOOT_ATTEMPTS {
        assert_eq!(harness.supervisor.boot_status(), BootStatus::InProgress);
        harness.skip_to_deadline();
    }
    assert_eq!(harness.supervisor.boot_status(), BootStatus::Failed("missing".into()));
}

#[test]
fn restart_skips_backoff() {
    let mut harness = Harness::booted();
    harness.exit_process(2);
    harness.supervisor.restart("noded", harness.now).unwrap();
    assert_eq!(harness.advance_seconds(0), ["start noded"]);
    assert!(harness.supervisor.restart("unknown", harness.now).unwrap_err().contains("unknown"));
}

#[test]
fn shutdown_runs_in_reverse_order() {
    let mut harness = Harness::booted();
    harness.configure("a");
    harness.supervisor.stop_all();
    assert_eq!(harness.advance_seconds(0), ["term 3"]);
    assert_eq!(harness.advance_seconds(10), ["kill gpu"]);
    harness.notify(2, Notification::WatchdogPing);
    assert_eq!(harness.advance_seconds(10), ["term 2"]);
    assert_eq!(harness.exit_process(2), ["kill noded", "term 1"]);
    assert!(!harness.supervisor.is_idle());
    harness.exit_process(1);
    assert!(harness.advance_seconds(100).is_empty() && harness.supervisor.is_idle());
}

#[test]
fn stop_timeout_is_configurable() {
    let mut harness =
        Harness::new(vec![Service { stop_timeout_seconds: Some(150), ..create_essential_service("vms") }]);
    harness.advance_seconds(0);
    harness.supervisor.stop_all();
    assert_eq!(harness.advance_seconds(0), ["term 1"]);
    assert!(harness.advance_seconds(149).is_empty());
    assert_eq!(harness.advance_seconds(1), ["kill vms"]);
}
