//! A cluster of two VM hosts in private namespaces, with the real `noded`, `vm-agent` and CLI and a mock of `initd`.
//!
//! The hosts have no KVM. A VM whose disk is ready therefore waits with [`DISK_READY`] in its detail, and `qemu-img`
//! reads and writes the disk in place of a guest.

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use outboard_appliance::control::{self, Reply, Request, ServiceStatus, State};
use outboard_config::{KeyDirectory, NewCluster, create_cluster, load_or_issue_node_identity};
use outboard_test_support::{
    NamespaceUser, get_artifact_path, get_repository_path, isolated_command, retry_until_ok, run_and_capture,
    run_expecting_success, run_in_namespaces_as, run_shell,
};

pub const DISK_READY: &str = "the host has no KVM";
/// The byte that the image `base.img` is filled with.
pub const IMAGE_FILL: u8 = 1;
/// A short path for the test's directory, because the path of a Unix socket is limited to 107 bytes.
const DIRECTORY: &str = "/run/test";

pub struct Cluster(());

/// Returns the entry of the VM `a` on `host`.
pub fn format_vm(host: &str) -> String {
    format!("[[vm]]\nname = 'a'\nhost = '{host}'\nimage = 'base.img'\ndisk = '8MiB'\n")
}

/// Returns the entry of the host `h{number}`.
pub fn format_host(number: u8) -> String {
    format!(
        "[[node]]\nname = 'h{number}'\nrole = 'vm-host'\naddress = '192.0.2.1{number}'\n\
         link = [{{ name = 'eth0', addresses = ['192.0.2.1{number}/24'] }}]\n"
    )
}

/// Calls `test_body` with the hosts `h1` and `h2`, which both have the image, once the VM `a` has its disk on `h1`.
/// The files and logs stay in `build/vms/TEST_NAME`.
pub fn run_with_cluster(test_body: impl FnOnce(&Cluster)) {
    run_in_namespaces_as(NamespaceUser::MappedRoot, || {
        let directory = get_repository_path("build/vms").join(thread::current().name().unwrap());
        let _ = fs::remove_dir_all(&directory);
        fs::create_dir_all(&directory).unwrap();
        run_shell(&format!("mount -t tmpfs tmpfs /run; mkdir {DIRECTORY}"));
        run_expecting_success(Command::new("mount").arg("--bind").arg(&directory).arg(DIRECTORY));
        run_shell("ip link set lo up; ip link add br0 up type bridge; ip address add 192.0.2.1/24 dev br0");

        let cluster = Cluster(());
        create_cluster(DIRECTORY.as_ref(), &NewCluster::default()).unwrap();
        cluster.write_config(&format_vm("h1"));
        cluster.write_raw_image("base.img", IMAGE_FILL);
        [1, 2].into_iter().for_each(|number| cluster.start_host(number));
        // One push for each host, because a retry would replace the image that the disk on `h1` is based on.
        for host in ["h2", "h1"] {
            retry_until_ok("the host to start", || cluster.try_run(&format!("image push base.img --host {host}")));
        }
        cluster.wait_for_output("vm list", DISK_READY);
        test_body(&cluster);
    });
}

impl Cluster {
    pub fn path(&self, relative: &str) -> PathBuf {
        PathBuf::from(DIRECTORY).join(relative)
    }

    /// Writes a cluster file with both hosts, followed by `vms`.
    pub fn write_config(&self, vms: &str) {
        let text = format!("[cluster]\nname = 'lab'\n{}{}{vms}", format_host(1), format_host(2));
        fs::write(self.path("cluster.toml"), text).unwrap();
    }

    /// Applies a file with `vms`, keeping the `[[revoked]]` tables that earlier applies have appended.
    #[track_caller]
    pub fn apply(&self, vms: &str) {
        self.try_apply(vms).unwrap();
    }

    pub fn try_apply(&self, vms: &str) -> Result<String, String> {
        let text = fs::read_to_string(self.path("cluster.toml")).unwrap();
        self.write_config(&[vms, text.find("[[revoked]]").map_or("", |index| &text[index..])].concat());
        self.try_run("config apply --yes")
    }

    /// Connects `host` to the bridge, or disconnects it.
    pub fn set_connected(&self, host: &str, is_connected: bool) {
        run_shell(&format!("ip link set {host} {}", if is_connected { "master br0" } else { "nomaster" }));
    }

