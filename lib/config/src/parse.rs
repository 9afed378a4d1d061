//! Parses text into a [`Config`], or into a list of all errors with their line numbers.
//!
//! serde stops at the first error. To find the others, the invalid value is removed from the document, whose other
//! values keep their positions, and deserialization runs again.

use std::collections::HashSet;

use figment::Figment;
use figment::error::{Actual, Kind};

use crate::check::{FindingKind, check_config};
use crate::document::Document;
use crate::problem::{Problem, Problems, find_closest_match, suggest_choice};
use crate::revoked::is_fingerprint;
use crate::schema::{Config, VERSION};

/// The maximum size of a cluster file, which is enough for several thousand nodes.
pub const MAX_FILE_BYTES: usize = 1 << 20;
/// Each error costs one pass over the file, so both the number of passes and their total size are limited.
pub(crate) const MAX_PROBLEMS: usize = 100;
const MAX_TOTAL_PASS_BYTES: usize = 10 * MAX_FILE_BYTES;

/// Which problems make a parse fail. Syntax errors and an unknown `version` always do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strictness {
    /// Any problem. For operator input.
    Strict,
    /// All but unknown keys, which may be from a later release, and violations of rules that an earlier release did
    /// not have. An unknown key that is one edit away from a known key is a typo, and fails. For daemons.
    Lenient,
    /// None, as long as some config remains once the invalid values are removed. For a node's stored config, which was
    /// valid when it was stored and may hold the node's only address.
    BestEffort,
}

/// The problems found so far, split by whether they make the parse fail.
struct Diagnostics {
    strictness: Strictness,
    errors: Vec<Problem>,
    warnings: Vec<Problem>,
}

impl Diagnostics {
    fn add(&mut self, problem: Problem, is_tolerable: bool) {
        let is_error = match self.strictness {
            Strictness::Strict => true,
            Strictness::Lenient => !is_tolerable,
            Strictness::BestEffort => false,
        };
        if is_error { &mut self.errors } else { &mut self.warnings }.push(problem);
    }
}

impl Config {
    /// Parses and validates a cluster file, with [`Strictness::Strict`].
    pub fn parse(text: &str) -> Result<Self, Problems> {
        Self::parse_with(text, Strictness::Strict)
    }

    pub fn parse_with(text: &str, strictness: Strictness) -> Result<Self, Problems> {
        Self::parse_with_warnings(text, strictness).map(|(config, _)| config)
    }

    /// Also returns the problems that `strictness` tolerated.
    pub fn parse_with_warnings(text: &str, strictness: Strictness) -> Result<(Self, Vec<Problem>), Problems> {
        let mut document = parse_document(text)?;
        let mut diagnostics = Diagnostics { strictness, errors: Vec::new(), warnings: Vec::new() };
        let config = deserialize_config(&mut document, &mut diagnostics);
        if let Some(config) = &config {
            let is_complete = diagnostics.errors.is_empty();
            let mut findings = check_config(config, MAX_PROBLEMS);
            findings.retain(|finding| is_complete || finding.kind != FindingKind::Missing);
            for finding in findings {
                let is_tolerable = finding.kind == FindingKind::Advisory;
                diagnostics.add(document.create_problem(&finding.path, finding.message), is_tolerable);
            }
        }
        let Diagnostics { mut errors, mut warnings, .. } = diagnostics;
        errors.sort();
        warnings.sort();
        match config {
            Some(mut config) if errors.is_empty() => {
                config.derive_vm_generations();
                Ok((config, warnings))
            }
            _ => Err(Problems(if errors.is_empty() { warnings } else { errors })),
        }
    }
}

/// Returns the fingerprints in the `[[revoked]]` tables of `text`, even if the rest of the file is invalid.
pub fn extract_revoked_keys(text: &str) -> Vec<String> {
    let (document, _) = Document::parse(text, 0);
    let tables = document.get_top_level("revoked").and_then(|value| value.as_array());
    let keys = tables.into_iter().flatten().filter_map(|table| table.get_ref().get("key")?.get_ref().as_str());
    keys.filter(|key| is_fingerprint(key)).map(str::to_ascii_lowercase).collect()
}

