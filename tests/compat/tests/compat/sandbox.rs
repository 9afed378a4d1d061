//! The node `n1` in private namespaces: today's daemons on a copy of the fixtures, with a mock of `initd`.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::net::{UnixListener, UnixStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
};

use outboard_appliance::{
    control::{self, Reply, Request, ServiceStatus, State},
    paths,
};
use outboard_compat::{Values, compare_json, get_fixture_path};
use outboard_test_support::{
    NamespaceUser, get_artifact_path, get_repository_path, isolated_command, retry_until_ok, run_and_capture,
    run_expecting_success, run_in_namespaces_as, run_shell, wait_until,
};

pub const NODE_ADDRESS: &str = "192.0.2.10";

pub struct Sandbox {
    /// The copy of the fixtures, `build/compat/TEST_NAME`. The daemons' logs stay there too.
    pub directory: PathBuf,
}

/// Calls `test_body` in new namespaces, where `/boot` and `/var` are the released node's. No daemon is running yet.
pub fn run_in_sandbox(test_body: impl FnOnce(&Sandbox)) {
    run_in_namespaces_as(NamespaceUser::MappedUser, || {
        let directory = get_repository_path("build/compat").join(thread::current().name().unwrap().replace("::", "-"));
        let _ = fs::remove_dir_all(&directory);
        fs::create_dir_all(directory.parent().unwrap()).unwrap();
        run_expecting_success(Command::new("cp").arg("-R").arg(get_fixture_path("")).arg(&directory));
        run_expecting_success(Command::new("chmod").args(["-R", "go="]).arg(&directory));
        let script = get_repository_path("tests/compat/set-up-node.sh");
        run_expecting_success(Command::new(script).arg(directory.join("node")));
        test_body(&Sandbox { directory });
    });
}

fn start_mock_initd() {
    let listener = UnixListener::bind(paths::CONTROL_SOCKET).unwrap();
    let get_status = |name: &str| ServiceStatus {
        name: name.into(),
        state: State::Ready,
        pid: Some(7),
        restarts: 0,
        last_exit: None,
    };
    let reply: Reply = Ok(["gpu-serverd", "vm-agent"].map(get_status).into());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let _ = control::read_message::<Request>(&stream).and_then(|_| control::write_message(&stream, &reply));
        }
    });
}

impl Sandbox {
    /// Returns a command for one of today's programs, in the operator's directory. `arguments` is split at whitespace.
    pub fn create_command(&self, program: &str, arguments: &str) -> Command {
        let mut command = isolated_command(get_artifact_path("dist/bin").join(program));
        let operator_directory = self.directory.join("operator");
        command.args(arguments.split_whitespace()).env("OUTBOARD_CONFIG", operator_directory.join("cluster.toml"));
        command.current_dir(operator_directory).env_remove("DBUS_SYSTEM_BUS_ADDRESS");
        command
    }

    /// Starts `command`, with its output in `{name}.log`. It ends with the namespaces at the latest.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Child {
        let log = File::options().create(true).append(true).open(self.directory.join(format!("{name}.log"))).unwrap();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()
    }

    /// Repeats `outboard {arguments}` until it succeeds, since a daemon may still be starting. Returns its output.
    #[track_caller]
    pub fn run_outboard(&self, arguments: &str) -> String {
        retry_until_ok(&format!("`outboard {arguments}`"), || {
            let output = run_and_capture(&mut self.create_command("outboard", arguments));
            output.map(|(stdout, _)| stdout).map_err(|(stdout, stderr)| stdout + &stderr)
        })
    }

    /// Waits until `outboard {arguments} --json` prints all that the fixture `json/{fixture}.json` holds.
    #[track_caller]
    pub fn expect_json(&self, fixture: &str, arguments: &str, values: Values) {
        retry_until_ok(&format!("`outboard {arguments} --json` to match 0.1.0"), || {
            let output = run_and_capture(self.create_command("outboard", arguments).arg("--json"));
            let (Ok((stdout, stderr)) | Err((stdout, stderr))) = output;
            compare_json(fixture, &stdout, values).map_err(|error| format!("{error}\n{stderr}"))
        });
    }

    /// Starts the bus and `noded`, and waits until `noded` has published the config for the other daemons.
    #[expect(clippy::zombie_processes, reason = "the daemons end with the PID namespace")]
    pub fn start_noded(&self) {
        start_mock_initd();
        // `noded` reads the FIFO that replaces /dev/kmsg, and would see end-of-file if it had no writer.
        std::mem::forget(File::options().read(true).write(true).open("/dev/kmsg").unwrap());
        let bus_config = get_repository_path("tests/compat/bus.conf");
        self.spawn("dbus", Command::new("dbus-daemon").arg("--config-file").arg(bus_config));
        wait_until("the bus to listen", || UnixStream::connect("/run/dbus/system_bus_socket").is_ok());
        let mut noded = isolated_command("unshare");
        self.spawn(
            "noded",
            noded.arg("--uts").arg(get_artifact_path("dist/bin/noded")).env_remove("DBUS_SYSTEM_BUS_ADDRESS"),
        );
        wait_until("noded to publish the config", || fs::exists(paths::RUN_CONFIG).unwrap());
    }

    /// Starts `gpu-serverd` with two simulated GPUs, as `initd` does. Call [`Self::start_noded`] first.
    pub fn start_gpu_server(&self) -> Child {
        let arguments = format!("--config {} --node n1 --state {}", paths::RUN_CONFIG, paths::STATE_DIR);
        let mut command = self.create_command("gpu-serverd", &arguments);
        command.env("LD_LIBRARY_PATH", get_artifact_path("build/sim")).env("OUTBOARD_SIM_GPUS", "2");
        self.spawn("gpu-serverd", &mut command)
    }

    pub fn start_vm_agent(&self) -> Child {
        self.spawn(
            "vm-agent",
            &mut self.create_command("vm-agent", &format!("--config {} --node n1", paths::RUN_CONFIG)),
        )
    }

    /// Starts a CUDA program under the stored lease `job`. For each line of input it launches a kernel and prints the
    /// status.
    pub fn start_leased_program(&self) -> Child {
        self.run_outboard("gpu leases");
        let mut command = self.create_command("outboard", "run --lease job --");
        command.arg(get_artifact_path("build/programs/hold")).arg("16");
        let mut program = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(read_output_line(&mut program), "ready");
        program
    }

    /// Gives the machine the node's address, for tests that do not start `noded`.
    pub fn add_node_address(&self) {
        run_shell(&format!("ip address add {NODE_ADDRESS}/24 dev eth0"));
    }
}

pub fn read_output_line(program: &mut Child) -> String {
    BufReader::new(program.stdout.as_mut().unwrap()).lines().next().expect("the program exited").unwrap()
}

pub fn kill_and_wait(mut child: Child) {
    child.kill().and_then(|()| child.wait()).unwrap();
}
