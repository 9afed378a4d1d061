//! `outboard gpu drain` and `outboard gpu undrain`.

use outboard_lease_tests::Cluster;

#[test]
fn unforced_drain_only_blocks_new_work() {
    let cluster = Cluster::start(1, 2, "");
    let mut programs = ["run --gpu-memory 1GiB", "run"].map(|arguments| cluster.start_program(arguments));
    assert!(cluster.run_cli("gpu drain gpu0/1").contains("gpu0/1 is drained"));
    cluster.assert_cli_fails("gpu drain gpu0 --deadline 1", "and 1 lease, and the drain continues");
    assert!(programs.iter_mut().all(|program| program.can_launch()));
    cluster.assert_cli_fails("run --gpu-memory 1GiB -- true", "GPU unavailable (draining)");
    cluster.assert_cli_fails("run -- ./demo", "draining");
}

#[test]
fn forced_drain_ends_programs() {
    let cluster = Cluster::start(1, 1, "");
    let mut programs = ["run --gpu-memory 1GiB", "run"].map(|arguments| cluster.start_program(arguments));
    cluster.run_cli("gpu drain gpu0 --deadline 0 --force");
    assert!(programs.iter_mut().all(|program| !program.can_launch()));
    assert_eq!(cluster.list_leases(), []);
}

#[test]
fn drain_lasts_until_undrain() {
    let mut cluster = Cluster::start(1, 2, "");
    cluster.run_cli("gpu drain gpu0/1");
    cluster.run_cli("gpu drain gpu0");
    cluster.restart_daemon(0);
    assert_eq!(cluster.run_cli_json("gpu list")[0]["closed"], "drained");
    cluster.run_cli("gpu undrain gpu0");
    cluster.run_cli("run --gpus 2 -- ./demo");
}
