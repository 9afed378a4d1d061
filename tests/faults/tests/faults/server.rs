//! The server under test, and the checks for leaked resources.

use std::{fs, process::Child, sync::Arc, time::Duration};

use nix::{
    mount::{MsFlags, mount},
    unistd::Pid,
};
use outboard_config::{NewCluster, create_cluster};
use outboard_remote_tests::parse_serving_worker;
use outboard_test_support::{
    find_live_process, find_processes_by_name, get_artifact_path, get_library_path_with_fabric, isolated_command,
    wait_until,
};
use parking_lot::RwLock;

use crate::{
    files::{DAEMON_LOG, TEST_DIRECTORY, get_path, read_file, write_cluster_file},
    network::{Network, SERVER_ADDRESS, SERVER_PORT},
};

pub struct TestServer {
    pub network: Arc<Network>,
    /// A lease whose release request was lost expires after this time.
    pub lease_seconds: u64,
    /// Every client then has a swappable lease, and they do not all fit on the GPU.
    pub has_swap: bool,
    /// A starting client holds the read lock, because it has no connection to resume after a restart.
    pub daemon: RwLock<Child>,
}

fn start_daemon(has_swap: bool) -> Child {
    let count_starts = || read_file(DAEMON_LOG).matches("listening on").count();
    let previous_starts = count_starts();
    let mut command = isolated_command(get_artifact_path("dist/bin/gpu-serverd"));
    command.arg("--config").arg(get_path(&format!("{SERVER_ADDRESS}.toml")));
    command.env("LD_LIBRARY_PATH", get_library_path_with_fabric("build/sim"));
    if has_swap {
        command.env("OUTBOARD_SIM_MACHINE", "faults").env("OUTBOARD_SIM_MEMORY", "195");
    }
    let log = fs::File::options().append(true).create(true).open(get_path(DAEMON_LOG)).unwrap();
    let daemon = command.stderr(log).spawn().unwrap();
    wait_until("the daemon to listen", || count_starts() > previous_starts);
    daemon
}

/// Runs `outboard gpu`, and returns its output or its error message.
pub fn run_gpu_command(arguments: &[&str]) -> Result<String, String> {
    let mut command = isolated_command(get_artifact_path("dist/bin/outboard"));
    let output = command
        .arg("gpu")
        .args(arguments)
        .arg("--config")
        .arg(get_path(&format!("{SERVER_ADDRESS}.toml")))
        .output()
        .unwrap();
    let to_text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(to_text(output.stdout)) } else { Err(to_text(output.stderr)) }
}

/// Returns the workers that have served a client whose address contains `client_address`, oldest first.
pub fn list_workers(client_address: &str) -> Vec<Pid> {
    read_file(DAEMON_LOG)
        .lines()
        .filter(|line| line.contains(client_address))
        .filter_map(parse_serving_worker)
        .collect()
}

/// Counts the TCP sockets in this network namespace that a process has open. Other sockets have no inode.
fn count_open_tcp_sockets() -> usize {
    let tables = [procfs::net::tcp(), procfs::net::tcp6()];
    tables.into_iter().flatten().flatten().filter(|socket| socket.inode != 0).count()
}

impl TestServer {
    pub fn start(client_count: u8, seed: u64, lease_seconds: u64, has_swap: bool) -> Self {
        for directory in ["/run", "/dev/shm"] {
            mount(Some("none"), directory, Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
        }
        create_cluster(TEST_DIRECTORY.as_ref(), &NewCluster { gpu_port: SERVER_PORT, ..NewCluster::default() })
            .unwrap();
        if has_swap {
            let keys = "\ngpu_swap = '2GiB'\ngpu_swap_reserve = '20MiB'\ngpu_port";
            fs::write(get_path("cluster.toml"), read_file("cluster.toml").replace("\ngpu_port", keys)).unwrap();
        }
        write_cluster_file(SERVER_ADDRESS);
        Self {
            network: Network::start(client_count, seed),
            lease_seconds,
            has_swap,
            daemon: RwLock::new(start_daemon(has_swap)),
        }
    }

    pub fn restart_daemon(&self, downtime: Duration) {
        let mut daemon = self.daemon.write();
        daemon.kill().unwrap();
        daemon.wait().unwrap();
        std::thread::sleep(downtime);
        *daemon = start_daemon(self.has_swap);
    }

    /// After all clients have exited, asserts that none of their workers, leases or sockets remains.
    pub fn assert_no_leaks(&self) {
        wait_until("every worker to exit", || list_workers("").into_iter().all(|pid| find_live_process(pid).is_none()));
        wait_until("only the spare worker to remain", || find_processes_by_name("gpu-worker").len() <= 1);
        wait_until("every lease to end", || {
            run_gpu_command(&["leases", "--json"]).is_ok_and(|text| text.trim() == "[]")
        });
        wait_until("only the listening socket to remain", || count_open_tcp_sockets() == 1);
    }
}
