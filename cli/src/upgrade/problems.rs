//! Comparing a node's problems across two boots, which may run releases that word them differently.

use anyhow::Result;
use outboard_dbus::node::NodeProxy;

/// The health check compares services by name. Their problems appear and disappear with each restart attempt.
const SERVICES_CODE: &str = "services";

/// Release 0.1.0 reports no codes. Each entry is a code, and a part of a message that 0.1.0 reports under that code.
const UNCODED_MESSAGES: &[(&str, &str)] = &[
    ("config", "cluster.toml on the boot partition is unusable"),
    ("config", "cluster.toml: "),
    ("config", " was rolled back, because "),
    ("certificate", "this node's certificate lapses"),
    ("certificate", "this node's key is revoked"),
    ("hardware", "'s hardware; flash "),
    ("storage", "; state will be lost at the next boot"),
    ("multicast", "cannot announce this node by multicast DNS"),
    ("nvidia", "NVIDIA's driver did not start"),
    ("nvidia", "cannot create /dev/nvidia"),
    (SERVICES_CODE, "; see `outboard logs NODE --source "),
    ("clock", "no time from the NTP server"),
    ("clock", "cannot set the clock"),
    ("clock", "cannot adjust the clock"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// `None` for a message of 0.1.0 that [`UNCODED_MESSAGES`] does not list.
    code: Option<String>,
    pub message: String,
}

impl Problem {
    pub fn new(code: &str, message: &str) -> Self {
        Self { code: Some(code.to_owned()), message: message.to_owned() }
    }

    fn from_uncoded(message: &str) -> Self {
        let entry = UNCODED_MESSAGES.iter().find(|(_, part)| message.contains(part));
        Self { code: entry.map(|&(code, _)| code.to_owned()), message: message.to_owned() }
    }

    /// Returns whether both can describe the same fault.
    fn has_same_code(&self, other: &Self) -> bool {
        match (&self.code, &other.code) {
            (Some(code), Some(other_code)) => code == other_code,
            // A message with no code may belong to any code whose messages the table does not list.
            (Some(code), None) | (None, Some(code)) => UNCODED_MESSAGES.iter().all(|(listed, _)| listed != code),
            // Both come from 0.1.0, so their messages are comparable.
            (None, None) => false,
        }
    }
}

pub async fn query_problems(node: &NodeProxy<'_>) -> Result<Vec<Problem>> {
    Ok(match node.coded_problems().await {
        Ok(problems) => problems.iter().map(|(code, message)| Problem::new(code, message)).collect(),
        // Release 0.1.0 lacks that property. After a connection error this query fails too.
        Err(_) => node.problems().await?.iter().map(|message| Problem::from_uncoded(message)).collect(),
    })
}

/// Returns the problems in `current` that have no counterpart in `baseline`. Each baseline problem accounts for at
/// most one current problem, so a second problem with a known code is still new.
pub fn find_new_problems<'a>(current: &'a [Problem], baseline: &[Problem]) -> Vec<&'a Problem> {
    let mut new_problems: Vec<_> =
        current.iter().filter(|problem| problem.code.as_deref() != Some(SERVICES_CODE)).collect();
    let mut unmatched_baseline: Vec<_> = baseline.iter().collect();
    let has_same_message: fn(&Problem, &Problem) -> bool = |problem, other| problem.message == other.message;
    // Equal messages are paired first, so that the result names the problem that is really new.
    for is_match in [has_same_message, Problem::has_same_code] {
        new_problems.retain(|problem| {
            let index = unmatched_baseline.iter().position(|known| is_match(problem, known));
            index.map(|index| unmatched_baseline.swap_remove(index)).is_none()
        });
    }
    new_problems
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_new_messages(current: &[Problem], baseline: &[Problem]) -> Vec<String> {
        find_new_problems(current, baseline).into_iter().map(|problem| problem.message.clone()).collect()
    }

    #[test]
    fn reworded_problem_is_not_new() {
        let baseline = [Problem::new("clock", "no time from 192.0.2.1")];
        assert_eq!(list_new_messages(&[Problem::new("clock", "NTP server timed out")], &baseline), [""; 0]);
        assert_eq!(list_new_messages(&[Problem::new("nvidia", "no driver")], &baseline), ["no driver"]);
    }

    #[test]
    fn second_problem_with_same_code_is_new() {
        let current = [Problem::new("network", "eth0 is down"), Problem::new("network", "eth1 is down")];
        assert_eq!(list_new_messages(&current, &current[1..]), ["eth0 is down"]);
    }

    #[test]
    fn uncoded_problems_match_in_both_directions() {
        let released =
            ["no time from the NTP server a: timed out", "ib0 has no subnet manager"].map(Problem::from_uncoded);
        let coded = [Problem::new("fabric", "port ib0 is not active"), Problem::new("clock", "NTP query failed")];
        assert_eq!(list_new_messages(&coded, &released), [""; 0]);
        assert_eq!(list_new_messages(&released, &coded), [""; 0]);
        assert_eq!(list_new_messages(&[Problem::new("nvidia", "no driver")], &released), ["no driver"]);
        assert_eq!(list_new_messages(&[Problem::from_uncoded("link a: no port")], &released), ["link a: no port"]);
    }
}
