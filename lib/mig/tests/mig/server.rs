//! End-to-end tests of a `gpu-serverd` that partitions its GPUs, leases the instances, and follows its cluster file.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use outboard_config::{NewCluster, create_cluster};
use outboard_test_support::{
    get_artifact_path, isolated_command, run_and_capture, run_expecting_failure, run_expecting_success, wait_until,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::machine::SimulatedMachine;

const FOUR_PROFILES: &str = "'1g.10gb', '3g.40gb', '2g.20gb', '1g.10gb'";
const FOUR_SIZES_MIB: [u64; 4] = [9984, 9984, 20096, 40448];

struct Server {
    process: Option<Child>,
    config_path: PathBuf,
    /// The cluster file without a layout.
    base_config: String,
    machine: SimulatedMachine,
    directory: TempDir,
    /// A connection on the server's port, so that the kernel does not assign the port while the server is stopped.
    _port_reservation: [TcpStream; 2],
}

impl Server {
    fn new(test_name: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let options = NewCluster { gpu_port: address.port(), ..NewCluster::default() };
        let config_path = create_cluster(&directory.path().join("cluster"), &options).unwrap();
        Self {
            process: None,
            base_config: fs::read_to_string(&config_path).unwrap(),
            config_path,
            machine: SimulatedMachine::new(test_name),
            directory,
            _port_reservation: [TcpStream::connect(address).unwrap(), listener.accept().unwrap().0],
        }
    }

    fn start(&mut self) {
        let mut command = isolated_command(get_artifact_path("dist/bin/gpu-serverd"));
        command.arg("--config").arg(&self.config_path).env("LD_LIBRARY_PATH", get_artifact_path("build/sim"));
        command.env("OUTBOARD_SIM_MACHINE", &self.machine.name).env("OUTBOARD_SIM_GPUS", "1");
        command.env("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/nonexistent").env_remove("STATE_DIRECTORY");
        let log = fs::File::options().create(true).append(true).open(self.directory.path().join("log"));
        self.process = Some(command.stderr(log.unwrap()).spawn().unwrap());
    }

    fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }

    fn set_layout(&self, profiles: &str) {
        fs::write(&self.config_path, format!("{}\n[[node.mig]]\ninstances = [{profiles}]\n", self.base_config))
            .unwrap();
    }

    fn read_log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    fn cli_command(&self, arguments: &str) -> Command {
        let mut command = isolated_command(get_artifact_path("dist/bin/outboard"));
        command.args(arguments.split(' ')).env("OUTBOARD_CONFIG", &self.config_path);
        command.current_dir(get_artifact_path("build/programs"));
        command
    }

    #[track_caller]
    fn run_cli(&self, arguments: &str) -> String {
        run_expecting_success(&mut self.cli_command(arguments))
    }

    /// Waits until the sorted sizes of the server's devices equal `expected_mib`.
    #[track_caller]
    fn wait_for_devices(&self, expected_mib: &[u64]) {
        let list_sizes = || {
            let (output, _) = run_and_capture(&mut self.cli_command("gpu list --json")).ok()?;
            let gpus: Vec<Value> = serde_json::from_str(&output).ok()?;
            let mut sizes: Vec<_> = gpus.iter().filter_map(|gpu| Some(gpu["memory"].as_u64()? >> 20)).collect();
            sizes.sort_unstable();
            Some(sizes)
        };
        wait_until(&format!("devices of {expected_mib:?} MiB"), || list_sizes().as_deref() == Some(expected_mib));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
        if std::thread::panicking() {
            eprintln!("Server log:\n{}", self.read_log());
        }
    }
}

#[test]
fn instances_are_leased() {
    let mut server = Server::new("instances");
    server.set_layout(FOUR_PROFILES);
    server.start();
    server.wait_for_devices(&FOUR_SIZES_MIB);
    for options in ["--gpus 2 --mig 1g.10gb", "--gpus 1 --gpu-memory 30GiB"] {
        let output = server.run_cli(&format!("run {options} -- ./demo"));
        assert!(output.contains(" MIG ") && output.ends_with("PASS\n"), "{output}");
    }
    let mut three_instances = server.cli_command("run --gpus 3 --mig 1g.10gb -- ./demo");
    run_expecting_failure(&mut three_instances, "exceeds the total capacity");
}

