//! CUPTI, `outboard run --trace` and NVML's processes, with the mock of CUPTI.

use std::{ffi::OsString, process::Command};

use outboard_remote_tests::{LINKS, Server};
use outboard_test_support::{get_artifact_path, get_library_path_with_fabric, run_and_capture, run_expecting_success};
use serde_json::Value;

fn get_library_path_with_cupti() -> OsString {
    let mut path = get_artifact_path("build/programs/cupti").into_os_string();
    path.push(":");
    path.push(get_library_path_with_fabric("dist/lib"));
    path
}

/// Returns a command that runs the shell's `script` with `--trace`, in a directory that receives `trace.json`.
fn create_trace_command(server: &Server, directory: &std::path::Path, script: &str) -> Command {
    let mut command = server.program_command(get_artifact_path("dist/bin/outboard").to_str().unwrap(), "tcp");
    command.current_dir(directory).env("CUDA_HOME", directory);
    command
        .args(["run", "--trace", "trace.json", "--", "sh", "-c", script])
        .arg(get_artifact_path("build/programs/demo"));
    command
}

fn read_events(directory: &std::path::Path, category: &str) -> Vec<Value> {
    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(directory.join("trace.json")).unwrap()).unwrap();
    events.into_iter().filter(|event| event["cat"] == category).collect()
}

#[test]
fn kernels_are_attributed_to_their_calls() {
    let server = Server::start();
    for link in LINKS {
        let mut program = server.program_command("profile", link);
        assert_eq!(run_expecting_success(program.env("LD_LIBRARY_PATH", get_library_path_with_cupti())).trim(), "PASS");
    }
}

#[test]
fn trace_covers_every_process() {
    let (server, directory) = (Server::start(), tempfile::tempdir().unwrap());
    let mut command = create_trace_command(&server, directory.path(), r#"cd / && "$0" && "$0""#);
    let (_, summary) = run_and_capture(command.env("LD_LIBRARY_PATH", get_library_path_with_cupti())).unwrap();
    let (kernels, calls) = (read_events(directory.path(), "kernel"), read_events(directory.path(), "call"));
    let names: Vec<_> = kernels.iter().map(|kernel| kernel["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["saxpy", "fill_sequence", "sum_words"].repeat(2));
    let launches = calls.iter().filter(|call| call["name"] == "cuLaunchKernel");
    assert!(launches.map(|call| &call["bind_id"]).eq(kernels.iter().map(|kernel| &kernel["bind_id"])));
    assert!(!read_events(directory.path(), "wait").is_empty());
    assert!(summary.contains("with 3 kernels") && summary.contains("what to change"), "{summary}");
}

#[test]
fn trace_without_cupti_explains_missing_kernels() {
    let (server, directory) = (Server::start(), tempfile::tempdir().unwrap());
    let (_, log) = run_and_capture(&mut create_trace_command(&server, directory.path(), r#""$0""#)).unwrap();
    assert!(log.contains("the trace will have no kernels"), "{log}");
    assert!(read_events(directory.path(), "call").iter().any(|call| call["name"] == "cuLaunchKernel"));
}

#[test]
fn nvml_lists_the_client_process() {
    // Workers see each other's memory use only on a named machine.
    let machine = tempfile::Builder::new().prefix("outboard-sim-").tempdir_in("/dev/shm").unwrap();
    let machine_name = machine.path().to_str().unwrap().rsplit('-').next().unwrap();
    let server = Server::start_with(|command| _ = command.env("OUTBOARD_SIM_MACHINE", machine_name));
    let holder = server.start_idle_client("tcp");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/list_processes.py");
    let listing = run_expecting_success(server.program_command("/usr/bin/python3", "tcp").arg(script));
    assert_eq!(
        listing.trim(),
        format!("{} {}", holder.process.id(), get_artifact_path("build/programs/hold").display())
    );
}
