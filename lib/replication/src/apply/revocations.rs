//! The revocations that a new revision must keep.

use std::collections::{BTreeMap, BTreeSet};

use outboard_dbus::node::Revision;
use outboard_identity::Identity;

use crate::revision::{collect_revoked_keys, is_authentic};

/// Returns the keys that the authentic ones among `revisions` revoke. A node's word alone does not count, or one node
/// could force the revocation of every admin.
pub fn collect_proven_revocations(revisions: &[Revision], identity: &Identity) -> BTreeSet<String> {
    let distinct: BTreeMap<_, _> =
        revisions.iter().map(|revision| ((revision.number, &revision.signature, &revision.text), revision)).collect();
    let authentic = distinct.into_values().filter(|revision| is_authentic(revision, identity, &BTreeSet::new()));
    authentic.flat_map(collect_revoked_keys).collect()
}
