//! `outboard gpu programs` and `outboard gpu kill`.

use outboard_lease_tests::Cluster;
use outboard_test_support::wait_until;
use serde_json::{Value, json};

fn list_programs(cluster: &Cluster) -> Vec<Value> {
    serde_json::from_value(cluster.run_cli_json("gpu programs")).unwrap()
}

#[test]
fn listing_describes_program() {
    let cluster = Cluster::start(1, 1, "");
    cluster.run_cli("gpu lease job");
    let _program = cluster.start_program("run --lease job");
    wait_until("the memory measurement", || list_programs(&cluster)[0]["memory"].as_u64() >= Some(64 << 20));
    let program = list_programs(&cluster).remove(0);
    assert_eq!(program["devices"], json!([cluster.list_leases()[0].1.device]));
    let table = cluster.run_cli("gpu programs");
    let cells: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(cells[..4], [&format!("gpu0:{}", program["id"]), "tenant", "job", "gpu0/0"]);
    assert_eq!(cells[5], "127.0.0.1");
}

#[test]
fn kill_ends_only_one_program() {
    for run_arguments in ["run", "run --lease job"] {
        let cluster = Cluster::start(1, 2, "");
        cluster.run_cli("gpu lease job");
        let mut target = cluster.start_program(run_arguments);
        let target_id = list_programs(&cluster)[0]["id"].clone();
        let mut other = cluster.start_program(run_arguments);
        cluster.run_cli(&format!("gpu kill gpu0:{target_id}"));
        assert!(!target.can_launch() && other.can_launch());
        assert_eq!((list_programs(&cluster).len(), cluster.list_leases().len()), (1, 1));
    }
}

#[test]
fn tenant_cannot_list_or_kill_others() {
    let cluster = Cluster::start(1, 1, "");
    let mut program = cluster.start_program("run");
    let (id, other) = (list_programs(&cluster)[0]["id"].clone(), cluster.issue_tenant("other"));
    assert_eq!(cluster.run_cli_json(&format!("gpu programs --identity {other}")), json!([]));
    cluster.assert_cli_fails(&format!("gpu kill gpu0:{id} --identity {other}"), "may not kill programs");
    assert!(program.can_launch());
}

#[test]
fn kill_rejects_other_processes() {
    let cluster = Cluster::start(1, 1, "");
    cluster.assert_cli_fails(&format!("gpu kill gpu0:{}", std::process::id()), "has no program");
    cluster.assert_cli_fails("gpu kill gpu0/0", "write NODE:ID");
}
