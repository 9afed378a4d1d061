//! A node's active config: the committed one, or one on trial.
//!
//! A config on trial exists only in memory, so a reboot or a restart of `noded` also rolls it back.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use outboard_common::fs::{MODE_PUBLIC, write_if_changed};
use outboard_config::{Config, Name, Node, Strictness, extract_revoked_keys, read_cluster_text};
use outboard_dbus::node::{ActiveConfig, HistoryEntry, Revision, RevocationRecord};
use outboard_identity::{Identity, compute_digest};
use serde::{Deserialize, Serialize};

use crate::history::History;
use crate::json_file;
use crate::revision::{Rank, collect_revoked_keys, is_authentic, is_signer_among};
use crate::revocation_log::RevocationLog;

const STATE_FILE: &str = "config.json";
const HISTORY_FILE: &str = "config-history.json";
const REVOCATIONS_FILE: &str = "revocations.json";
const MAX_PREVIOUS_DIGESTS: usize = 64;

/// The contents of `config.json`. Release 0.1.0 rewrites this file after a rollback and drops unknown fields, so new
/// state belongs in other files.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct StoredState {
    #[serde(rename = "good")]
    pub committed: Option<Revision>,
    /// The digest of the boot partition's file when this node last read or wrote it. Any other file is a local edit.
    pub boot_digest: String,
    #[serde(rename = "earlier")]
    previous_digests: Vec<String>,
    /// `committed` came from the boot partition, and has not yet been compared with any peer's config.
    #[serde(rename = "edited")]
    pub is_unsynced_edit: bool,
    /// A local edit takes precedence over the peers' revisions up to this number.
    #[serde(rename = "passed_over")]
    pub ignored_up_to: u64,
}

struct Trial {
    revision: Revision,
    config: Config,
    deadline: Instant,
}

pub struct ConfigStore {
    boot_file: PathBuf,
    state_directory: PathBuf,
    node_name: Option<Name>,
    pub(crate) state: StoredState,
    pub(crate) history: History,
    pub(crate) revocations: RevocationLog,
    /// `state.committed`, parsed.
    committed_config: Option<Config>,
    trial: Option<Trial>,
    /// This node's most recent entry. A node that is removed from the cluster keeps its network settings.
    last_entry: Option<Node>,
    /// Why the active config is not the one that the operator last provided.
    pub(crate) errors: Vec<String>,
    sync_digest: String,
}

impl ConfigStore {
    /// Never fails: a node must start and report its problems, whatever these files hold.
    pub fn open(boot_file: &Path, state_directory: &Path, node_name: Option<Name>) -> Self {
        let mut store = Self {
            boot_file: boot_file.to_owned(),
            state_directory: state_directory.to_owned(),
            node_name,
            state: json_file::load_or_default(&state_directory.join(STATE_FILE)),
            history: json_file::load_or_default(&state_directory.join(HISTORY_FILE)),
            revocations: json_file::load_or_default(&state_directory.join(REVOCATIONS_FILE)),
            committed_config: None,
            trial: None,
            last_entry: None,
            errors: Vec::new(),
            sync_digest: String::new(),
        };
        if let Err(error) = store.parse_committed() {
            log::warn!("ignoring the stored config: {error:#}");
            (store.state.committed, store.state.boot_digest) = (None, String::new());
        }
        if let Err(error) = store.load_boot_file() {
            let outcome =
                if store.config().is_some() { "the last good config is active" } else { "there is no config" };
            store.errors = vec![format!("cluster.toml on the boot partition is unusable, so {outcome}")];
            store.errors.extend(format!("{error:#}").lines().map(|line| format!("cluster.toml: {line}")));
        }
        store.save_auxiliary_state();
        store
    }

    fn parse_committed(&mut self) -> Result<()> {
        let Some(revision) = &self.state.committed else { return Ok(()) };
        self.revocations.add_keys(collect_revoked_keys(revision));
        self.history.record_commit(revision);
        let (config, warnings) = Config::parse_with_warnings(&revision.text, Strictness::BestEffort)?;
        warnings.iter().for_each(|warning| log::warn!("ignoring a problem in the stored config: {warning}"));
        self.last_entry = self.find_entry(&config).cloned().or_else(|| {
            let text = self.history.last_member_text.as_ref()?;
            self.find_entry(&Config::parse_with(text, Strictness::BestEffort).ok()?).cloned()
        });
        if self.last_entry.is_none() {
            self.require_entry(&config)?;
        }
        self.committed_config = Some(config);
        Ok(())
    }

