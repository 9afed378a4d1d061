//! One process of the load program, which checks its own results.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::{Child, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    time::Duration,
};

use nix::unistd::Pid;
use outboard_test_support::{
    count_open_descriptors, count_threads, find_live_process, find_processes_by_name, get_artifact_path, get_child_pid,
    isolated_command, wait_until,
};

use crate::{
    files::{get_fabric_outage_path, get_path, read_file, write_cluster_file},
    network::Network,
    server::{TestServer, list_workers},
};

/// Longer than any fault that a client survives, and than the reconnect timeout.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Client {
    pub program: Pid,
    pub worker: Pid,
    /// `outboard run`, which either starts the program as a child or replaces itself with it.
    launcher: Child,
    /// Receives one message for each round that the program reports.
    completed_rounds: Receiver<()>,
    log_name: String,
    initial_resources: [usize; 4],
}

impl Client {
    pub fn start(server: &TestServer, index: u8, link: &str, is_leased: bool, seed: u16) -> Self {
        let (address, log_name) = (Network::get_client_address(index), format!("client-{index}.log"));
        let (_daemon, previous_worker_count) = (server.daemon.read(), list_workers(&address).len());
        let mut command = isolated_command(get_artifact_path("dist/bin/outboard"));
        command.args(["run", "--link", link, "--config"]).arg(write_cluster_file(&address));
        if is_leased || server.has_swap {
            let share: &[_] = if server.has_swap { &["100MiB", "--swappable"] } else { &["1GiB"] };
            command.args(["--gpus", "1", "--term", &server.lease_seconds.to_string(), "--gpu-memory"]).args(share);
        }
        let constant_mib = if server.has_swap { "16" } else { "1" };
        command.arg("--").arg(get_artifact_path("build/programs/load")).args([&seed.to_string(), constant_mib]);
        command.env("LD_LIBRARY_PATH", get_artifact_path("build/fabric"));
        command.env("FABRIC_OUTAGE_FILE", get_fabric_outage_path(index));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(fs::File::create(get_path(&log_name)).unwrap());
        let mut launcher = command.spawn().unwrap();
        let (stdout, (sender, completed_rounds)) = (BufReader::new(launcher.stdout.take().unwrap()), mpsc::channel());
        std::thread::spawn(move || stdout.lines().try_for_each(|_| sender.send(())));
        let launcher_pid = get_child_pid(&launcher);
        let (program, worker, initial_resources) = (launcher_pid, launcher_pid, [usize::MAX; 4]);
        let mut client = Self { program, worker, launcher, completed_rounds, log_name, initial_resources };
        client.assert_progress();
        let is_launcher_child =
            |&pid: &Pid| find_live_process(pid).is_some_and(|process| process.parent == launcher_pid);
        client.program = find_processes_by_name("load").into_iter().find(is_launcher_child).unwrap_or(launcher_pid);
        // The daemon logs the worker only after the worker has started serving.
        wait_until("the daemon to log the worker", || list_workers(&address).len() > previous_worker_count);
        client.worker = list_workers(&address).pop().unwrap();
        client.initial_resources = client.count_resources();
        client
    }

    fn read_log(&self) -> String {
        read_file(&self.log_name)
    }

    fn count_resources(&self) -> [usize; 4] {
        let Self { program, worker, .. } = *self;
        [count_open_descriptors(program), count_threads(program), count_open_descriptors(worker), count_threads(worker)]
    }

    fn send_requests(&self, requests: &[u8]) {
        // If the program has exited, the missing response reports that, with its log.
        let _ = self.launcher.stdin.as_ref().unwrap().write_all(requests);
    }

    pub fn wait_for_response(&self) {
        let response = self.completed_rounds.recv_timeout(PROGRESS_TIMEOUT);
        response.unwrap_or_else(|error| panic!("no progress ({error}): {}", self.read_log()));
    }

    pub fn prepare_page_fetch(&self) {
        self.send_requests(b"f");
        self.wait_for_response();
    }

    /// Returns once the program is blocked in a page fault. It responds when it has checked the pages.
    pub fn start_page_fetch(&self) {
        self.send_requests(b"?");
        // The file starts with -1 while the thread is blocked outside a system call. See proc_pid_syscall(5).
        let read_system_call = || fs::read_to_string(format!("/proc/{}/syscall", self.program)).unwrap();
        wait_until("the program to block in a page fault", || read_system_call().starts_with("-1"));
    }

    /// Asserts that the program completes rounds that start after this call, and that neither the program nor its
    /// worker leaks descriptors or threads.
    pub fn assert_progress(&self) {
        self.send_requests(b"???");
        (0..3).for_each(|_| self.wait_for_response());
        let (initial, current) = (self.initial_resources, self.count_resources());
        let is_bounded =
            current.iter().zip(initial).all(|(&count, initial)| count <= initial.saturating_mul(2).max(32));
        assert!(is_bounded, "descriptor and thread counts grew from {initial:?} to {current:?}");
    }

    /// Waits for the program and its worker to exit, and returns whether the program succeeded.
    fn wait_for_exit(&mut self) -> bool {
        let response = self.completed_rounds.recv_timeout(PROGRESS_TIMEOUT);
        assert_eq!(response, Err(RecvTimeoutError::Disconnected), "the program did not exit: {}", self.read_log());
        wait_until("the worker to exit", || find_live_process(self.worker).is_none());
        wait_until("`outboard run` to exit", || self.launcher.try_wait().unwrap().is_some());
        self.launcher.wait().unwrap().success()
    }

    /// Stops the program, asserts that it succeeded, and returns its log.
    pub fn finish(mut self) -> String {
        drop(self.launcher.stdin.take());
        assert!(self.wait_for_exit(), "{}", self.read_log());
        self.read_log()
    }

    /// Asserts that the program fails, with `expected_phrases` in its log and no wrong result. Returns the log.
    pub fn assert_fails(mut self, expected_phrases: &[&str]) -> String {
        let (has_succeeded, log) = (self.wait_for_exit(), self.read_log());
        let is_failed_check = |line: &str| line.contains(".cpp:") || line.contains(".h:");
        let has_wrong_result = log.lines().any(|line| is_failed_check(line) && !line.contains("DevicesUnavailable"));
        assert!(!has_succeeded && !has_wrong_result, "{log}");
        assert!(expected_phrases.iter().all(|phrase| log.contains(phrase)), "{log}");
        log
    }
}
