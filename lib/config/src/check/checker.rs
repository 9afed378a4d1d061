//! Collects findings, and provides the generic checks. A `path` is dotted, such as `node.0.link.1.mtu`.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::ops::RangeInclusive;

use outboard_types::Name;

use crate::problem::suggest_choice;
use crate::schema::Node;

/// A violated rule.
pub(crate) struct Finding {
    /// Table keys and array indices, starting at the root.
    pub path: Vec<String>,
    pub message: String,
    pub kind: FindingKind,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum FindingKind {
    Invalid,
    /// Something is absent, possibly only because the parser removed an invalid value.
    Missing,
    /// An earlier release accepted this, so a daemon must too.
    Advisory,
}

#[derive(Default)]
pub(super) struct Checker {
    findings: Vec<Finding>,
    max_per_kind: usize,
    counts: HashMap<FindingKind, usize>,
    /// The descriptions of the values that must be unique.
    unique_values: HashSet<String>,
    /// The node that has each value that only one node may have, by the value's description.
    owners: HashMap<String, Name>,
}

impl Checker {
    pub fn new(max_per_kind: usize) -> Self {
        Self { max_per_kind, ..Self::default() }
    }

    pub fn take_findings(&mut self) -> Vec<Finding> {
        std::mem::take(&mut self.findings)
    }

    /// Adds a finding, unless the previous one has the same path or the limit for `kind` is reached.
    fn add(&mut self, kind: FindingKind, path: &str, format_message: impl FnOnce() -> String) {
        let count = self.counts.entry(kind).or_default();
        if *count < self.max_per_kind && self.findings.last().is_none_or(|last| last.path.join(".") != path) {
            *count += 1;
            let path = path.split('.').map(str::to_owned).collect();
            self.findings.push(Finding { path, message: format_message(), kind });
        }
    }

    pub fn report(&mut self, path: &str, message: impl Into<String>) {
        self.add(FindingKind::Invalid, path, || message.into());
    }

    pub fn report_missing(&mut self, path: &str, message: impl Into<String>) {
        self.add(FindingKind::Missing, path, || message.into());
    }

    pub fn report_advisory(&mut self, path: &str, message: impl Into<String>) {
        self.add(FindingKind::Advisory, path, || message.into());
    }

    pub fn report_unknown_node(&mut self, path: &str, name: &Name, choices: &[&str]) {
        let format_message = || format!("there is no node {name}; {}", suggest_choice(name.as_str(), choices));
        self.add(FindingKind::Missing, path, format_message);
    }

    pub fn check_range<T: PartialOrd + Display>(&mut self, path: &str, value: T, range: RangeInclusive<T>) {
        if !range.contains(&value) {
            self.report(path, format!("{value} is out of range; use {} to {}", range.start(), range.end()));
        }
    }

    /// Reports a value whose `description` was passed before.
    pub fn check_unique(&mut self, path: &str, description: String) {
        if !self.unique_values.insert(description.clone()) {
            self.report(path, format!("{description} appears twice; change or remove one"));
        }
    }

    /// Reports a value that another node has. One node may have it both in its own entry and in a link.
    pub fn check_single_owner(&mut self, path: &str, description: String, node: &Node) {
        let owner = self.owners.entry(description.clone()).or_insert_with(|| node.name.clone()).clone();
        if owner != node.name {
            self.report(path, format!("{description} already belongs to node {owner}; give each node its own"));
        }
    }
}
