//! Diagnostics for a cluster file.

use std::fmt;

/// The minimum Jaro-Winkler similarity for a word to count as a misspelling of another.
const MIN_SIMILARITY: f64 = 0.8;

/// One error in a cluster file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Problem {
    /// The line number, from 1.
    pub line: usize,
    /// The dotted key, such as `node.link.mtu`. It is empty for a TOML syntax error.
    pub key: String,
    /// The cause and the remedy.
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.key.as_str() {
            "" => write!(f, "line {}: {}", self.line, self.message),
            key => write!(f, "line {}: {}: {}", self.line, key.escape_debug(), self.message),
        }
    }
}

/// The errors in one file, sorted by line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problems(pub Vec<Problem>);

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Problems {}

/// Returns the choice that `word` is most likely a misspelling of.
pub(crate) fn find_closest_match<'a>(word: &str, choices: &[&'a str]) -> Option<&'a str> {
    let word = word.to_lowercase();
    let scored = choices.iter().map(|choice| (strsim::jaro_winkler(&word, choice), *choice));
    scored.filter(|(score, _)| *score > MIN_SIMILARITY).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| choice)
}

/// Returns the remedy for a `word` that is not among `choices`.
pub(crate) fn suggest_choice(word: &str, choices: &[&str]) -> String {
    match find_closest_match(word, choices) {
        Some(choice) => format!("did you mean `{choice}`?"),
        None => format!("use one of `{}`", choices.join("`, `")),
    }
}
