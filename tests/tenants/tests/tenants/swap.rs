//! Swappable leases. `tests/gpu/swap.py` measures how fast they move.

use outboard_lease_tests::{Cluster, find_free_address};
use outboard_test_support::wait_until;
use serde_json::Value;

use crate::program::{OUT_OF_MEMORY, SUCCESS, TenantProgram};

const SHARE: &str = "--gpu-memory 100MiB --swappable";
/// It holds one share at its full size, and the reserves of two more.
const SMALL_GPU_MIB: u32 = 140;

fn start_cluster(gpu_mib: u32) -> Cluster {
    let mut cluster = Cluster::new(&[find_free_address()], 1, "gpu_swap = '500MiB'\ngpu_swap_reserve = '20MiB'\n");
    start_daemon(&mut cluster, gpu_mib);
    cluster
}

fn start_daemon(cluster: &mut Cluster, gpu_mib: u32) {
    cluster.spawn_daemon(0, |command| _ = command.env("OUTBOARD_SIM_MEMORY", gpu_mib.to_string()));
    cluster.wait_for_servers();
}

fn start_program(cluster: &Cluster, holder: &str, lease_options: &str) -> TenantProgram {
    cluster.run_cli(&format!("gpu lease {holder} {lease_options}"));
    TenantProgram::start(cluster, &format!("--lease {holder}"))
}

/// Starts a program that holds 44 MiB of memory of every movable kind, under a new lease of `holder`.
fn start_holder(cluster: &Cluster, holder: &str) -> TenantProgram {
    let mut program = start_program(cluster, holder, SHARE);
    assert_eq!(program.execute("advance"), "1");
    program
}

fn read_lease(cluster: &Cluster, holder: &str) -> Value {
    let leases = cluster.run_cli_json("gpu leases");
    leases.as_array().unwrap().iter().find(|lease| lease["holder"] == holder).unwrap().clone()
}

fn wait_for_state(cluster: &Cluster, holder: &str, state: &str) {
    wait_until(&format!("{holder} to be {state}"), || read_lease(cluster, holder)["swap"]["state"] == state);
}

#[test]
fn memory_survives_suspension() {
    let cluster = start_cluster(SMALL_GPU_MIB);
    let mut program = start_holder(&cluster, "job");
    for round in 2..4 {
        cluster.run_cli("gpu suspend job");
        assert!(read_lease(&cluster, "job")["swap"]["swapped"].as_u64() > Some(40 << 20));
        wait_until("only the context to remain", || {
            read_lease(&cluster, "job")["usage"]["memory"].as_u64() < Some(20 << 20)
        });
        cluster.run_cli("gpu resume job");
        assert_eq!(program.execute("advance"), round.to_string());
    }
    assert!(cluster.run_cli("gpu leases").contains("resident"));
    assert_eq!(read_lease(&cluster, "job")["swap"]["wakes"], 2);
}

#[test]
fn oversubscribed_leases_keep_their_data() {
    let cluster = start_cluster(SMALL_GPU_MIB);
    let mut programs = ["a", "b", "c"].map(|holder| start_holder(&cluster, holder));
    for (index, expected) in [(1, "2"), (2, "2"), (0, "2")] {
        assert_eq!(programs[index].execute("advance"), expected);
    }
    wait_for_state(&cluster, "b", "swapped");
}

#[test]
fn swap_is_reserved_at_the_grant() {
    let cluster = start_cluster(300);
    ["a", "b"]
        .into_iter()
        .for_each(|holder| _ = cluster.run_cli(&format!("gpu lease {holder} --gpu-memory 240MiB --swappable")));
    cluster.assert_cli_fails(&format!("gpu lease c {SHARE}"), "insufficient capacity");
    cluster.run_cli("gpu lease c --gpu-memory 30MiB --swappable");
    cluster.assert_cli_fails("gpu suspend c", "c is not swappable");
}

#[test]
fn ordinary_lease_evicts_and_is_never_swapped() {
    let cluster = start_cluster(220);
    let mut programs = ["a", "b"].map(|holder| start_holder(&cluster, holder));
    cluster.run_cli("gpu lease plain --gpu-memory 100MiB");
    wait_for_state(&cluster, "a", "swapped");
    let mut plain = TenantProgram::start(&cluster, "--lease plain");
    assert_eq!([plain.execute("take plain 80"), programs[0].execute("advance")], [SUCCESS, "2"]);
    assert_eq!(read_lease(&cluster, "plain")["swap"], Value::Null);
    cluster.assert_cli_fails("gpu lease more --gpu-memory 16MiB", "insufficient capacity");
}

