//! A private `gpu-serverd` on a loopback port, with the simulated GPU.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
};

use nix::unistd::Pid;
use outboard_config::{ClusterFile, NewCluster, create_cluster};
use outboard_test_support::{get_artifact_path, get_library_path_with_fabric, isolated_command, retry_until_ok};
use tempfile::TempDir;

use crate::idle_client::IdleClient;

/// The links that work without a VM.
pub const LINKS: [&str; 3] = ["shm", "rdma", "tcp"];

/// Returns the worker's PID if `log_line` is the daemon's record of giving a client to a worker.
pub fn parse_serving_worker(log_line: &str) -> Option<Pid> {
    log_line.split_once(": worker ")?.1.split_once(" serves")?.0.parse().ok().map(Pid::from_raw)
}

pub struct Server {
    pub file: ClusterFile,
    pub address: String,
    /// Exits when its standard input is closed.
    process: Child,
    directory: TempDir,
}

impl Server {
    pub fn start() -> Self {
        Self::start_with(|_| {})
    }

    /// `configure` can change the daemon's command before it starts.
    pub fn start_with(configure: impl FnOnce(&mut Command)) -> Self {
        Self::start_binary(&get_artifact_path("dist/bin/gpu-serverd"), configure)
    }

    /// Like [`Self::start_with`], for the `gpu-serverd` at `binary`.
    pub fn start_binary(binary: &Path, configure: impl FnOnce(&mut Command)) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let cluster = NewCluster { gpu_port: 0, ..NewCluster::default() };
        let file = ClusterFile::load(&create_cluster(&directory.path().join("cluster"), &cluster).unwrap()).unwrap();
        let mut command = isolated_command(binary);
        command.args(["--private", "--config"]).arg(&file.path);
        command.env("LD_LIBRARY_PATH", get_library_path_with_fabric("build/sim"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command.stderr(fs::File::create(directory.path().join("log")).unwrap());
        configure(&mut command);
        let mut process = command.spawn().unwrap();
        let address = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { file, address, process, directory }
    }

    /// Kills the daemon, but not its workers.
    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    /// Waits until a worker has been given a client, and returns the most recent one.
    pub fn find_newest_worker(&self) -> Pid {
        retry_until_ok("a worker in the log", || {
            let log = self.read_log();
            log.lines().rev().find_map(parse_serving_worker).ok_or(log)
        })
    }

    /// Returns a command that runs `build/programs/NAME` as a tenant of this server. `name` can also be an
    /// absolute path. An empty `link` selects the default.
    pub fn program_command(&self, name: &str, link: &str) -> Command {
        let mut command = isolated_command(get_artifact_path("build/programs").join(name));
        command.env("LD_LIBRARY_PATH", get_library_path_with_fabric("dist/lib")).env("OUTBOARD_LINK", link);
        command.env("OUTBOARD_SERVER", &self.address).env("OUTBOARD_IDENTITY", self.file.keys().tenant_path());
        command
    }

    pub fn start_idle_client(&self, link: &str) -> IdleClient {
        IdleClient::start(&mut self.program_command("hold", link))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The server's log:\n{}", self.read_log());
        }
        let _ = self.process.wait();
    }
}
