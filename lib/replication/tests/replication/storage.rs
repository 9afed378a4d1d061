//! One node's trials, state files and boot partition.

use std::fs;
use std::time::Duration;

use outboard_dbus::node::Revision;
use outboard_identity::Role;
use outboard_identity::compute_digest;
use serde_json::json;

use crate::fixture::{TestCluster, TestNode, build_text, format_revocation, sign_revision};

/// Returns a node that has committed config 3, named "applied".
fn create_configured_node() -> (TestCluster, TestNode) {
    let cluster = TestCluster::new();
    let mut node = cluster.flash_node(1);
    node.commit(&cluster.build_revision(3, "applied"));
    (cluster, node)
}

#[test]
fn committed_config_survives_reboot() {
    let (_, mut node) = create_configured_node();
    node.reboot();
    assert_eq!(node.describe_active(), (3, "applied"));
    assert_eq!(node.store.to_active_config().previous_digests, [compute_digest(build_text("flashed"))]);
    assert_eq!(node.store.history().iter().map(|entry| entry.revision.number).collect::<Vec<_>>(), [0, 3]);
}

#[test]
fn reboot_ends_trial() {
    let (cluster, mut node) = create_configured_node();
    node.start_trial(&cluster.build_revision(4, "new")).unwrap();
    node.reboot();
    assert_eq!(node.describe_active(), (3, "applied"));
}

#[test]
fn trial_blocks_other_revisions() {
    let (cluster, mut node) = create_configured_node();
    node.start_trial(&cluster.build_revision(4, "new")).unwrap();
    assert!(node.start_trial(&cluster.build_revision(5, "other")).is_err() && node.confirm(5).is_err());
}

#[test]
fn lower_number_is_rejected() {
    let (cluster, mut node) = create_configured_node();
    assert!(node.start_trial(&cluster.build_revision(2, "new")).unwrap_err().to_string().contains("higher number"));
}

#[test]
fn trial_expires_at_deadline() {
    let (cluster, mut node) = create_configured_node();
    node.start_trial(&cluster.build_revision(7, "new")).unwrap();
    let deadline = node.store.trial_deadline().unwrap();
    assert_eq!(node.store.expire_trial(deadline - Duration::from_secs(1)), None);
    assert_eq!(node.store.expire_trial(deadline), Some(7));
    assert_eq!(node.describe_active(), (3, "applied"));
    assert!(node.confirm(7).is_err() && node.store.list_problems()[0].contains("rolled back"));
    node.confirm(3).unwrap();
    assert_eq!(node.store.list_problems(), [""; 0]);
}

#[test]
fn revocation_survives_rollback() {
    let (cluster, mut node) = create_configured_node();
    let tenant = cluster.issue_identity(Role::Tenant);
    node.start_trial(&sign_revision(&cluster.admin, 4, &(build_text("new") + &format_revocation(&tenant)))).unwrap();
    node.reboot();
    node.commit(&cluster.build_revision(5, "older-copy"));
    assert!(node.is_revoked(&tenant) && node.store.list_problems()[0].contains("lacks 1 of the revoked keys"));
}

#[test]
fn revision_cannot_revoke_its_signer() {
    let (cluster, mut node) = create_configured_node();
    let revision = sign_revision(&cluster.admin, 4, &(build_text("new") + &format_revocation(&cluster.admin)));
    assert!(node.start_trial(&revision).is_err() && !node.is_revoked(&cluster.admin));
}

#[test]
fn boot_file_replaces_corrupt_state() {
    let (_, mut node) = create_configured_node();
    node.reboot_with_file("config.json", "corrupt");
    assert_eq!(node.describe_active(), (0, "applied"));
}

