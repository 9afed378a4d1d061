//! The order of revisions, and the validity of their signatures.

use std::collections::BTreeSet;

use outboard_config::extract_revoked_keys;
use outboard_dbus::node::Revision;
use outboard_identity::{Identity, Revocations, Role, compute_digest, get_signer_fingerprints};

/// The position of a revision in the total order.
///
/// Two applies that reach disjoint sets of nodes can use the same number. The one that revokes more keys then wins, and
/// the digest decides the rest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    number: u64,
    revoked_key_count: usize,
    digest: String,
}

impl Rank {
    pub fn from_revision(revision: &Revision) -> Self {
        let revoked_key_count = collect_revoked_keys(revision).len();
        Self { number: revision.number, revoked_key_count, digest: compute_digest(&revision.text) }
    }
}

pub(crate) fn collect_revoked_keys(revision: &Revision) -> BTreeSet<String> {
    extract_revoked_keys(&revision.text).into_iter().collect()
}

pub(crate) fn is_signer_among(revision: &Revision, keys: &BTreeSet<String>) -> bool {
    get_signer_fingerprints(&revision.signature).iter().any(|fingerprint| keys.contains(fingerprint))
}

/// Whether an admin of `identity`'s cluster signed `revision` with a key that is not in `revoked_keys`.
pub(crate) fn is_authentic(revision: &Revision, identity: &Identity, revoked_keys: &BTreeSet<String>) -> bool {
    !is_signer_among(revision, revoked_keys)
        && identity.verify(&revision.signed_bytes(), &revision.signature).is_ok_and(|signer| signer.role == Role::Admin)
}

/// Whether an admin of `identity`'s cluster signed `revision`, even with a key that is revoked.
pub(crate) fn is_signed_by_admin(revision: &Revision, identity: &Identity) -> bool {
    let signer = identity.verify_with(&Revocations::default(), &revision.signed_bytes(), &revision.signature);
    signer.is_ok_and(|signer| signer.role == Role::Admin)
}