#[test]
fn lease_defers_layout_change() {
    let mut server = Server::new("leases");
    server.set_layout(FOUR_PROFILES);
    server.start();
    server.wait_for_devices(&FOUR_SIZES_MIB);
    server.run_cli("gpu lease job --gpus 1 --mig 2g.20gb --term 600");
    let previous_state = server.machine.read_mig_state(0);
    server.stop();
    server.set_layout("'7g.80gb'");
    server.start();
    server.wait_for_devices(&FOUR_SIZES_MIB);
    assert!(server.read_log().contains("keeps its MIG layout until its leases end"));
    assert!(server.run_cli("run --lease job -- ./demo").contains("MIG 2g.20gb"));
    assert_eq!(server.machine.read_mig_state(0), previous_state);

    server.run_cli("gpu release job");
    server.wait_for_devices(&[81152]);
    server.set_layout("");
    server.wait_for_devices(&[80 << 10]);
}

#[test]
fn unleased_program_defers_layout_change() {
    let mut server = Server::new("programs");
    server.start();
    server.wait_for_devices(&[80 << 10]);
    let mut command = server.cli_command("run -- ./hold 16");
    let mut program = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(program.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "ready");

    server.stop();
    server.set_layout("'4g.40gb', '3g.40gb'");
    server.start();
    server.wait_for_devices(&[80 << 10]);
    assert!(server.read_log().contains("keeps its MIG layout until the processes"));
    writeln!(program.stdin.as_ref().unwrap()).unwrap();
    assert_eq!((lines.next().unwrap().as_str(), server.machine.read_mig_state(0)), ("cudaSuccess", None));

    assert!(program.wait().unwrap().success());
    server.wait_for_devices(&[40448, 40448]);
}

#[test]
fn server_waits_for_fabric_manager() {
    let mut server = Server::new("fabric");
    server.set_layout(FOUR_PROFILES);
    server.machine.write_file("fabric-pending", "");
    server.start();
    wait_until("error 802", || server.read_log().contains("NVSwitches are not ready"));
    assert_eq!(server.machine.read_mig_state(0), None);
    fs::remove_file(server.machine.directory().join("fabric-pending")).unwrap();
    server.wait_for_devices(&FOUR_SIZES_MIB);
}

#[test]
fn failed_layout_is_retried() {
    let mut server = Server::new("retry");
    server.set_layout(FOUR_PROFILES);
    server.machine.write_file("fault-0", "mig");
    server.start();
    wait_until("the layout to fail", || server.read_log().contains("cannot apply the MIG layout"));
    server.machine.write_file("fault-0", "");
    server.wait_for_devices(&FOUR_SIZES_MIB);
}

#[test]
fn only_fatal_xid_closes_gpu() {
    let mut server = Server::new("xid");
    server.machine.write_file("fault-0", "xid 31");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    fs::write(&server.config_path, format!("{}\nmetrics_port = {}\n", server.base_config, address.port())).unwrap();
    drop(listener);
    server.start();
    let scrape = || {
        let mut stream = TcpStream::connect(address)?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        std::io::read_to_string(stream)
    };
    let has_sample = |name: &str, value: &str| {
        scrape().is_ok_and(|text| text.lines().any(|line| line.starts_with(name) && line.ends_with(value)))
    };
    wait_until("the program's Xid", || has_sample("outboard_gpu_last_xid", " 31"));
    assert!(has_sample("outboard_gpu_open", " 1") && has_sample("outboard_gpu_power_watts", " 72.5"));
    server.machine.write_file("fault-0", "xid 95");
    wait_until("the fatal Xid", || has_sample("outboard_gpu_open", " 0"));
    assert!(server.run_cli("gpu list").contains("Xid 95"));
}

#[test]
fn failed_fabric_registration_closes_gpu() {
    let mut server = Server::new("nvlink");
    server.machine.write_file("fault-0", "fabric");
    server.start();
    wait_until("the fault", || server.read_log().contains("NVLink fabric registration failed"));
    run_expecting_failure(&mut server.cli_command("run -- ./demo"), "NVLink");
}
