//! What one node adopts from another.

use outboard_dbus::node::Revision;
use outboard_identity::Role;
use outboard_replication::PeerState;

use crate::fixture::{TestCluster, TestNode, build_text, format_revocation, get_fingerprint, sign_revision};

/// Returns two nodes that have committed config 1, named "first".
fn create_node_pair() -> (TestCluster, [TestNode; 2]) {
    let cluster = TestCluster::new();
    let mut nodes = [1, 2].map(|number| cluster.flash_node(number));
    let revision = cluster.build_revision(1, "first");
    nodes.iter_mut().for_each(|node| node.commit(&revision));
    (cluster, nodes)
}

fn sync_pair([first, second]: &mut [TestNode; 2]) {
    first.sync_from(&[second.to_peer_state()]);
    second.sync_from(&[first.to_peer_state()]);
}

#[test]
fn highest_number_wins() {
    let (cluster, [mut node, mut peer]) = create_node_pair();
    let states = [3, 4, 5].map(|number| {
        peer.commit(&cluster.build_revision(number, "new"));
        peer.to_peer_state()
    });
    node.sync_from(&[states[1].clone(), states[2].clone(), states[0].clone()]);
    assert_eq!(node.describe_active(), (5, "new"));
    assert_eq!(node.store.sync_digest(), peer.store.sync_digest());
}

#[test]
fn equal_numbers_converge() {
    let (cluster, mut nodes) = create_node_pair();
    nodes[0].commit(&cluster.build_revision(2, "left"));
    nodes[1].commit(&cluster.build_revision(2, "right"));
    sync_pair(&mut nodes);
    assert_eq!(nodes[0].store.text(), nodes[1].store.text());
}

#[test]
fn revoked_admin_loses_with_any_number() {
    for number in [2, 9, u64::MAX] {
        let (cluster, mut nodes) = create_node_pair();
        let revoked = cluster.issue_identity(Role::Admin);
        nodes[0].commit(&sign_revision(&revoked, number, &build_text("revoked")));
        nodes[1].commit(&sign_revision(&cluster.admin, 2, &(build_text("valid") + &format_revocation(&revoked))));
        sync_pair(&mut nodes);
        assert!(nodes.iter().all(|node| node.describe_active() == (2, "valid") && node.is_revoked(&revoked)));
    }
}

#[test]
fn mutual_revocation_revokes_both_admins() {
    let (cluster, mut nodes) = create_node_pair();
    let [left, right, bystander] = [(); 3].map(|()| cluster.issue_identity(Role::Admin));
    nodes[0].commit(&sign_revision(&left, 2, &(build_text("left") + &format_revocation(&right))));
    let revocations = format_revocation(&left) + &format_revocation(&bystander);
    nodes[1].commit(&sign_revision(&right, 2, &(build_text("right") + &revocations)));
    nodes
        .iter()
        .zip([&right, &left])
        .for_each(|(node, key)| node.identity.revocations().extend([get_fingerprint(key)]));
    sync_pair(&mut nodes);
    let mut late_node = cluster.flash_node(3);
    late_node.sync_from(&[nodes[0].to_peer_state()]);
    assert!(nodes.iter().chain([&late_node]).all(|node| node.is_revoked(&left) && node.is_revoked(&right)));
    assert!(!nodes[0].is_revoked(&bystander) && nodes[0].describe_active() == (2, "left"));
    assert!(nodes.iter().all(|node| node.store.list_problems()[0].contains("revoked each other")));

    nodes[0].commit(&sign_revision(
        &cluster.admin,
        3,
        &(build_text("third") + &revocations + &format_revocation(&right)),
    ));
    sync_pair(&mut nodes);
    assert!(nodes.iter().all(|node| node.describe_active() == (3, "third") && node.store.list_problems().is_empty()));
}

