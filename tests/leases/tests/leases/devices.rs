//! One process that uses several leased devices.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use outboard_lease_tests::{Cluster, find_free_address};
use outboard_remote_tests::LINKS;
use outboard_test_support::{
    get_artifact_path, get_library_path_with_fabric, isolated_command, run_and_capture, run_expecting_failure,
    run_expecting_success,
};

/// Raises the stack limit as `ulimit -s unlimited` does, which changes where Linux places a process's mappings.
fn maximize_stack_limit(command: &mut Command) -> &mut Command {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_STACK).unwrap();
    // SAFETY: `setrlimit` is async-signal-safe.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::RLIMIT_STACK, hard_limit, hard_limit)?)) }
}

fn start_rdma_cluster(server_count: usize, gpus_per_server: usize) -> Cluster {
    let addresses: Vec<_> = (0..server_count).map(|_| find_free_address()).collect();
    let mut cluster = Cluster::new(&addresses, gpus_per_server, "");
    for index in 0..server_count {
        cluster.spawn_daemon(index, |command| {
            maximize_stack_limit(command).env("LD_LIBRARY_PATH", get_library_path_with_fabric("build/sim"));
        });
    }
    cluster.wait_for_servers();
    cluster
}

/// Asserts that `command` succeeds with the simulated RDMA adapters, and returns its standard error.
fn run_with_fabric(command: &mut Command) -> String {
    let result = run_and_capture(command.env("LD_LIBRARY_PATH", get_artifact_path("build/fabric")));
    result.unwrap_or_else(|(_, stderr)| panic!("{command:?}: {stderr}")).1
}

#[test]
fn cases_pass_across_servers_on_each_link() {
    let cluster = start_rdma_cluster(2, 1);
    let cases = run_expecting_success(isolated_command(get_artifact_path("build/programs/devices")).arg("--list"));
    assert!(cases.lines().count() > 5);
    for (case, link) in cases.lines().flat_map(|case| LINKS.map(|link| (case, link))) {
        let arguments = format!("run --gpus 2 --gpu-memory 4GiB --link {link} --stats -- ./devices {case}");
        let stats = run_with_fabric(&mut cluster.cli_command(&arguments));
        assert!(stats.contains("posted calls that failed: 0"), "{case} over {link}: {stats}");
    }
}

#[test]
fn device_identities_match_nvml() {
    let cluster = start_rdma_cluster(2, 2);
    let cases =
        ["./devices each-has-its-own-identity", "./devices copies-go-between-them", "./cases nvml-agrees-with-cuda"];
    for (options, visible) in [("--gpus 2 --gpu-memory 4GiB --pack", "1,0"), ("--gpus 4", "3,0"), ("--gpus 4", "1,2")] {
        for case in cases {
            run_with_fabric(
                cluster.cli_command(&format!("run {options} -- {case}")).env("CUDA_VISIBLE_DEVICES", visible),
            );
        }
    }
}

#[test]
fn visible_devices_select_among_leases() {
    let cluster = start_rdma_cluster(2, 2);
    let mut command = cluster.cli_command("run --gpus 2 -- ./demo");
    run_with_fabric(command.env("CUDA_VISIBLE_DEVICES", "1"));
    run_expecting_failure(command.env("CUDA_VISIBLE_DEVICES", "2"), "names none of the 2 GPUs");
}

#[test]
fn module_cache_is_per_tenant() {
    let cluster = start_rdma_cluster(1, 2);
    let uploads_module = |identity: &str| {
        let arguments = format!(
            "run --gpus 2 --link rdma --stats --identity {identity} -- ./devices a-large-library-loads-on-each"
        );
        !run_with_fabric(&mut cluster.cli_command(&arguments)).contains("rdma bulk requests: 0")
    };
    let (first, second) = (cluster.issue_tenant("first"), cluster.issue_tenant("second"));
    assert_eq!([&first, &first, &second].map(|identity| uploads_module(identity)), [true, false, true]);
}
