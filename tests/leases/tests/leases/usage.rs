//! Usage records and `outboard usage`.

use std::time::Instant;

use outboard_lease_tests::Cluster;
use outboard_test_support::{run_and_capture, wait_until};
use serde_json::Value;

/// Returns the key and the count of each row.
fn list_counts(report: &Value) -> Vec<(&str, u64)> {
    let rows = report["rows"].as_array().unwrap().iter();
    let mut counts: Vec<_> = rows.map(|row| (row["key"].as_str().unwrap(), row["count"].as_u64().unwrap())).collect();
    counts.sort_unstable();
    counts
}

#[test]
fn tenants_see_only_their_own_usage() {
    let cluster = Cluster::start(2, 1, "");
    let identity = cluster.issue_tenant("ada");
    cluster.run_cli(&format!("run --identity {identity} -- ./hold 1"));
    cluster.run_cli("gpu lease job --gpus 2 --gpu-memory 1GiB");
    assert_eq!(list_counts(&cluster.run_cli_json("usage")), [("ada", 1), ("tenant", 2)]);
    assert_eq!(list_counts(&cluster.run_cli_json("usage --by holder")), [("ada/-", 1), ("tenant/job", 2)]);
    assert_eq!(list_counts(&cluster.run_cli_json(&format!("usage --by gpu --identity {identity}"))), [("gpu0/0", 1)]);
    assert!(cluster.run_cli("usage --by day --csv").starts_with("day,count,gpu_seconds"));
}

#[test]
fn restart_neither_loses_nor_repeats_usage() {
    let mut cluster = Cluster::start(1, 1, "");
    let before_grant = Instant::now();
    cluster.run_cli("gpu lease job --gpu-memory 40GiB");
    let after_grant = Instant::now();
    let mut program = cluster.start_program("run --lease job");
    let read_field = |cluster: &Cluster, name: &str| cluster.run_cli_json("usage")["rows"][0][name].as_f64().unwrap();
    for _ in 0..2 {
        cluster.restart_daemon(0);
        assert!(program.can_launch());
        // The worker's own counter covers its whole lifetime.
        wait_until("equal byte counts", || {
            let expected = cluster.run_cli_json("gpu leases")[0]["usage"]["received"].as_f64().unwrap();
            expected > 0.0 && read_field(&cluster, "received_bytes") == expected
        });
    }
    let min_seconds = after_grant.elapsed().as_secs_f64();
    cluster.run_cli("gpu release job");
    let (max_seconds, held_seconds) = (before_grant.elapsed().as_secs_f64(), 2.0 * read_field(&cluster, "gpu_seconds"));
    assert!(
        (min_seconds - 0.01..max_seconds + 0.01).contains(&held_seconds),
        "{min_seconds} {held_seconds} {max_seconds}"
    );
    assert_eq!(read_field(&cluster, "count"), 1.0);
}

#[test]
fn missing_server_is_named() {
    let mut cluster = Cluster::start(2, 1, "");
    cluster.kill_daemon(1);
    let address = cluster.file.config.gpu_servers().nth(1).unwrap().gpu_endpoint().to_string();
    cluster.assert_cli_fails("usage", &format!("the totals omit {address}"));
    let report: Value =
        serde_json::from_str(&run_and_capture(&mut cluster.cli_command("usage --json")).unwrap_err().0).unwrap();
    assert_eq!(report["missing"][0], address);
}