    fn load_boot_file(&mut self) -> Result<()> {
        let text = read_cluster_text(&self.boot_file)?;
        self.revocations.add_keys(extract_revoked_keys(&text));
        let boot_digest = compute_digest(&text);
        let is_committed_text = self.state.committed.as_ref().is_some_and(|committed| committed.text == text);
        if boot_digest == self.state.boot_digest {
            if !is_committed_text && self.state.committed.is_some() {
                // The power failed between storing a config and copying it here.
                self.write_boot_file();
            }
            return Ok(());
        }
        if !is_committed_text {
            // With nothing to fall back to, the file may be one that a later release wrote.
            let strictness = if self.config().is_some() { Strictness::Strict } else { Strictness::Lenient };
            let (config, warnings) = Config::parse_with_warnings(&text, strictness)?;
            warnings.iter().for_each(|warning| log::warn!("ignoring a problem in cluster.toml: {warning}"));
            self.require_entry(&config)?;
            // An edit keeps the old number, so that it cannot collide with one that an admin assigns meanwhile.
            let revision = Revision { number: self.number(), text, signature: String::new() };
            self.state = StoredState { is_unsynced_edit: true, ..self.build_state(&revision) };
            self.set_committed_config(config);
        }
        self.state.boot_digest = boot_digest;
        self.save_state();
        Ok(())
    }