/// Fails on the problems that make further diagnostics impossible or misleading.
fn parse_document(text: &str) -> Result<Document<'_>, Problems> {
    if text.len() > MAX_FILE_BYTES {
        let message = format!("the file is larger than {MAX_FILE_BYTES} bytes; is it a cluster file?");
        return Err(Problems(vec![Problem { line: 1, key: String::new(), message }]));
    }
    let (document, mut problems) = Document::parse(text, MAX_PROBLEMS);
    if problems.is_empty() {
        problems.extend(check_version(&document));
    }
    if problems.is_empty() {
        let message = "this number is far too large; correct it, or put it in quotes if it is text";
        let paths = document.find_oversized_numbers();
        problems.extend(paths.iter().take(MAX_PROBLEMS).map(|path| document.create_problem(path, message.into())));
        problems.sort();
    }
    if problems.is_empty() { Ok(document) } else { Err(Problems(problems)) }
}

fn check_version(document: &Document<'_>) -> Option<Problem> {
    let version = document.get_top_level("version")?.as_integer()?;
    let message = format!("this release reads format {VERSION}, not {version}; upgrade Outboard or write {VERSION}");
    (u32::from_str_radix(version.as_str(), version.radix()) != Ok(VERSION))
        .then(|| document.create_problem(&["version".to_owned()], message))
}

/// Reports and removes each value that the schema rejects, and returns the config that remains.
fn deserialize_config(document: &mut Document<'_>, diagnostics: &mut Diagnostics) -> Option<Config> {
    // The table offset and name of each key that is missing only because of an error that is reported already.
    let mut reported_keys = HashSet::new();
    for _ in 0..MAX_PROBLEMS.min(MAX_TOTAL_PASS_BYTES.div_ceil(document.text.len().max(1))) {
        let figment::Error { kind, path, .. } = match Figment::from(&*document).extract() {
            Ok(config) => return Some(config),
            Err(error) => error,
        };
        let is_tolerable = matches!(&kind, Kind::UnknownField(key, known_keys) if !is_typo(key, known_keys));
        match &kind {
            Kind::MissingField(key) if reported_keys.contains(&(document.get_offset(&path), key.to_string())) => {}
            Kind::MissingField(key) => {
                let key_path = [&path[..], &[key.to_string()]].concat();
                diagnostics.add(document.create_problem(&key_path, describe_error(&kind)), false);
            }
            _ => diagnostics.add(document.create_problem(&path, describe_error(&kind)), is_tolerable),
        }
        let (last_segment, parent_path) = path.split_last()?;
        if matches!(kind, Kind::UnknownField(..)) && diagnostics.strictness != Strictness::Strict {
            // A key from a later release may be in thousands of tables, and the number of passes is limited.
            document.remove_from_all_elements(&path);
            continue;
        }
        let intended_key = match &kind {
            Kind::UnknownField(key, known_keys) => find_closest_match(key, known_keys),
            _ => None,
        };
        reported_keys.insert((document.get_offset(parent_path), intended_key.unwrap_or(last_segment).to_owned()));
        document.remove(&path)?;
    }
    None
}

/// Ignoring a misspelled key would apply its default: `gpu` for `gpus` would repartition every GPU of a node.
fn is_typo(key: &str, known_keys: &[&str]) -> bool {
    known_keys.iter().any(|known_key| strsim::osa_distance(&key.to_lowercase(), known_key) <= 1)
}

fn describe_error(kind: &Kind) -> String {
    match kind {
        Kind::UnknownField(key, known) => format!("unknown key; {}", suggest_choice(key, known)),
        Kind::UnknownVariant(value, known) => format!("{value:?} is not a choice; {}", suggest_choice(value, known)),
        Kind::MissingField(key) => format!("missing; add `{key}`"),
        Kind::InvalidType(actual, expected) | Kind::InvalidValue(actual, expected) => {
            let expected = match expected.as_str() {
                "u16" => "a whole number up to 65535, without quotes or a sign",
                "u32" => "a whole number up to 4294967295, without quotes or a sign",
                "a boolean" => "true or false, without quotes",
                "a string" => "text in quotes",
                "a sequence" => "a list in square brackets, or a table with [[double]] brackets",
                other if other.starts_with("enum ") => "one of the key's choices, in quotes",
                other => other,
            };
            // TOML dates reach serde as tables.
            let actual = if *actual == Actual::Map { "a table or a date".into() } else { actual.to_string() };
            format!("found {}; write {expected}", actual.replace(char::is_control, "?"))
        }
        Kind::Message(message) if message == "invalid IP address syntax" => {
            "not an IP address; write it with no prefix length, such as \"192.0.2.1\" or \"2001:db8::1\"".into()
        }
        other => other.to_string(),
    }
}
