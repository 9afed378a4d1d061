//! What a tenant may do with leases.

use std::fs;

use outboard_lease_tests::Cluster;

#[test]
fn leases_are_private_to_tenant() {
    let cluster = Cluster::start(1, 1, "");
    let other = format!("--identity {}", cluster.issue_tenant("other"));
    cluster.run_cli("gpu lease job --gpu-memory 1GiB");
    assert_eq!(cluster.run_cli_json(&format!("gpu leases {other}")), serde_json::json!([]));
    cluster.assert_cli_fails(&format!("run --lease job {other} -- true"), "holds no lease");
    cluster.assert_cli_fails(&format!("gpu release job --tenant tenant {other}"), "may not renew or release");
    cluster.assert_cli_fails(&format!("gpu lease more --gpu-memory 1GiB --tenant tenant {other}"), "only an admin");
    assert_eq!(cluster.list_leases().len(), 1);
}

#[test]
fn tenant_cannot_drain() {
    let cluster = Cluster::start(1, 1, "");
    cluster.assert_cli_fails(&format!("gpu drain gpu0 --identity {}", cluster.issue_tenant("ada")), "may not drain");
}

#[test]
fn weight_requires_admin_key() {
    let cluster = Cluster::start(1, 1, "");
    cluster.run_cli("gpu lease job --gpu-memory 1GiB --weight 3");
    assert_eq!(cluster.run_cli_json("gpu leases")[0]["weight"], 3);
    fs::remove_file(cluster.file.keys().admin_path()).unwrap();
    cluster.assert_cli_fails("run --gpu-memory 1GiB --weight 2 -- true", "requires the admin's key");
}
