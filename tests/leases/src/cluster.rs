//! A cluster of `gpu-serverd` processes with simulated GPUs.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use outboard_config::{ClusterFile, Name, NewCluster, create_cluster, load_or_issue_node_identity};
use outboard_identity::{Authority, Identity, Role};
use outboard_lease::{Lease, LeaseClient, Servers};
use outboard_test_support::{
    get_artifact_path, isolated_command, run_expecting_failure, run_expecting_success, wait_until,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::program::InteractiveProgram;

/// The number of log lines that a failed test prints.
const LOG_TAIL_LEN: usize = 60;

pub fn find_free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// The servers are named `gpu0`, `gpu1` and so on, and the node `host` is a VM host. Each GPU has 80 GiB.
pub struct Cluster {
    pub file: ClusterFile,
    gpus_per_server: usize,
    daemons: Vec<Option<Child>>,
    directory: TempDir,
}

impl Cluster {
    /// Starts the servers on loopback. `extra_config` follows the keys of the last server in the cluster file.
    pub fn start(server_count: usize, gpus_per_server: usize, extra_config: &str) -> Self {
        let addresses: Vec<_> = (0..server_count).map(|_| find_free_address()).collect();
        let mut cluster = Self::new(&addresses, gpus_per_server, extra_config);
        (0..server_count).for_each(|index| _ = cluster.spawn_daemon(index, |_| {}));
        cluster.wait_for_servers();
        cluster
    }

    /// Creates the cluster file and the keys, but starts no server.
    pub fn new(addresses: &[SocketAddr], gpus_per_server: usize, extra_config: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = create_cluster(&directory.path().join("cluster"), &NewCluster::default()).unwrap();
        let mut text = String::from("[cluster]\nname = 'test'\n[[node]]\nname = 'host'\nrole = 'vm-host'\n");
        for (index, address) in addresses.iter().enumerate() {
            let (ip, port) = (address.ip(), address.port());
            text +=
                &format!("[[node]]\nname = 'gpu{index}'\nrole = 'gpu-server'\naddress = '{ip}'\ngpu_port = {port}\n");
        }
        fs::write(&path, text + extra_config).unwrap();
        let mut cluster = Self {
            file: ClusterFile::load(&path).unwrap(),
            gpus_per_server,
            daemons: addresses.iter().map(|_| None).collect(),
            directory,
        };
        cluster.edit_config(|text| text);
        cluster
    }

    /// Rewrites the cluster file, and issues a key for each node that has none.
    pub fn edit_config(&mut self, edit: impl FnOnce(String) -> String) {
        fs::write(&self.file.path, edit(self.file.text.clone())).unwrap();
        self.file = ClusterFile::load(&self.file.path).unwrap();
        for node in &self.file.config.nodes {
            load_or_issue_node_identity(&self.file.keys(), &node.name).unwrap();
        }
    }

    /// Returns the path of `name` in the cluster's temporary directory.
    pub fn temp_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The address of the servers' system bus.
    pub fn bus_address(&self) -> String {
        format!("unix:path={}", self.temp_path("bus").display())
    }

    fn server_name(&self, index: usize) -> &str {
        self.file.config.gpu_servers().nth(index).unwrap().name.as_str()
    }

    pub fn state_directory(&self, index: usize) -> PathBuf {
        self.file.dir().join(format!("state/gpus.{}", self.server_name(index)))
    }

    fn machine_name(&self, index: usize) -> String {
        format!("leases{}-{index}", self.directory.path().file_name().unwrap().display())
    }

    fn machine_directory(&self, index: usize) -> PathBuf {
        format!("/dev/shm/outboard-sim-{}", self.machine_name(index)).into()
    }

    /// `fault` is `hang`, `lost`, or empty for none.
    pub fn set_gpu_fault(&self, server_index: usize, gpu_index: usize, fault: &str) {
        fs::write(self.machine_directory(server_index).join(format!("fault-{gpu_index}")), fault).unwrap();
    }

    /// Starts server `index` after applying `configure` to its command. Returns the PID.
    pub fn spawn_daemon(&mut self, index: usize, configure: impl FnOnce(&mut Command)) -> u32 {
        let log = File::options().create(true).append(true).open(self.temp_path("log")).unwrap();
        let mut command = isolated_command(get_artifact_path("dist/bin/gpu-serverd"));
        command
            .args(["--node", self.server_name(index), "--config"])
            .arg(&self.file.path)
            .env("LD_LIBRARY_PATH", get_artifact_path("build/sim"))
            .env("OUTBOARD_SIM_GPUS", self.gpus_per_server.to_string())
            .env("OUTBOARD_SIM_MACHINE", self.machine_name(index))
            .env("DBUS_SYSTEM_BUS_ADDRESS", self.bus_address())
            .env_remove("STATE_DIRECTORY");
        configure(command.stdin(Stdio::null()).stderr(log));
        self.daemons[index].insert(command.spawn().unwrap()).id()
    }

    /// Kills the daemon, but not its workers.
    pub fn kill_daemon(&mut self, index: usize) {
        if let Some(mut daemon) = self.daemons[index].take() {
            let _ = daemon.kill().and_then(|()| daemon.wait());
        }
    }

    /// Kills the daemon if it is running, starts it again, and waits for all servers.
    pub fn restart_daemon(&mut self, index: usize) {
        self.kill_daemon(index);
        self.spawn_daemon(index, |_| {});
        self.wait_for_servers();
    }

    pub fn wait_for_servers(&self) {
        let servers = self.load_servers(Role::Reader);
        let has_gpus = |client: LeaseClient| Ok(!client.status.gpus.is_empty());
        wait_until("the servers", || servers.call_all(None, has_gpus).iter().all(|result| matches!(result, Ok(true))));
    }

    /// Returns the combined log of all servers.
    pub fn read_log(&self) -> String {
        fs::read_to_string(self.temp_path("log")).unwrap_or_default()
    }

    /// Uses the identity that `outboard init` creates for `role`.
    pub fn load_servers(&self, role: Role) -> Servers {
        let identity = Identity::load(&self.file.keys().dir().join(format!("{role}.pem"))).unwrap();
        let addresses = self.file.config.gpu_servers().map(|node| node.gpu_endpoint().to_string()).collect();
        Servers { addresses, tls: identity.client_config().unwrap() }
    }

    /// Issues an identity for the tenant `name`, and returns its path.
    pub fn issue_tenant(&self, name: &str) -> String {
        let (keys, name): (_, Name) = (self.file.keys(), name.parse().unwrap());
        let identity = Authority::load(&keys.authority_path()).unwrap().issue(&name, Role::Tenant).unwrap();
        identity.save(&keys.named_tenant_path(&name)).unwrap();
        keys.named_tenant_path(&name).display().to_string()
    }

    /// Returns every lease with its node name.
    pub fn list_leases(&self) -> Vec<(String, Lease)> {
        let list_server_leases = |mut client: LeaseClient| {
            let leases = client.list_usage()?.into_iter().filter_map(|entry| entry.lease);
            Ok(leases.map(|lease| (client.status.node.clone(), lease)).collect::<Vec<_>>())
        };
        let results = self.load_servers(Role::Reader).call_all(None, list_server_leases);
        results.into_iter().flat_map(Result::unwrap).collect()
    }

    /// Returns an `outboard` command with the space-separated `arguments`. It runs in the test programs' directory.
    pub fn cli_command(&self, arguments: &str) -> Command {
        let mut command = isolated_command(get_artifact_path("dist/bin/outboard"));
        command.args(arguments.split(' ')).env("OUTBOARD_CONFIG", &self.file.path);
        command.current_dir(get_artifact_path("build/programs"));
        command
    }

    /// Asserts that `outboard` succeeds, and returns its standard output.
    #[track_caller]
    pub fn run_cli(&self, arguments: &str) -> String {
        run_expecting_success(&mut self.cli_command(arguments))
    }

    #[track_caller]
    pub fn run_cli_json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run_cli(&format!("{arguments} --json"))).unwrap()
    }

    #[track_caller]
    pub fn assert_cli_fails(&self, arguments: &str, expected_message: &str) {
        run_expecting_failure(&mut self.cli_command(arguments), expected_message);
    }

    /// Starts the `hold` program, which allocates 64 MiB on its first device. `arguments` precede the program's name.
    #[track_caller]
    pub fn start_program(&self, arguments: &str) -> InteractiveProgram {
        let mut command = self.cli_command(&format!("{arguments} -- ./hold 64"));
        let mut program = InteractiveProgram::spawn(command.stderr(Stdio::null()));
        assert_eq!(program.read_line(), "ready");
        program
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for index in 0..self.daemons.len() {
            self.kill_daemon(index);
            let _ = fs::remove_dir_all(self.machine_directory(index));
        }
        if std::thread::panicking() {
            let log = self.read_log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("End of the server log:\n{}", lines[lines.len().saturating_sub(LOG_TAIL_LEN)..].join("\n"));
        }
    }
}
