//! The number that `outboard config apply` chooses.

use std::collections::BTreeSet;

use outboard_dbus::node::Revision;
use outboard_identity::Role;
use outboard_replication::apply::{choose_number, collect_proven_revocations};

use crate::fixture::{TestCluster, build_text, format_revocation, get_fingerprint, sign_revision};

#[test]
fn number_is_reused_only_for_same_signed_text() {
    let cluster = TestCluster::new();
    let choose =
        |label, running: &[&Revision]| choose_number(&build_text(label), running, &cluster.admin, &BTreeSet::new());
    let (old, applied) = (cluster.build_revision(1, "old"), cluster.build_revision(2, "new"));
    let edited = Revision { signature: String::new(), ..cluster.build_revision(2, "edit") };
    assert_eq!(choose("new", &[]), 1);
    assert_eq!(choose("new", &[&old, &applied]), 2);
    assert_eq!(choose("old", &[&old, &applied]), 3);
    assert_eq!(choose("new", &[&applied, &edited]), 3);
    assert_eq!(choose("edit", &[&edited]), 3);
}

#[test]
fn maximum_number_does_not_freeze_config() {
    let cluster = TestCluster::new();
    let revoked = cluster.issue_identity(Role::Admin);
    let text = build_text("new") + &format_revocation(&revoked);
    let signed_by_revoked = sign_revision(&revoked, u64::MAX, &build_text("a"));
    for claim in [Revision { signature: String::new(), ..signed_by_revoked.clone() }, signed_by_revoked] {
        let running = [&cluster.build_revision(4, "old"), &claim];
        assert_eq!(choose_number(&text, &running, &cluster.admin, &[get_fingerprint(&revoked)].into()), 5);
        let mut node = cluster.flash_node(1);
        node.commit(&claim);
        node.commit(&sign_revision(&cluster.admin, 5, &text));
    }
}

#[test]
fn node_cannot_force_revocation() {
    let cluster = TestCluster::new();
    let text = build_text("a") + &format_revocation(&cluster.admin);
    let forged = sign_revision(&cluster.issue_identity(Role::Node), 9, &text);
    assert_eq!(collect_proven_revocations(&[forged], &cluster.admin), BTreeSet::new());
}
