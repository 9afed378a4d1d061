//! How `outboard run` and `gpu-serverd` respond to signals.

use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use nix::sys::signal::{SigHandler, Signal, kill, killpg, signal};
use nix::unistd::Pid;
use outboard_lease_tests::{Cluster, InteractiveProgram, find_free_address};
use outboard_test_support::{find_live_process, get_child_pid, wait_until};

/// Sets the disposition that `command` inherits for `number`.
fn set_disposition(command: &mut Command, number: Signal, handler: SigHandler) -> &mut Command {
    // SAFETY: `signal` is async-signal-safe, and the callers install no handler.
    unsafe { command.pre_exec(move || Ok(signal(number, handler).map(drop)?)) }
}

/// Runs `hold` under a lease with `ttl_seconds`, after the shell commands in `prologue`.
fn start_job(cluster: &Cluster, ttl_seconds: u32, prologue: &str) -> InteractiveProgram {
    let mut command = cluster.cli_command(&format!("run --gpus 1 --term {ttl_seconds} -- sh -c"));
    command.arg(format!("{prologue}\nexec ./hold 16"));
    let mut program = InteractiveProgram::spawn(set_disposition(&mut command, Signal::SIGINT, SigHandler::SigDfl));
    assert_eq!(program.read_line(), "ready");
    program
}

fn find_keepalive(job: &InteractiveProgram) -> Option<Pid> {
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.process.id())).unwrap();
    let mut pids = children.split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap()));
    pids.find(|pid| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with(b"outboard\0gpu\0")))
}

/// Sends SIGTERM to `outboard run`, which forwards it to the program, and to its keepalive process.
fn terminate_job(job: &InteractiveProgram) {
    for pid in [find_keepalive(job).unwrap(), get_child_pid(&job.process)] {
        kill(pid, Signal::SIGTERM).unwrap();
    }
}

/// Returns once a lease with `ttl_seconds` that nobody renews has expired.
fn wait_for_expiry(cluster: &Cluster, ttl_seconds: u32) {
    cluster.run_cli(&format!("gpu lease timer --term {ttl_seconds}"));
    wait_until("the expiry", || cluster.list_leases().iter().all(|(_, lease)| lease.holder != "timer"));
}

#[test]
fn job_that_handles_sigterm_keeps_lease() {
    let cluster = Cluster::start(1, 2, "");
    let mut job = start_job(&cluster, 5, "trap '' TERM");
    terminate_job(&job);
    wait_for_expiry(&cluster, 6);
    assert!(job.can_launch());
}

#[test]
fn job_that_dies_from_sigterm_releases_lease() {
    let cluster = Cluster::start(1, 1, "");
    let job = start_job(&cluster, 3600, "");
    terminate_job(&job);
    drop(job);
    assert_eq!(cluster.list_leases(), []);
}

#[test]
fn killed_keepalive_is_restarted() {
    let cluster = Cluster::start(1, 1, "");
    let job = start_job(&cluster, 3600, "");
    let killed_pid = find_keepalive(&job).unwrap();
    kill(killed_pid, Signal::SIGKILL).unwrap();
    wait_until("a new keepalive process", || find_keepalive(&job).is_some_and(|pid| pid != killed_pid));
    drop(job);
    assert_eq!(cluster.list_leases(), []);
}

#[test]
fn run_dies_from_signal_that_killed_program() {
    let cluster = Cluster::start(1, 1, "");
    let mut job = start_job(&cluster, 3600, "");
    let _input = job.process.stdin.take();
    kill(get_child_pid(&job.process), Signal::SIGINT).unwrap();
    assert_eq!(job.process.wait().unwrap().signal(), Some(Signal::SIGINT as i32));
    assert_eq!(cluster.list_leases(), []);
}

#[test]
fn run_exits_if_sigchld_is_ignored() {
    let cluster = Cluster::start(1, 1, "");
    let mut command = cluster.cli_command("run --gpus 1 -- sh -c");
    set_disposition(command.arg("sleep 0.2; exit 7"), Signal::SIGCHLD, SigHandler::SigIgn);
    let mut child =
        scopeguard::guard(command.spawn().unwrap(), |mut child| _ = child.kill().and_then(|()| child.wait()));
    wait_until("`outboard run` to exit", || child.try_wait().unwrap().is_some());
    assert_eq!(child.wait().unwrap().code(), Some(7));
}

#[test]
fn workers_survive_sigint_to_daemon_group() {
    let mut cluster = Cluster::new(&[find_free_address()], 1, "");
    let daemon_pid = cluster.spawn_daemon(0, |command| {
        set_disposition(command.process_group(0), Signal::SIGINT, SigHandler::SigDfl);
    });
    let daemon_pid = Pid::from_raw(daemon_pid.cast_signed());
    cluster.wait_for_servers();
    let mut program = cluster.start_program("run");
    killpg(daemon_pid, Signal::SIGINT).unwrap();
    wait_until("the daemon to exit", || find_live_process(daemon_pid).is_none());
    assert!(program.can_launch());
}
