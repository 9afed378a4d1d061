//! A real `noded` and a real bus daemon, in a network namespace on the sandbox's bridge. Only `initd` is a mock.

use std::fs::{self, File};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::stat::Mode;
use outboard_appliance::control::{self, Reply, Request, ServiceStatus, State};
use outboard_config::{ClusterFile, KeyDirectory, load_or_issue_node_identity};
use outboard_test_support::{get_artifact_path, run_shell, wait_until};

use crate::sandbox::Sandbox;

const BUS_CONFIG: &str = r#"<busconfig>
  <listen>unix:tmpdir=/tmp</listen>
  <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>"#;

/// With the devices hidden, `noded` has no driver to load. In a user namespace it also cannot set the clock.
const START_SCRIPT: &str = r#"cd "$1" && mount --bind /dev/null dev/null &&
    mount --bind boot_id /proc/sys/kernel/random/boot_id &&
    mount -t tmpfs none /sys/bus && mount -t tmpfs none /sys/devices/system/cpu &&
    for dir in boot var run dev; do mount -n --rbind $dir /$dir; done && exec "$2""#;

pub struct Machine {
    name: String,
    pub root: PathBuf,
    /// A FIFO that replaces /dev/kmsg.
    pub kmsg: File,
    initd_requests: Arc<Mutex<Vec<Request>>>,
    noded: Option<Child>,
    bus_daemon: Child,
}

impl Machine {
    /// Creates the machine `nNUMBER`, whose MAC ends in NUMBER, as if it were flashed with the current cluster file.
    pub fn flash(sandbox: &Sandbox, number: u8) -> Self {
        let name = format!("n{number}");
        run_shell(&format!(
            "ip netns add {name}
            ip link add name {name} up master br0 type veth peer name eth0 address 02:00:00:00:00:{number:02x} netns {name}"
        ));
        let root = sandbox.dir.path().join(&name);
        for directory in ["boot", "var", "run/initd", "dev"] {
            fs::create_dir_all(root.join(directory)).unwrap();
        }
        for (path, contents) in
            [("dev/null", ""), ("dev/ttyS0", ""), ("dev/ttyS1", ""), ("boot_id", "first"), ("bus.conf", BUS_CONFIG)]
        {
            fs::write(root.join(path), contents).unwrap();
        }
        nix::unistd::mkfifo(&root.join("dev/kmsg"), Mode::S_IRWXU).unwrap();
        fs::copy(&sandbox.cluster_file, root.join("boot/cluster.toml")).unwrap();
        let node_name = name.parse().unwrap();
        let key_path = KeyDirectory::in_cluster_dir(&root.join("boot")).node_path(&node_name);
        load_or_issue_node_identity(&sandbox.keys(), &node_name).unwrap().save(&key_path).unwrap();

        let socket_path = root.join("run/bus");
        let bus_daemon = Command::new("dbus-daemon")
            .arg(format!("--config-file={}", root.join("bus.conf").display()))
            .arg(format!("--address=unix:path={}", socket_path.display()))
            .spawn()
            .expect("this test needs dbus-daemon");
        wait_until("the bus listens", || UnixStream::connect(&socket_path).is_ok());
        let kmsg = File::options().read(true).write(true).open(root.join("dev/kmsg")).unwrap();
        let role = ClusterFile::load(&sandbox.cluster_file).unwrap().require_node(&name).unwrap().role;
        Self { initd_requests: spawn_mock_initd(&root, role.serves_gpus()), name, root, kmsg, noded: None, bus_daemon }
    }

    /// Flashes and starts a machine, and waits until it is healthy.
    pub fn boot(sandbox: &Sandbox, number: u8) -> Self {
        let mut machine = Self::flash(sandbox, number);
        machine.start();
        sandbox.wait_for_status(&machine.name, "health", "ok");
        machine
    }

    /// Starts or restarts `noded`.
    pub fn start(&mut self) {
        self.stop();
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.name, "unshare", "--uts", "sh", "-c", START_SCRIPT, "sh"]);
        command.arg(&self.root).arg(get_artifact_path("dist/bin/noded"));
        self.noded = Some(command.env("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/run/bus").spawn().unwrap());
    }

    pub fn stop(&mut self) {
        self.noded.take().iter_mut().for_each(kill_and_wait);
    }

    pub fn bus_address(&self) -> String {
        format!("unix:path={}", self.root.join("run/bus").display())
    }

    /// All network namespaces share one neighbor table of 1,024 entries, to which permanent entries do not count. The
    /// port must be up first, or they would be flushed.
    pub fn add_permanent_neighbors(&self, node_count: u8) {
        let format_entry = |number| {
            format!("neigh add fe80::ff:fe00:{number:x} lladdr 02:00:00:00:00:{number:02x} dev eth0 nud permanent\n")
        };
        let batch_path = self.root.join("neighbors");
        fs::write(&batch_path, (1..=node_count).chain([0xff]).map(format_entry).collect::<String>()).unwrap();
        run_shell(&format!("ip -n {0} link set eth0 up; ip -n {0} -batch {1}", self.name, batch_path.display()));
    }

    fn read_proc_file(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.noded.as_ref().unwrap().id())).unwrap()
    }

    pub fn read_anonymous_kib(&self) -> u64 {
        let status = self.read_proc_file("status");
        status.split_whitespace().skip_while(|word| *word != "RssAnon:").nth(1).unwrap().parse().unwrap()
    }

    /// Returns the CPU time of `noded`'s main thread, which does everything but blocking calls.
    pub fn read_cpu_time(&self) -> Duration {
        Duration::from_nanos(self.read_proc_file("schedstat").split(' ').next().unwrap().parse().unwrap())
    }

    /// Returns an empty string if the file does not exist.
    pub fn read_file(&self, path: &str) -> String {
        fs::read_to_string(self.root.join(path)).unwrap_or_default()
    }

    pub fn has_initd_request(&self, request: &Request) -> bool {
        self.initd_requests.lock().unwrap().contains(request)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.stop();
        kill_and_wait(&mut self.bus_daemon);
    }
}

/// Returns the list to which the mock appends each request.
fn spawn_mock_initd(root: &Path, serves_gpus: bool) -> Arc<Mutex<Vec<Request>>> {
    let listener = UnixListener::bind(root.join("run/initd/control")).unwrap();
    let requests = Arc::new(Mutex::new(Vec::new()));
    let shared_requests = requests.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let Ok(request) = control::read_message(&stream) else { continue };
            let mut requests = shared_requests.lock().unwrap();
            requests.push(request);
            let restart_count = requests.iter().filter(|request| matches!(request, Request::Restart { .. })).count();
            let restarts = restart_count.try_into().unwrap();
            let server =
                ServiceStatus { name: "gpu-serverd".into(), state: State::Ready, pid: None, restarts, last_exit: None };
            let _ = control::write_message(&stream, &Reply::Ok(Vec::from_iter(serves_gpus.then_some(server))));
        }
    });
    requests
}

fn kill_and_wait(child: &mut Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}
