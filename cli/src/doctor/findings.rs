//! The result of diagnosing one machine.

use serde::Serialize;

/// Each message ends with its remedy.
#[derive(Serialize)]
pub struct Findings {
    pub name: String,
    pub problems: Vec<String>,
    /// Conditions that only reduce performance, and do not affect the exit status.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Findings {
    pub fn from_problems(name: String, problems: Vec<String>) -> Self {
        Self { name, problems, warnings: Vec::new() }
    }
}