#[test]
fn losing_revision_still_revokes() {
    let (cluster, mut nodes) = create_node_pair();
    let tenant = cluster.issue_identity(Role::Tenant);
    nodes[0].commit(&sign_revision(&cluster.admin, 2, &(build_text("loser") + &format_revocation(&tenant))));
    nodes[1].commit(&cluster.build_revision(3, "winner"));
    sync_pair(&mut nodes);
    assert!(nodes.iter().all(|node| node.describe_active() == (3, "winner") && node.is_revoked(&tenant)));
}

#[test]
fn uncommitted_revocation_causes_no_step_back() {
    let (cluster, mut nodes) = create_node_pair();
    let revoked = cluster.issue_identity(Role::Admin);
    nodes[0].commit(&sign_revision(&revoked, 5, &build_text("current")));
    nodes[0].start_trial(&sign_revision(&cluster.admin, 6, &(build_text("a") + &format_revocation(&revoked)))).unwrap();
    nodes[0].expire_trial();
    sync_pair(&mut nodes);
    assert!(nodes[0].describe_active() == (5, "current") && nodes[1].is_revoked(&revoked));
}

#[test]
fn only_admin_signature_is_accepted() {
    let (cluster, [mut node, _]) = create_node_pair();
    let text = build_text("forged") + &format_revocation(&cluster.issue_identity(Role::Tenant));
    let valid = sign_revision(&cluster.admin, 2, &text);
    for revision in [
        sign_revision(&cluster.issue_identity(Role::Node), 2, &text),
        sign_revision(&TestCluster::new().admin, 2, &text),
        Revision { number: 3, ..valid.clone() },
        Revision { text: text.replace("forged", "other"), ..valid.clone() },
        Revision { signature: String::new(), ..valid },
    ] {
        let mut state = PeerState::default();
        state.active.revision = revision;
        node.sync_from(&[state]);
        assert!(node.describe_active() == (1, "first") && node.store.revoked_keys().is_empty());
    }
}

#[test]
fn trial_config_is_not_adopted() {
    let (cluster, mut nodes) = create_node_pair();
    nodes[0].start_trial(&cluster.build_revision(2, "new")).unwrap();
    sync_pair(&mut nodes);
    assert_eq!(nodes[1].describe_active(), (1, "first"));
}

#[test]
fn rolled_back_revision_is_not_retried() {
    let (cluster, mut nodes) = create_node_pair();
    let revision = cluster.build_revision(2, "new");
    nodes[0].commit(&revision);
    nodes[1].start_trial(&revision).unwrap();
    nodes[1].expire_trial();
    nodes[1].reboot();
    sync_pair(&mut nodes);
    assert!(nodes[1].describe_active() == (1, "first") && nodes[1].store.list_problems()[0].contains("peers run"));
}

#[test]
fn rollback_does_not_block_its_number() {
    let (cluster, mut nodes) = create_node_pair();
    nodes[1].start_trial(&cluster.build_revision(2, "broken")).unwrap();
    nodes[1].expire_trial();
    nodes[0].commit(&cluster.build_revision(2, "fixed"));
    sync_pair(&mut nodes);
    assert_eq!(nodes[1].describe_active(), (2, "fixed"));
}

#[test]
fn local_edit_wins_until_next_apply() {
    let (cluster, mut nodes) = create_node_pair();
    nodes[0].commit(&cluster.build_revision(5, "newer"));
    nodes[1].reboot_with_file("cluster.toml", &build_text("edited"));
    for _ in 0..2 {
        sync_pair(&mut nodes);
        nodes[1].reboot();
        assert_eq!(nodes.each_ref().map(TestNode::describe_active), [(5, "newer"), (1, "edited")]);
    }
    nodes[0].commit(&cluster.build_revision(6, "next"));
    sync_pair(&mut nodes);
    assert_eq!(nodes[1].describe_active(), (6, "next"));
}

#[test]
fn outdated_flashed_file_is_replaced() {
    let (cluster, [peer, _]) = create_node_pair();
    let mut node = cluster.flash_node(3);
    node.sync_from(&[peer.to_peer_state()]);
    assert_eq!(node.describe_active(), (1, "first"));
}
