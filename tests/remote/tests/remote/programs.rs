//! Ordinary CUDA programs that check their own results.

use std::process::Command;

use outboard_remote_tests::{LINKS, Server};
use outboard_test_support::{
    get_artifact_path, get_library_path_with_fabric, isolate_environment, isolated_command, run_and_capture,
    run_expecting_success,
};

/// Runs each case of `build/programs/cases` in its own process, and reports all failures.
fn assert_all_cases_pass(link: &str) {
    let case_names = run_expecting_success(isolated_command(get_artifact_path("build/programs/cases")).arg("--list"));
    assert!(case_names.contains("launches-behind-wait"), "{case_names}");
    let server = Server::start();
    let describe_failure = |name: &str| match run_and_capture(
        server.program_command("cases", link).arg(name).env("OUTBOARD_STATS", "1"),
    ) {
        Ok((_, stderr)) if stderr.contains("posted calls that failed: 0\n") => None,
        Ok((stdout, stderr)) | Err((stdout, stderr)) => Some(format!("{name}:\n{stdout}{stderr}")),
    };
    let failures: Vec<_> = case_names.lines().filter_map(describe_failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(server.read_log().contains(&format!(" over {link}")));
}

#[test]
fn all_cases_pass_over_shm() {
    assert_all_cases_pass("shm");
}

#[test]
fn all_cases_pass_over_rdma() {
    assert_all_cases_pass("rdma");
}

#[test]
fn all_cases_pass_over_tcp() {
    assert_all_cases_pass("tcp");
}

/// `demo` links the CUDA runtime statically, and `demo-shared` dynamically.
#[test]
fn demo_runs_on_private_server() {
    let home = tempfile::tempdir().unwrap();
    for (link, demo) in LINKS.into_iter().flat_map(|link| [(link, "demo"), (link, "demo-shared")]) {
        let mut command = Command::new(get_artifact_path("dist/bin/outboard"));
        isolate_environment(command.env_clear()).env("HOME", home.path()).current_dir(&home);
        command.env("LD_LIBRARY_PATH", get_library_path_with_fabric("build/sim"));
        command.args(["run", "--stats", "--link", link, "--"]).arg(get_artifact_path("build/programs").join(demo));
        let (stdout, stats) = run_and_capture(&mut command).unwrap();
        assert!(stdout.contains("simulated GPU") && stdout.ends_with("PASS\n"), "{stdout}");
        let row = stats.lines().find(|line| line.starts_with("cuLaunchKernel ")).unwrap();
        assert_eq!(row.split_whitespace().take(3).collect::<Vec<_>>(), ["cuLaunchKernel", "posted", "3"]);
    }
}

#[test]
fn small_download_shares_round_trip_with_sync() {
    let server = Server::start();
    let mut program = server.program_command("cases", "tcp");
    let (_, stats) = run_and_capture(program.arg("each-step-read-back").env("OUTBOARD_STATS", "1")).unwrap();
    let row = stats.lines().find(|line| line.starts_with("cuStreamSynchronize ")).unwrap();
    let counts: Vec<u32> = row.split_whitespace().filter_map(|column| column.parse().ok()).collect();
    // A thread that is preempted between the two calls needs a second round trip.
    assert!(matches!(counts[..], [calls, replies] if calls >= 1000 && replies < calls / 2), "{row}");
}

#[test]
fn dist_is_under_32_mb() {
    let entries = ["dist/bin", "dist/lib"].into_iter().flat_map(|path| get_artifact_path(path).read_dir().unwrap());
    let total_bytes: u64 = entries.map(|entry| entry.unwrap().metadata().unwrap().len()).sum();
    assert!(total_bytes < 32_000_000, "{total_bytes} bytes");
}