    /// Starts the host `h{number}`, as if it were flashed with the current cluster file.
    #[expect(clippy::zombie_processes, reason = "the daemons end with the PID namespace")]
    pub fn start_host(&self, number: u8) {
        let name = format!("h{number}");
        let root = self.path(&name);
        run_shell(&format!(
            "ip netns add {name}; ip link add {name} up master br0 type veth peer name eth0 netns {name}
            mkdir -p {DIRECTORY}/{name}/boot {DIRECTORY}/{name}/run/initd; cp {DIRECTORY}/cluster.toml {DIRECTORY}/{name}/boot"
        ));
        let node = name.parse().unwrap();
        let identity = load_or_issue_node_identity(&KeyDirectory::in_cluster_dir(DIRECTORY.as_ref()), &node).unwrap();
        identity.save(&KeyDirectory::in_cluster_dir(&root.join("boot")).node_path(&node)).unwrap();
        start_mock_initd(UnixListener::bind(root.join("run/initd/control")).unwrap());

        let log = File::create(self.path(&format!("{name}.log"))).unwrap();
        let mut command = isolated_command("ip");
        command.args(["netns", "exec", &name, "unshare", "--uts"]).arg(get_repository_path("tests/vms/start-host.sh"));
        command
            .arg(root)
            .arg(&name)
            .arg(get_artifact_path("dist/bin"))
            .arg(get_repository_path("tests/compat/bus.conf"));
        command.env_remove("DBUS_SYSTEM_BUS_ADDRESS").stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
    }

    /// Runs `outboard` with `arguments`, split at whitespace. Returns all of its output, as an error if it fails.
    pub fn try_run(&self, arguments: &str) -> Result<String, String> {
        let mut command = isolated_command(get_artifact_path("dist/bin/outboard"));
        command.args(arguments.split_whitespace()).env("OUTBOARD_CONFIG", self.path("cluster.toml"));
        let join = |(stdout, stderr): (String, String)| stdout + &stderr;
        run_and_capture(command.current_dir(DIRECTORY)).map(join).map_err(join)
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        self.try_run(arguments).unwrap_or_else(|output| panic!("`outboard {arguments}` failed: {output}"))
    }

    #[track_caller]
    pub fn expect_failure(&self, arguments: &str, expected: &str) {
        let output = self.try_run(arguments).expect_err("the command should fail");
        assert!(output.contains(expected), "`outboard {arguments}` printed: {output}");
    }

    /// Repeats a command, whether or not it succeeds, until its output contains `expected`.
    #[track_caller]
    pub fn wait_for_output(&self, arguments: &str, expected: &str) {
        retry_until_ok(&format!("`outboard {arguments}` to print {expected:?}"), || {
            let (Ok(output) | Err(output)) = self.try_run(arguments);
            if output.contains(expected) { Ok(()) } else { Err(output) }
        });
    }

    /// Returns the path of the disk of the VM `a` on `host`.
    pub fn get_disk_path(&self, host: &str) -> PathBuf {
        self.path(&format!("{host}/var/lib/outboard/vms.1/vms/a/disk.qcow2"))
    }

    fn write_raw_image(&self, name: &str, fill: u8) {
        let mut image = vec![fill; 5 << 20];
        image[510..512].copy_from_slice(&[0x55, 0xaa]);
        fs::write(self.path(name), image).unwrap();
    }

    /// Fills the start of the disk on `host` with `fill`.
    pub fn write_disk(&self, host: &str, fill: u8) {
        self.write_raw_image("written.img", fill);
        let disk = self.get_disk_path(host);
        run_shell(&format!("qemu-img convert -n -f raw -O qcow2 {DIRECTORY}/written.img {}", disk.display()));
    }

    #[track_caller]
    pub fn assert_disk_contents(&self, host: &str, fill: u8) {
        self.write_raw_image("expected.img", fill);
        run_shell(&format!("qemu-img compare {DIRECTORY}/expected.img {}", self.get_disk_path(host).display()));
    }
}

fn start_mock_initd(listener: UnixListener) {
    let agent = ServiceStatus { name: "vm-agent".into(), state: State::Ready, pid: None, restarts: 0, last_exit: None };
    let reply: Reply = Ok(vec![agent]);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let _ = control::read_message::<Request>(&stream).and_then(|_| control::write_message(&stream, &reply));
        }
    });
}
