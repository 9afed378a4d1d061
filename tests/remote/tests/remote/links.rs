//! Link selection, and the cost of RDMA. The modelled fabric provides the adapters.

use std::{fs, io, os::unix::process::CommandExt, path::Path, process::Command};

use nix::libc;
use outboard_link::{LinkKind, settings::ClientFile};
use outboard_remote_tests::Server;
use outboard_test_support::{get_artifact_path, run_and_capture, run_expecting_failure, run_expecting_success};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// Runs `command` with info logging, and returns its standard error.
fn run_and_get_log(command: &mut Command) -> String {
    run_and_capture(command.env("OUTBOARD_LOG", "info")).unwrap().1
}

/// The demo with the default link, as if on another machine: it cannot create a Unix socket, so it cannot use shm.
fn create_remote_demo(server: &Server) -> Command {
    let is_unix = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::AF_UNIX as u64).unwrap();
    let rules = [(libc::SYS_socket, vec![SeccompRule::new(vec![is_unix]).unwrap()])].into();
    let (deny, architecture) = (SeccompAction::Errno(libc::EACCES as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, deny, architecture).unwrap();
    let filter = BpfProgram::try_from(filter).unwrap();
    let mut demo = server.program_command("demo", "");
    // SAFETY: applying a filter makes two system calls and does not allocate.
    unsafe { demo.pre_exec(move || seccompiler::apply_filter(&filter).map_err(|_| io::Error::last_os_error())) };
    demo
}

#[test]
fn remote_program_prefers_rdma() {
    let log = run_and_get_log(&mut create_remote_demo(&Server::start()));
    assert!(log.contains(" over rdma") && !log.contains("using TCP"), "{log}");
}

#[test]
fn tcp_fallback_logs_its_cause() {
    let invalid_library = tempfile::tempdir().unwrap();
    fs::write(invalid_library.path().join("libibverbs.so.1"), "").unwrap();
    let path_without_verbs =
        |directory| std::env::join_paths([get_artifact_path(directory), invalid_library.path().into()]).unwrap();
    let server = Server::start();
    let server_without_verbs =
        Server::start_with(|command| _ = command.env("LD_LIBRARY_PATH", path_without_verbs("build/sim")));
    for (server, variable, value, cause) in [
        (&server, "LD_LIBRARY_PATH", path_without_verbs("dist/lib"), "used: libibverbs.so.1 cannot be loaded; install"),
        (&server_without_verbs, "FABRIC_GB_PER_S", "0".into(), "on the server, libibverbs.so.1 cannot be loaded"),
        (&server, "FABRIC_LOCKED_MIB", "1".into(), "ulimit -l"),
        (&server, "FABRIC_OUTAGE_FILE", "/".into(), "the server's adapter does not answer"),
    ] {
        let log = run_and_get_log(create_remote_demo(server).env(variable, &value));
        assert!(log.contains("using TCP, since") && log.contains(cause) && log.contains(" over tcp"), "{log}");
        run_expecting_failure(server.program_command("demo", "rdma").env(variable, &value), cause);
    }
}

/// Writes `client.toml` in `directory`, and returns a demo command that has no server or identity variable.
fn create_demo_with_client_file(server: &Server, directory: &Path) -> Command {
    fs::copy(server.file.keys().tenant_path(), directory.join("key.pem")).unwrap();
    let servers = vec![server.address.clone()];
    let file = ClientFile { servers, identity: "key.pem".into(), link: Some(LinkKind::Rdma), lease: None };
    fs::write(directory.join("client.toml"), file.to_toml()).unwrap();
    let mut demo = server.program_command("demo", "");
    demo.env_remove("OUTBOARD_SERVER").env_remove("OUTBOARD_IDENTITY");
    demo
}

#[test]
fn client_file_replaces_variables() {
    let (server, directory) = (Server::start(), tempfile::tempdir().unwrap());
    let (mut demo, path) =
        (create_demo_with_client_file(&server, directory.path()), directory.path().join("client.toml"));
    assert!(run_and_get_log(demo.env("OUTBOARD_CLIENT", &path)).contains(" over rdma"));
    assert!(run_and_get_log(demo.env("OUTBOARD_LINK", "tcp")).contains(" over tcp"));
    fs::write(&path, "version = 1\nservers = 3\n").unwrap();
    run_expecting_failure(&mut demo, "client.toml: line 2: invalid type");
}

#[test]
fn client_file_is_found_in_system_directory() {
    let (server, directory) = (Server::start(), tempfile::tempdir().unwrap());
    let mut demo = create_demo_with_client_file(&server, directory.path());
    assert!(run_and_get_log(demo.env("OUTBOARD_SYSTEM_CONFIG_DIR", directory.path())).contains(" over rdma"));
}

/// Returns the number from the line `LABEL: NUMBER` in `output`.
fn parse_metric(output: &str, label: &str) -> f64 {
    let value = output.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix(": ")?.parse().ok());
    value.unwrap_or_else(|| panic!("no {label} in {output}"))
}

#[test]
fn pinned_memory_is_not_copied() {
    let server = Server::start();
    let measure_megabytes = |max_locked_mib| {
        let mut program = server.program_command("cases", "rdma");
        program.arg("pinned-copies").env("OUTBOARD_STATS", "1").env("FABRIC_LOCKED_MIB", max_locked_mib);
        let (_, stats) = run_and_capture(&mut program).unwrap();
        ["sent directly", "copied", "over tcp"].map(|path| parse_metric(&stats, &format!("rdma bytes {path}")) / 1e6)
    };
    let [direct, copied, over_tcp] = measure_megabytes("1000");
    assert!(direct > 300.0 && copied == 0.0 && over_tcp == 0.0, "{direct}, {copied}, {over_tcp}");
    // Memory that cannot be locked uses TCP.
    let [direct, copied, over_tcp] = measure_megabytes("5");
    assert!(copied == 0.0 && over_tcp > 300.0, "{direct}, {copied}, {over_tcp}");
}

#[test]
fn modelled_fabric_applies_its_settings() {
    let server = Server::start();
    let mut bench = server.program_command(get_artifact_path("target/release/bench-link").to_str().unwrap(), "rdma");
    let output = run_expecting_success(bench.env("FABRIC_ROUND_TRIP_US", "20000").env("FABRIC_GB_PER_S", "0.2"));
    // The settings are slow enough that a busy machine adds little, and no machine can beat them.
    assert!((20_000.0..39_000.0).contains(&parse_metric(&output, "round trip, us")), "{output}");
    for label in ["pinned upload, MB/s", "pinned download, MB/s"] {
        assert!((50.0..200.0).contains(&parse_metric(&output, label)), "{output}");
    }
}