    fn find_entry<'a>(&self, config: &'a Config) -> Option<&'a Node> {
        config.find_node(self.node_name.as_ref()?.as_str())
    }

    fn require_entry(&self, config: &Config) -> Result<()> {
        let Some(name) = &self.node_name else { return Ok(()) };
        let has_entry = self.find_entry(config).is_some();
        ensure!(has_entry, "there is no node {name}, which is the name in this node's key; add its entry");
        Ok(())
    }

    /// Returns the state in which `revision` is committed.
    fn build_state(&self, revision: &Revision) -> StoredState {
        let mut state = self.state.clone();
        let previous = state.committed.replace(revision.clone());
        state.previous_digests.extend(previous.map(|previous| compute_digest(&previous.text)));
        state.previous_digests.drain(..state.previous_digests.len().saturating_sub(MAX_PREVIOUS_DIGESTS));
        state
    }

    fn set_committed_config(&mut self, config: Config) {
        self.last_entry = self.find_entry(&config).cloned().or(self.last_entry.take());
        self.committed_config = Some(config);
        self.state.committed.iter().for_each(|revision| self.history.record_commit(revision));
    }

    pub(crate) fn save_state(&self) {
        json_file::save_or_warn(&self.state_directory.join(STATE_FILE), &self.state);
    }

    /// Saves the history and the revocations. A full disk must not keep a revocation from taking effect, so a failure is
    /// only logged, and the next call writes again.
    pub(crate) fn save_auxiliary_state(&mut self) {
        json_file::save_or_warn(&self.state_directory.join(REVOCATIONS_FILE), &self.revocations);
        json_file::save_or_warn(&self.state_directory.join(HISTORY_FILE), &self.history);
        let replicated = serde_json::to_string(&(&self.state.committed, &self.revocations.records));
        self.sync_digest = compute_digest(replicated.unwrap_or_default());
    }

    /// A later edit of the boot partition then starts from this config, which also survives a lost state partition.
    fn write_boot_file(&mut self) {
        match write_if_changed(&self.boot_file, self.text(), MODE_PUBLIC) {
            Ok(()) => self.state.boot_digest = compute_digest(self.text()),
            Err(error) => log::warn!("{error}"),
        }
        self.save_state();
    }

    fn revision(&self) -> Option<&Revision> {
        self.trial.as_ref().map(|trial| &trial.revision).or(self.state.committed.as_ref())
    }

    /// The active config.
    pub fn config(&self) -> Option<&Config> {
        self.trial.as_ref().map(|trial| &trial.config).or(self.committed_config.as_ref())
    }

    pub fn text(&self) -> &str {
        self.revision().map_or("", |revision| &revision.text)
    }

    pub fn number(&self) -> u64 {
        self.revision().map_or(0, |revision| revision.number)
    }

    /// This node's entry in the active config, or its last one if it has been removed.
    pub fn entry(&self) -> Option<&Node> {
        self.find_entry(self.config()?).or(self.last_entry.as_ref())
    }

    /// Whether the active config no longer has this node.
    pub fn is_removed(&self) -> bool {
        self.config().is_some_and(|config| self.require_entry(config).is_err())
    }

    /// When the config on trial is rolled back.
    pub fn trial_deadline(&self) -> Option<Instant> {
        self.trial.as_ref().map(|trial| trial.deadline)
    }

    pub fn history(&self) -> &[HistoryEntry] {
        &self.history.entries
    }

    /// Every key that any config has revoked, as far as this node knows.
    pub fn revoked_keys(&self) -> &BTreeSet<String> {
        &self.revocations.keys
    }

    /// The records that peers need to reach the same set of revoked keys.
    pub fn revocation_records(&self) -> Vec<RevocationRecord> {
        [&self.revocations.records[..], &self.revocations.mutual_records].concat()
    }

    /// Equal on two nodes if they have nothing to fetch from each other.
    pub fn sync_digest(&self) -> &str {
        &self.sync_digest
    }

    pub fn to_active_config(&self) -> ActiveConfig {
        ActiveConfig {
            revision: self.revision().cloned().unwrap_or_default(),
            on_trial: self.trial.is_some(),
            previous_digests: self.state.previous_digests.clone(),
        }
    }

    pub fn list_problems(&self) -> Vec<String> {
        let (mut problems, number) = (self.errors.clone(), self.number());
        if self.is_removed() {
            problems
                .push(format!("config {number} does not have this node, so it runs no VMs; power it off or add it"));
        }
        let has_revoked_signer = self.revision().is_some_and(|active| is_signer_among(active, &self.revocations.keys));
        if has_revoked_signer && !self.revocations.mutual_records.is_empty() {
            problems.push(
                "two admins revoked each other, so both keys are revoked; run `outboard config apply` as another admin"
                    .to_owned(),
            );
        }
        let listed_keys: BTreeSet<_> = self.config().iter().flat_map(|config| config.revoked_keys()).collect();
        let unlisted_count = self.revocations.keys.difference(&listed_keys).count();
        if unlisted_count > 0 && self.config().is_some() {
            problems.push(format!(
                "config {number} lacks {unlisted_count} of the revoked keys, which stay revoked; `outboard config apply` \
                 lists them"
            ));
        }
        problems
    }

    /// Activates `revision` until it is confirmed or its trial times out. Its revocations are permanent.
    pub fn start_trial(&mut self, revision: Revision, identity: &Identity, now: Instant) -> Result<()> {
        let number = self.number();
        ensure!(self.trial.is_none(), "config {number} is still on trial; wait until it is confirmed or rolled back");
        let config = Config::parse_with(&revision.text, Strictness::Lenient)?;
        let revoked_keys = &self.revocations.keys | &config.revoked_keys().collect();
        ensure!(
            !is_signer_among(&revision, &revoked_keys),
            "the key that signed config {} is revoked",
            revision.number
        );
        let is_signed = is_authentic(&revision, identity, &revoked_keys);
        // The number of a revision that no admin vouches for must not block all later ones, however high it is.
        let supersedes = |committed: &Revision| {
            !is_authentic(committed, identity, &revoked_keys)
                || Rank::from_revision(&revision) > Rank::from_revision(committed)
        };
        ensure!(
            revision.number > number || (is_signed && self.state.committed.as_ref().is_some_and(supersedes)),
            "this node has config {number} already; use a higher number"
        );
        if !is_signed || self.last_entry.is_none() {
            self.require_entry(&config)?;
        }

        if is_signed {
            self.revocations.add_record(&RevocationRecord { revision: revision.clone(), is_committed: false });
        }
        self.revocations.add_keys(revoked_keys);
        self.save_auxiliary_state();
        let deadline = now + Duration::from_secs(config.cluster.rollback_seconds.into());
        self.trial = Some(Trial { revision, config, deadline });
        Ok(())
    }

    /// Commits the config on trial. Confirming a config that is committed already clears the reported errors.
    pub fn confirm(&mut self, number: u64, identity: &Identity) -> Result<()> {
        ensure!(number == self.number(), "config {number} is not active; it was rolled back or replaced");
        if let Some(trial) = self.trial.take() {
            if let Err(error) = self.commit(&trial, identity) {
                self.trial = Some(trial);
                return Err(error).context("the config stays on trial");
            }
        } else if self.committed_config.is_none() || self.errors.is_empty() {
            return Ok(());
        }
        self.errors.clear();
        self.write_boot_file();
        Ok(())
    }

    fn commit(&mut self, Trial { revision, config, .. }: &Trial, identity: &Identity) -> Result<()> {
        if self.require_entry(config).is_err() && !self.is_removed() {
            self.history.last_member_text = Some(self.text().to_owned());
            json_file::save(&self.state_directory.join(HISTORY_FILE), &self.history)?;
        }
        let state = StoredState { is_unsynced_edit: false, ignored_up_to: 0, ..self.build_state(revision) };
        json_file::save(&self.state_directory.join(STATE_FILE), &state)?;
        self.state = state;
        self.set_committed_config(config.clone());
        if is_authentic(revision, identity, &self.revocations.keys) {
            self.revocations.add_record(&RevocationRecord { revision: revision.clone(), is_committed: true });
        }
        self.save_auxiliary_state();
        Ok(())
    }

    /// Rolls back the config on trial if its deadline has passed, and returns its number.
    pub fn expire_trial(&mut self, now: Instant) -> Option<u64> {
        let Trial { revision, config, .. } = self.trial.take_if(|trial| trial.deadline <= now)?;
        self.history.record_rollback(&revision);
        self.save_auxiliary_state();
        self.errors = vec![format!(
            "config {} was rolled back, because it was not confirmed within {} s; check this node's links and address \
             in the file, and apply again",
            revision.number, config.cluster.rollback_seconds
        )];
        Some(revision.number)
    }
}