#[test]
fn lease_that_cannot_pause_shows_why() {
    let cluster = start_cluster(SMALL_GPU_MIB);
    let mut program = start_program(&cluster, "job", SHARE);
    for (request, reason) in [("spin", "a kernel or call has not finished"), ("capture", "a graph is being captured")] {
        assert_eq!(program.execute(request), SUCCESS);
        let mut suspend = cluster.cli_command("gpu suspend job").spawn().unwrap();
        wait_until("the reason", || cluster.run_cli("gpu leases").contains(reason));
        cluster.run_cli("gpu resume job");
        assert_eq!(program.execute(request), SUCCESS);
        suspend.kill().and_then(|()| suspend.wait()).unwrap();
    }
}

#[test]
fn shared_memory_stays_shared() {
    let cluster = start_cluster(200);
    let mut exporter = start_program(&cluster, "job", SHARE);
    cluster.run_cli("gpu lease plain --gpu-memory 64MiB");
    let mut importers = ["job", "plain"].map(|holder| TenantProgram::start(&cluster, &format!("--lease {holder}")));
    let request = format!("open {}", exporter.execute("share"));
    assert_eq!(importers.each_mut().map(|importer| importer.execute(&request)), [SUCCESS; 2]);
    cluster.run_cli("gpu suspend job");
    assert_eq!(importers[1].execute("increment"), "1");
    cluster.run_cli("gpu resume job");
    assert_eq!([importers[0].execute("increment"), exporter.execute("increment")], ["2", "3"]);
}

#[test]
fn fixed_memory_cannot_block_another_lease() {
    let cluster = start_cluster(160);
    ["a", "b"].into_iter().for_each(|holder| _ = cluster.run_cli(&format!("gpu lease {holder} {SHARE}")));
    let mut program = TenantProgram::start(&cluster, "--lease a");
    assert_eq!([program.execute("take heap 50"), program.execute("take heap 30")], [OUT_OF_MEMORY, SUCCESS]);
}

#[test]
fn memory_limit_applies() {
    let cluster = start_cluster(SMALL_GPU_MIB);
    let mut program = start_program(&cluster, "job", SHARE);
    for method in ["plain", "pitched", "async"] {
        let request = format!("take {method} 60");
        assert_eq!(
            [&request, &request, "give-back"].map(|request| program.execute(request)),
            [SUCCESS, OUT_OF_MEMORY, SUCCESS]
        );
    }
}

#[test]
fn freed_memory_is_available_for_any_size() {
    let cluster = start_cluster(SMALL_GPU_MIB);
    let mut program = start_program(&cluster, "job", SHARE);
    let initial_memory = program.execute("memory");
    for request in ["take plain 60", "take plain 60", "take plain 70", "take async 64"] {
        assert_eq!([program.execute(request), program.execute("give-back")], [SUCCESS; 2]);
    }
    assert_eq!(program.execute("memory"), initial_memory);
}

#[test]
fn pointer_queries_equal_those_of_ordinary_lease() {
    let cluster = start_cluster(200);
    let [swappable, ordinary] = [("a", SHARE), ("b", "--gpu-memory 100MiB")]
        .map(|(holder, options)| start_program(&cluster, holder, options).execute("describe"));
    assert!(swappable == ordinary && ordinary.starts_with("0:1:3145740 "), "{swappable}\n{ordinary}");
}

#[test]
fn shares_of_one_holder_must_fit_together() {
    let cluster = start_cluster(220);
    cluster.assert_cli_fails(&format!("gpu lease job --gpus 3 {SHARE}"), "3 × share");
    ["--gpus 2 job", "other"]
        .into_iter()
        .for_each(|holder| _ = cluster.run_cli(&format!("gpu lease {SHARE} {holder}")));
    cluster.run_cli("gpu suspend job");
    assert_eq!(cluster.run_cli("gpu leases").matches("suspended").count(), 2);
}

#[test]
fn suspension_survives_daemon_restart() {
    let mut cluster = start_cluster(SMALL_GPU_MIB);
    let mut programs = ["a", "b"].map(|holder| start_holder(&cluster, holder));
    cluster.run_cli("gpu suspend b");
    cluster.kill_daemon(0);
    start_daemon(&mut cluster, SMALL_GPU_MIB);
    assert_eq!(programs[0].execute("advance"), "2");
    wait_for_state(&cluster, "b", "suspended");
    cluster.run_cli("gpu resume b");
    assert_eq!(programs[1].execute("advance"), "2");
}

#[test]
fn memory_cases_pass_under_swappable_lease() {
    let cluster = start_cluster(500);
    cluster.run_cli("gpu lease job --gpu-memory 500MiB --swappable");
    let all_cases = cluster.run_cli("run --lease job -- ./cases --list");
    let is_relevant =
        |case: &&str| ["virtual", "pool", "ipc", "reset", "capture"].iter().any(|word| case.contains(word));
    let cases: Vec<_> = all_cases.lines().filter(is_relevant).collect();
    assert!(cases.len() > 5, "{all_cases}");
    cases.into_iter().for_each(|case| _ = cluster.run_cli(&format!("run --lease job -- ./cases {case}")));
}
