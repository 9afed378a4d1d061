//! The keys that a node knows to be revoked, and the signed revisions that prove it to other nodes.

use std::collections::BTreeSet;

use outboard_dbus::node::{Revision, RevocationRecord};
use outboard_identity::get_signer_fingerprints;
use serde::{Deserialize, Serialize};

use crate::revision::{Rank, collect_revoked_keys, is_signer_among};

/// The contents of `revocations.json`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RevocationLog {
    /// Keys are never removed.
    pub keys: BTreeSet<String>,
    /// Usually one for each admin key. None is signed by a revoked key, and none supersedes another.
    pub records: Vec<RevocationRecord>,
    /// Pairs of records whose signers revoked each other. Both signers are in `keys`.
    pub mutual_records: Vec<RevocationRecord>,
}

impl RevocationLog {
    /// Revokes `keys` on this node only.
    pub fn add_keys(&mut self, keys: impl IntoIterator<Item = String>) {
        self.keys.extend(keys);
        self.records.retain(|record| !is_signer_among(&record.revision, &self.keys));
    }

    /// Revokes the keys that `record` lists, and keeps it for other nodes. The caller must have authenticated it.
    pub fn add_record(&mut self, record: &RevocationRecord) {
        let keys = collect_revoked_keys(&record.revision);
        if !keys.is_empty() && !self.records.iter().any(|existing| supersedes(existing, record)) {
            self.records.retain(|existing| !supersedes(record, existing));
            self.records.push(record.clone());
            self.records.sort_by(|a, b| a.revision.signature.cmp(&b.revision.signature));
        }
        self.add_keys(keys);
    }

    /// Returns the record that revokes the signer of `record`, if `record` revokes that record's signer in turn.
    pub fn find_mutual_revocation(&self, record: &RevocationRecord) -> Option<RevocationRecord> {
        let revokes_signer = |by: &RevocationRecord, of: &RevocationRecord| {
            is_signer_among(&of.revision, &collect_revoked_keys(&by.revision))
        };
        self.records.iter().find(|own| revokes_signer(own, record) && revokes_signer(record, own)).cloned()
    }

    /// Revokes the signer of `own`, and keeps both records for other nodes. The signer of `record` is revoked already,
    /// so its other revocations have no effect.
    pub fn add_mutual_revocation(&mut self, own: RevocationRecord, record: RevocationRecord) {
        self.add_keys(get_signer_fingerprints(&own.revision.signature).into_iter().take(1));
        self.mutual_records.extend([own, record]);
    }

    /// Whether a committed revision revokes the signer of `revision`.
    pub fn has_committed_revocation_of_signer(&self, revision: &Revision) -> bool {
        let mut committed = self.records.iter().filter(|record| record.is_committed);
        committed.any(|record| is_signer_among(revision, &collect_revoked_keys(&record.revision)))
    }
}

/// Whether `old` tells a peer nothing that `new` does not. They must have the same signer, because either signer may be
/// revoked later.
fn supersedes(new: &RevocationRecord, old: &RevocationRecord) -> bool {
    let get_order = |record: &RevocationRecord| (record.is_committed, Rank::from_revision(&record.revision));
    get_signer_fingerprints(&new.revision.signature) == get_signer_fingerprints(&old.revision.signature)
        && get_order(new) >= get_order(old)
        && collect_revoked_keys(&new.revision).is_superset(&collect_revoked_keys(&old.revision))
}
