//! Choosing the number of a new revision.

use std::collections::BTreeSet;

use outboard_dbus::node::Revision;
use outboard_identity::Identity;

use crate::revision::is_authentic;

/// How far above the highest authentic number an unauthenticated one may be. Honest nodes have such numbers after a
/// local edit or a revocation, but a node that claimed `u64::MAX` would leave no number for any later revision.
const MAX_UNAUTHENTICATED_STEP: u64 = 1 << 32;

/// Returns a predicate for whether a revision's number counts, given all `revisions` that the nodes report.
pub fn is_plausible_number(
    revisions: &[&Revision],
    identity: &Identity,
    revoked_keys: &BTreeSet<String>,
) -> impl Fn(u64) -> bool + use<> {
    let authentic = revisions.iter().filter(|revision| is_authentic(revision, identity, revoked_keys));
    let limit = authentic.map(|revision| revision.number).max().unwrap_or(0).saturating_add(MAX_UNAUTHENTICATED_STEP);
    move |number| number <= limit
}

/// Returns the number for `text`, given the `revisions` that the nodes report and the keys that `text` revokes.
///
/// If the highest number has only ever been used for `text`, it is reused, so that applying twice changes nothing.
pub fn choose_number(text: &str, revisions: &[&Revision], identity: &Identity, revoked_keys: &BTreeSet<String>) -> u64 {
    let is_plausible = is_plausible_number(revisions, identity, revoked_keys);
    let highest = revisions.iter().map(|revision| revision.number).filter(|&number| is_plausible(number)).max();
    let highest = highest.unwrap_or(0);
    // Peers adopt only an authentic revision, so any other is issued again under a new number.
    let is_reusable = |revision: &&Revision| revision.text == text && is_authentic(revision, identity, revoked_keys);
    let is_settled = revisions.iter().filter(|revision| revision.number == highest).all(is_reusable);
    if is_settled && highest > 0 { highest } else { highest.saturating_add(1) }
}

/// Whether a node that runs `revision` will adopt the revision with `highest_number` by itself. A local edit may not.
pub fn is_behind(revision: &Revision, highest_number: u64) -> bool {
    revision.number < highest_number && (revision.number == 0 || !revision.signature.is_empty())
}
