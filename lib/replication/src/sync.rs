//! Anti-entropy: merging the state of a node's peers into its own.
//!
//! Only revisions that an admin signed are adopted, so neither a node nor anyone with access to its disk can
//! reconfigure the others.

use outboard_dbus::node::{ActiveConfig, Revision, RevocationRecord};
use outboard_identity::{Identity, compute_digest};

use crate::revision::{Rank, is_authentic, is_signed_by_admin};
use crate::store::ConfigStore;

/// What one peer reports. None of it is trusted.
#[derive(Clone, Debug, Default)]
pub struct PeerState {
    pub active: ActiveConfig,
    pub revocation_records: Vec<RevocationRecord>,
}

/// Adds the revocations of `peers` to `store`, and returns the revision that it should put on trial, if any.
pub fn merge_peer_states(store: &mut ConfigStore, identity: &Identity, peers: &[PeerState]) -> Option<Revision> {
    merge_revocations(store, identity, peers);
    if peers.is_empty() || store.trial_deadline().is_some() {
        return None;
    }
    let is_valid = |revision: &Revision| is_authentic(revision, identity, store.revoked_keys());
    let active: Vec<_> = peers.iter().map(|peer| &peer.active).filter(|active| is_valid(&active.revision)).collect();
    let committed = active.iter().filter(|active| !active.on_trial).map(|active| &active.revision);
    let highest_peer_number = committed.clone().map(|revision| revision.number).max().unwrap_or(0);
    // A revision that revoked an admin is a candidate even if no peer runs it, since that admin may have replaced it.
    let recorded = store.revocations.records.iter().filter(|record| record.is_committed).map(|record| &record.revision);
    let candidates = committed.chain(recorded.filter(|revision| is_valid(revision)));
    let best = candidates.max_by_key(|revision| Rank::from_revision(revision)).cloned();

    if store.state.is_unsynced_edit && !active.iter().any(|active| has_run(active, &store.state.boot_digest)) {
        // A local edit that no peer has run takes precedence over what the peers have now, but not over later revisions.
        store.state.is_unsynced_edit = false;
        store.state.ignored_up_to = store.state.ignored_up_to.max(highest_peer_number);
        store.save_state();
        return None;
    }
    let best = best.filter(|revision| should_adopt(store, identity, revision))?;
    if store.history.was_rolled_back(&best) {
        // Another trial would disconnect the node again.
        if store.errors.is_empty() {
            let number = best.number;
            store.errors.push(format!("peers run config {number}, which this node rolled back; apply it again"));
        }
        return None;
    }
    Some(best)
}

fn merge_revocations(store: &mut ConfigStore, identity: &Identity, peers: &[PeerState]) {
    let before = store.revocations.clone();
    for PeerState { active, revocation_records } in peers {
        // A peer that runs release 0.1.0 has no records, so its active config serves as one.
        let active = RevocationRecord { revision: active.revision.clone(), is_committed: !active.on_trial };
        for record in revocation_records.iter().chain([&active]) {
            if is_authentic(&record.revision, identity, store.revoked_keys()) {
                store.revocations.add_record(record);
            } else if let Some(opponent) = store.revocations.find_mutual_revocation(record)
                && is_signed_by_admin(&record.revision, identity)
            {
                store.revocations.add_mutual_revocation(opponent, record.clone());
            }
        }
    }
    if store.revocations != before {
        store.save_auxiliary_state();
    }
}

fn has_run(peer: &ActiveConfig, digest: &String) -> bool {
    peer.previous_digests.contains(digest) || compute_digest(&peer.revision.text) == *digest
}

/// Whether the authentic revision `candidate` should replace the committed one.
fn should_adopt(store: &ConfigStore, identity: &Identity, candidate: &Revision) -> bool {
    if candidate.number <= store.state.ignored_up_to {
        return false;
    }
    let Some(committed) = &store.state.committed else { return true };
    if committed.signature.is_empty() {
        candidate.number > committed.number
    } else if is_authentic(committed, identity, store.revoked_keys()) {
        Rank::from_revision(candidate) > Rank::from_revision(committed)
    } else {
        // No peer adopts the committed revision. If a committed record revoked its signer, `candidate` is at least as
        // recent as that record, so even a lower number is no step back.
        candidate.number >= committed.number || store.revocations.has_committed_revocation_of_signer(committed)
    }
}
