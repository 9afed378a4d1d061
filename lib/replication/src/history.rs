//! The revisions that a node has committed or rolled back.

use std::time::UNIX_EPOCH;

use outboard_dbus::node::{HistoryEntry, Revision};
use outboard_identity::compute_digest;
use serde::{Deserialize, Serialize};

const MAX_ENTRIES: usize = 64;
/// The limit on the total size of the entries' texts. It fits two files of the maximum size.
const MAX_TEXT_BYTES: usize = 2 << 20;

/// The contents of `config-history.json`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct History {
    /// Oldest first.
    pub entries: Vec<HistoryEntry>,
    /// A digest of each revision whose trial timed out. It covers the signature, so that applying the same file again
    /// yields a revision that this node will try.
    rolled_back: Vec<String>,
    /// Once this node is removed from the cluster, the last text that had its entry.
    pub last_member_text: Option<String>,
}

impl History {
    /// Appends `revision`, unless it is the last entry already.
    pub fn record_commit(&mut self, revision: &Revision) {
        if self.entries.last().is_some_and(|last| last.revision == *revision) {
            return;
        }
        let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.entries.push(HistoryEntry { revision: revision.clone(), time });
        while self.entries.len() > MAX_ENTRIES
            || self.entries.iter().map(|entry| entry.revision.text.len()).sum::<usize>() > MAX_TEXT_BYTES
        {
            self.entries.remove(0);
        }
    }

    pub fn record_rollback(&mut self, revision: &Revision) {
        self.rolled_back.push(compute_revision_digest(revision));
        self.rolled_back.drain(..self.rolled_back.len().saturating_sub(MAX_ENTRIES));
    }

    pub fn was_rolled_back(&self, revision: &Revision) -> bool {
        self.rolled_back.contains(&compute_revision_digest(revision))
    }
}

fn compute_revision_digest(Revision { number, text, signature }: &Revision) -> String {
    compute_digest(format!("{number}\n{signature}\n{text}"))
}
