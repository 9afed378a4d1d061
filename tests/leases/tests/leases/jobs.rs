//! The life cycle of the leases that `outboard run` and `outboard gpu lease` acquire.

use std::thread;
use std::time::Duration;

use outboard_lease_tests::Cluster;
use outboard_lease_tests::load::run_load;
use outboard_test_support::{run_and_capture, wait_until};

#[test]
fn concurrent_requests_never_overcommit() {
    let cluster = Cluster::start(9, 2, "");
    let burst = run_load(&cluster, 48, 48, 18);
    assert!(burst.refused_count > 0 && burst.leased_gpus > 14.0);
    assert!(run_load(&cluster, 100, 8, 12).grant_latencies.len() > 50);
}

#[test]
fn refusal_lists_free_capacity() {
    let cluster = Cluster::start(2, 2, "");
    cluster.run_cli("gpu lease small --gpu-memory 20GiB");
    cluster.assert_cli_fails("run --gpus 4 -- true", "gpu0: 1 × share of 60GiB, 1 × whole GPU (80GiB)");
    cluster.assert_cli_fails("run --gpus 4 --wait=1 -- true", "insufficient capacity for 4 × whole GPU");
    cluster.assert_cli_fails("run --gpus 5 --wait -- true", "exceeds the total capacity");
    assert_eq!(cluster.list_leases().len(), 1);
}

#[test]
fn waiting_request_is_granted_after_release() {
    let cluster = Cluster::start(2, 2, "");
    cluster.run_cli("gpu lease small --gpu-memory 20GiB");
    thread::scope(|scope| {
        let waiter = scope.spawn(|| cluster.run_cli("gpu lease all --gpus 4 --wait"));
        thread::sleep(Duration::from_millis(300));
        assert!(!waiter.is_finished());
        cluster.run_cli("gpu release small");
    });
    let leases = cluster.run_cli_json("gpu leases");
    let ordinals: Vec<_> = leases.as_array().unwrap().iter().map(|lease| &lease["ordinal"]).collect();
    assert_eq!(ordinals, [0, 1, 2, 3]);
    assert!(cluster.run_cli("run --lease all -- ./demo").contains("549756338176"));
}

#[test]
fn existing_holder_is_refused() {
    let cluster = Cluster::start(2, 1, "");
    cluster.run_cli("gpu lease job");
    cluster.assert_cli_fails("gpu lease job", "holds leases already");
}

#[test]
fn unknown_holder_is_refused() {
    Cluster::start(1, 1, "").assert_cli_fails("run --lease nobody -- true", "nobody holds no lease");
}

#[test]
fn lease_survives_daemon_restart() {
    let mut cluster = Cluster::start(1, 1, "");
    let mut program = cluster.start_program("run --gpu-memory 50GiB");
    let holder = cluster.list_leases().remove(0).1.holder;
    cluster.run_cli("gpu lease named --gpu-memory 1GiB");
    let expected_leases = cluster.list_leases();
    cluster.restart_daemon(0);
    assert_eq!(cluster.list_leases(), expected_leases);
    assert!(program.can_launch());
    cluster.assert_cli_fails("run --gpu-memory 50GiB -- true", "share of 29GiB");

    // The new daemon has adopted the worker, so it can kill it.
    cluster.run_cli(&format!("gpu release {holder}"));
    assert!(!program.can_launch());
}

#[test]
fn killed_run_releases_lease() {
    let cluster = Cluster::start(1, 1, "");
    let mut program = cluster.start_program("run --gpus 1 --term 3600");
    program.process.kill().unwrap();
    wait_until("the release", || cluster.list_leases().is_empty());
}

#[test]
fn lease_expires_unless_renewed() {
    let cluster = Cluster::start(1, 1, "");
    let mut renewed = cluster.start_program("run --gpu-memory 1GiB --term 4");
    cluster.run_cli("gpu lease brief --gpu-memory 1GiB --term 5");
    let mut expiring = cluster.start_program("run --lease brief");
    wait_until("the lease to expire", || cluster.list_leases().iter().all(|(_, lease)| lease.holder != "brief"));
    wait_until("the program to lose its GPU", || !expiring.can_launch());
    assert!(renewed.can_launch());
    cluster.assert_cli_fails("gpu renew brief", "holds no lease");
}

#[test]
fn unleased_memory_is_not_granted() {
    let cluster = Cluster::start(1, 1, "");
    let mut unleased = cluster.start_program("run");
    cluster.assert_cli_fails("gpu lease whole", "insufficient capacity");
    cluster.assert_cli_fails("gpu lease most --gpu-memory 81900MiB", "insufficient capacity");
    cluster.run_cli("gpu lease most --gpu-memory 78GiB");
    assert!(unleased.can_launch());
}

#[test]
fn unleased_program_cannot_use_leased_memory() {
    let cluster = Cluster::start(1, 1, "");
    cluster.run_cli("gpu lease most --gpu-memory 78GiB");
    assert!(run_and_capture(&mut cluster.cli_command("run -- ./hold 4096")).is_err());
    cluster.run_cli("run -- ./hold 64");
    cluster.run_cli("gpu lease rest --gpu-memory 2GiB --wait");
    cluster.assert_cli_fails("run -- ./demo", "no GPU is available without a lease (leased)");
}
