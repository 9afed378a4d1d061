//! A one-server cluster with a private D-Bus daemon.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use outboard_lease_tests::{Cluster, find_free_address};
use outboard_test_support::{isolated_command, run_and_capture, wait_until};

const SERVICE: &str = "org.outboard.Gpu1";

/// Kills the process when dropped.
pub struct ProcessGuard(Child);

impl Drop for ProcessGuard {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Returns the remaining output lines, once the process has printed `ready_line_count` lines.
fn spawn_tool(command: &mut Command, ready_line_count: usize) -> (ProcessGuard, impl Iterator<Item = String> + use<>) {
    let mut child = command.stdout(Stdio::piped()).spawn().expect("this test needs dbus-daemon and gdbus");
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
    assert_eq!(lines.by_ref().take(ready_line_count).count(), ready_line_count);
    (ProcessGuard(child), lines)
}

pub struct BusCluster {
    pub cluster: Cluster,
    _bus_daemon: ProcessGuard,
}

impl BusCluster {
    pub fn start(gpu_count: usize) -> Self {
        Self::start_with_config(gpu_count, "--session")
    }

    /// `config_option` selects the configuration of `dbus-daemon`.
    pub fn start_with_config(gpu_count: usize, config_option: &str) -> Self {
        let mut cluster = Cluster::new(&[find_free_address()], gpu_count, "");
        let arguments = [config_option, "--print-address", "--address", &cluster.bus_address()];
        let (bus_daemon, _) = spawn_tool(isolated_command("dbus-daemon").args(arguments), 1);
        cluster.spawn_daemon(0, |_| {});
        let bus = Self { cluster, _bus_daemon: bus_daemon };
        let has_devices = |output: String| output.starts_with(&format!("a(sst) {gpu_count}"));
        wait_until("the server on the bus", || bus.run_busctl("get-property", "Devices").is_ok_and(has_devices));
        bus
    }

    /// Returns the standard output, or on failure the standard error.
    fn run_busctl(&self, verb: &str, arguments: &str) -> Result<String, String> {
        let mut command = isolated_command("busctl");
        command.args(["--address", &self.cluster.bus_address(), verb, SERVICE, "/org/outboard/Gpu1", SERVICE]);
        run_and_capture(command.args(arguments.split(' '))).map(|(stdout, _)| stdout).map_err(|(_, stderr)| stderr)
    }

    /// `arguments` are separated by single spaces, so two spaces give an empty string.
    pub fn call_method(&self, arguments: &str) -> Result<String, String> {
        self.run_busctl("call", arguments)
    }

    #[track_caller]
    pub fn get_property(&self, name: &str) -> String {
        self.run_busctl("get-property", name).unwrap()
    }

    /// Returns one line for each signal.
    pub fn monitor_signals(&self) -> (ProcessGuard, impl Iterator<Item = String> + use<>) {
        let arguments = ["monitor", "--address", &self.cluster.bus_address(), "--dest", SERVICE];
        spawn_tool(isolated_command("gdbus").args(arguments), 2)
    }
}
