//! What happens to one end of a link when the other exits or is idle. `tests/gpu` measures how long each takes.

use std::{fs, io, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use outboard_remote_tests::{LINKS, Server};
use outboard_test_support::{find_live_process, get_child_pid, get_repository_path, run_and_capture, wait_until};

#[test]
fn worker_exits_when_client_is_killed() {
    for link in LINKS {
        let server = Server::start();
        let (mut client, worker) = (server.start_idle_client(link), server.find_newest_worker());
        client.process.kill().unwrap();
        wait_until("the worker to be reaped", || kill(worker, None).is_err());
    }
}

#[test]
fn killed_worker_is_reported_once() {
    for link in LINKS {
        let server = Server::start();
        let (mut client, worker) = (server.start_idle_client(link), server.find_newest_worker());
        kill(worker, Signal::SIGKILL).unwrap();
        wait_until("the worker to exit", || find_live_process(worker).is_none());
        assert_eq!([client.launch(), client.launch()], ["cudaErrorDevicesUnavailable"; 2]);
        assert!(client.process.wait().unwrap().success());
        let stderr = io::read_to_string(client.process.stderr.take().unwrap()).unwrap();
        assert!(stderr.lines().count() == 1 && stderr.contains("lost the GPU"), "{stderr}");
    }
}

#[test]
fn program_outlives_daemon() {
    for link in LINKS {
        let mut server = Server::start();
        let mut client = server.start_idle_client(link);
        server.kill();
        assert_eq!([client.launch(), client.launch()], ["cudaSuccess"; 2], "{link}");
    }
}

#[test]
fn closing_descriptors_gives_cuda_error() {
    let (server, directory) = (Server::start(), tempfile::tempdir().unwrap());
    let script = get_repository_path("tests/remote/close_descriptors.py");
    // The first range excludes the high numbers that most of the client's descriptors have.
    for (link, range_end) in LINKS.into_iter().flat_map(|link| [(link, "256"), (link, "2048")]) {
        let mut command = server.program_command("/usr/bin/timeout", link);
        command.arg("100").arg(&script).arg(range_end).env("TMPDIR", directory.path());
        let (status, log) =
            run_and_capture(&mut command).unwrap_or_else(|output| panic!("{link}, {range_end}: {output:?}"));
        assert_eq!(status, "46\n", "{link}, {range_end}: {log}");
        assert!(log.contains("the program closed the client's file descriptors"), "{link}, {range_end}: {log}");
        let worker = server.find_newest_worker();
        wait_until("the worker to exit", || find_live_process(worker).is_none());
    }
}

/// Returns each thread's scheduler statistics, which change whenever the thread runs.
fn read_schedstats(pid: Pid) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap()).collect()
}

#[test]
fn idle_link_uses_no_cpu() {
    for link in LINKS {
        let server = Server::start();
        let (mut client, worker) = (server.start_idle_client(link), server.find_newest_worker());
        let pids = [get_child_pid(&client.process), worker];
        wait_until("the client and the worker to stop running", || {
            let before = pids.map(read_schedstats);
            std::thread::sleep(Duration::from_millis(300));
            pids.map(read_schedstats) == before
        });
        assert_eq!(client.launch(), "cudaSuccess");
    }
}

#[test]
fn worker_has_no_privileges() {
    let server = Server::start();
    let (_client, worker) = (server.start_idle_client("shm"), server.find_newest_worker());
    let status = procfs::process::Process::new(worker.as_raw()).unwrap().status().unwrap();
    assert_eq!((status.seccomp, status.nonewprivs, status.capeff), (Some(2), Some(1), 0));
    assert!(![status.ruid, status.euid, status.suid, status.fuid].contains(&0), "{status:?}");
}

#[test]
fn eight_large_gpus_fit_in_one_window() {
    let server = Server::start_with(|command| {
        command.envs([("OUTBOARD_SIM_GPUS", "8"), ("OUTBOARD_SIM_MEMORY", "294912")]);
    });
    run_and_capture(
        server.program_command("/usr/bin/python3", "tcp").arg(get_repository_path("tests/remote/fill_gpus.py")),
    )
    .unwrap();
}
