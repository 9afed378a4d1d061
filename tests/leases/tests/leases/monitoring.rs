//! `outboard top` and the Prometheus metrics.

use outboard_lease_tests::{Cluster, find_free_address};
use outboard_test_support::{isolated_command, run_and_capture};

#[test]
fn top_shows_tenant_usage() {
    let cluster = Cluster::start(1, 1, "");
    let _program = cluster.start_program("run --link tcp --gpu-memory 2GiB");
    let top = cluster.run_cli_json("top");
    let (gpu, usage) = (&top["gpus"][0], &top["tenants"][0]["usage"]);
    assert!(gpu["leased"] == 2u64 << 30 && usage["programs"] == 1, "{top}");
    assert!(usage["memory"].as_u64() >= Some(64 << 20) && usage["received"].as_u64() > Some(0), "{top}");
}

#[test]
fn metrics_show_tenant_usage() {
    let port = find_free_address().port();
    let cluster = Cluster::start(1, 1, &format!("metrics_port = {port}\ngpu_swap = '2GiB'\n"));
    cluster.run_cli("gpu lease job --gpu-memory 2GiB --swappable");
    let _program = cluster.start_program("run --lease job");
    let fetch_path = |path| {
        let url = format!("http://127.0.0.1:{port}{path}");
        run_and_capture(isolated_command("curl").args(["-sf", "--noproxy", "*", &url]))
    };
    let (metrics, _) = fetch_path("/metrics").unwrap();
    let find_sample = |prefix| metrics.lines().find(|line| line.starts_with(prefix)).unwrap().rsplit_once(' ').unwrap();
    assert_eq!(find_sample("outboard_gpu_free_bytes{").1, (78u64 << 30).to_string());
    assert!(matches!(find_sample("outboard_tenant_programs{"), (labels, "1") if labels.contains(r#"holder="job""#)));
    assert_eq!(find_sample("outboard_tenant_resident{").1, "1");
    assert!(fetch_path("/").is_err());
}
