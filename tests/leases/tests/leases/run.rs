//! The arguments, environment and exit status of the lease commands.

use outboard_lease_tests::Cluster;
use outboard_test_support::{get_artifact_path, run_expecting_success};

/// Runs `outboard run OUTER_OPTIONS -- outboard INNER_ARGUMENTS`, with the cluster file given to the outer one only.
fn run_nested(cluster: &Cluster, outer_options: &str, inner_arguments: &str) -> String {
    let mut command = cluster.cli_command(&format!("run --config {} {outer_options} --", cluster.file.path.display()));
    command.arg(get_artifact_path("dist/bin/outboard")).args(inner_arguments.split(' '));
    run_expecting_success(command.env_remove("OUTBOARD_CONFIG"))
}

#[test]
fn nested_command_inherits_servers() {
    let cluster = Cluster::start(1, 2, "");
    for outer_options in ["--gpus 1", "--link tcp"] {
        assert_eq!(run_nested(&cluster, outer_options, "run -- ./hold 1"), "ready\n");
    }
    assert_eq!(run_nested(&cluster, "--gpus 1", "run --gpu-memory 1GiB -- ./hold 1"), "ready\n");
    assert!(run_nested(&cluster, "--gpus 1", "gpu leases").contains(" run-"));
}

#[test]
fn nested_run_inherits_identity() {
    let cluster = Cluster::start(1, 1, "");
    let mut command = cluster.cli_command(&format!("run --identity {} --gpus 1 --", cluster.issue_tenant("ada")));
    run_expecting_success(command.arg(get_artifact_path("dist/bin/outboard")).args(["run", "--", "./hold", "1"]));
}

#[test]
fn detached_wait_value_is_rejected() {
    let cluster = Cluster::start(1, 1, "");
    for arguments in ["run --wait 30 -- true", "run --wait 5m --gpus 1 true", "gpu lease --wait 30"] {
        cluster.assert_cli_fails(arguments, "as in --wait=30");
    }
    for arguments in ["run --wait true --wait 30", "run -- true --wait 30", "gpu lease --wait -- 30"] {
        cluster.run_cli(arguments);
    }
}

#[test]
fn release_of_unknown_holder_fails() {
    Cluster::start(1, 1, "").assert_cli_fails("gpu release job", "job holds no lease");
}