#[test]
fn config_from_later_release_is_kept() {
    let (cluster, mut node) = create_configured_node();
    let tenant = cluster.issue_identity(Role::Tenant);
    let text = build_text("later") + "bmc = 'a'\n" + &format_revocation(&tenant) + "[[switch]]\nname = 'a'\n";
    let good = sign_revision(&cluster.admin, 9, &text);
    let state = json!({ "format": 1, "good": good, "boot_digest": compute_digest(&text), "earlier": [], "edited": false, "passed_over": 0 });
    fs::write(node.get_path("cluster.toml"), &text).unwrap();
    node.reboot_with_file("config.json", &state.to_string());
    assert_eq!(node.describe_active(), (9, "later"));
    assert!(node.is_revoked(&tenant) && node.store.entry().unwrap().host().as_str() == "192.0.2.1");
    node.reboot_with_file("config.json", "corrupt");
    assert_eq!(node.describe_active(), (0, "later"));
}

#[test]
fn state_file_keeps_released_fields() {
    let (_, node) = create_configured_node();
    let state: serde_json::Value = serde_json::from_slice(&fs::read(node.get_path("config.json")).unwrap()).unwrap();
    let mut fields: Vec<_> = state.as_object().unwrap().keys().collect();
    fields.sort();
    assert_eq!(fields, ["boot_digest", "earlier", "edited", "format", "good", "passed_over"]);
}

#[test]
fn invalid_edit_keeps_committed_config() {
    let (_, mut node) = create_configured_node();
    for (text, problem) in [(build_text("a") + "mca = 1", "node.mca"), (build_text("a").replace("n1", "b"), "no node")]
    {
        node.reboot_with_file("cluster.toml", &text);
        assert_eq!(node.describe_active(), (3, "applied"));
        assert!(node.store.list_problems()[1].contains(problem), "{:?}", node.store.list_problems());
    }
}

#[test]
fn unconfigured_node_accepts_config() {
    let (cluster, mut node) = create_configured_node();
    fs::remove_file(node.get_path("config.json")).unwrap();
    node.reboot_with_file("cluster.toml", "[cluster");
    assert!(node.store.config().is_none() && node.store.list_problems()[0].contains("no config"));
    node.commit(&cluster.build_revision(1, "new"));
    node.reboot();
    assert_eq!(node.store.list_problems(), [""; 0]);
}

#[test]
fn interrupted_boot_file_write_is_repeated() {
    let (cluster, mut node) = create_configured_node();
    let old_state = fs::read_to_string(node.get_path("config.json")).unwrap();
    let mut state: serde_json::Value = serde_json::from_str(&old_state).unwrap();
    state["good"] = json!(cluster.build_revision(4, "new"));
    node.reboot_with_file("config.json", &state.to_string());
    assert_eq!(fs::read_to_string(node.get_path("cluster.toml")).unwrap(), build_text("new"));
}

#[test]
fn removed_node_keeps_its_address() {
    let (cluster, mut node) = create_configured_node();
    for number in [4, 5] {
        node.commit(&sign_revision(&cluster.admin, number, &build_text("new").replace("n1", "b")));
        node.reboot();
        assert!(node.store.is_removed() && node.store.number() == number);
        assert_eq!(node.store.entry().unwrap().host().as_str(), "192.0.2.1");
    }
    node.commit(&cluster.build_revision(6, "again"));
    assert!(!node.store.is_removed());
}

#[test]
fn unsigned_removal_is_rejected() {
    let (_, mut node) = create_configured_node();
    let revision = Revision { number: 4, text: build_text("new").replace("n1", "b"), signature: String::new() };
    assert!(node.start_trial(&revision).unwrap_err().to_string().contains("no node n1"));
}

#[test]
fn history_size_is_limited() {
    let (cluster, mut node) = create_configured_node();
    for number in 4..8 {
        node.commit(&sign_revision(&cluster.admin, number, &(build_text("new") + &"#".repeat(900_000))));
    }
    assert_eq!(node.store.history().iter().map(|entry| entry.revision.number).collect::<Vec<_>>(), [6, 7]);
}
