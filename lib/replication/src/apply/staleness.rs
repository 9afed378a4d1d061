//! Detecting a file that was edited from an outdated revision.
//!
//! A cluster file does not record which revision it was copied from, so that is inferred: it is the revision from which
//! the file differs in the fewest lines.

use std::collections::HashMap;

use outboard_dbus::node::Revision;

/// Returns the outdated revision that `text` derives from, if applying `text` would undo a later change in `active`.
///
/// `history` has the revisions before `active`, oldest first. `last_applied` is the revision that was last applied from
/// the same file, if known.
pub fn find_stale_base<'a>(
    text: &str,
    active: &Revision,
    history: &'a [Revision],
    last_applied: Option<&'a Revision>,
) -> Option<&'a Revision> {
    let active_distance = count_differing_lines(text, &active.text);
    if active_distance == 0 || last_applied.is_some_and(|revision| revision.text == active.text) {
        return None;
    }
    // The file has seen everything up to `last_applied`, so a resemblance to anything older is a deliberate revert.
    let seen_number = last_applied.map_or(0, |revision| revision.number);
    let unseen = history.iter().rev().filter(|revision| revision.number >= seen_number);
    let outdated = last_applied.into_iter().chain(unseen).filter(|revision| revision.text != active.text);
    let (distance, base) = outdated
        .map(|revision| (count_differing_lines(text, &revision.text), revision))
        .min_by_key(|(distance, _)| *distance)?;
    // A tie means that both changed the same lines, which is a conflict if the file is known to predate `active`.
    (distance < active_distance || (distance == active_distance && last_applied == Some(base))).then_some(base)
}

/// Returns the size of the symmetric difference of two multisets of non-blank lines.
fn count_differing_lines(left: &str, right: &str) -> usize {
    let mut balances = HashMap::<&str, isize>::new();
    for (text, weight) in [(left, 1), (right, -1)] {
        for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
            *balances.entry(line).or_default() += weight;
        }
    }
    balances.values().map(|balance| balance.unsigned_abs()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The history is "a", "a b" and the active "a b c", with one word per line. Returns the stale base's number.
    fn find_base_number(words: &str, last_applied_number: Option<u64>) -> Option<u64> {
        let create = |(number, words): (u64, &str)| Revision {
            number,
            text: words.replace(' ', "\n"),
            signature: String::new(),
        };
        let revisions = [(1, "a"), (2, "a b"), (3, "a b c")].map(create);
        let last_applied = revisions.iter().find(|revision| Some(revision.number) == last_applied_number);
        find_stale_base(&words.replace(' ', "\n"), &revisions[2], &revisions[..2], last_applied).map(|base| base.number)
    }

    #[test]
    fn edit_of_active_text_is_current() {
        assert_eq!([None, Some(1), Some(3)].map(|number| find_base_number("a b c d", number)), [None; 3]);
    }

    #[test]
    fn older_copy_is_stale() {
        assert_eq!([find_base_number("a", None), find_base_number("a b", Some(1))], [Some(1), Some(2)]);
    }

    #[test]
    fn edited_older_copy_is_stale() {
        assert_eq!([find_base_number("a d", None), find_base_number("a b d", Some(2))], [Some(1), Some(2)]);
    }

    #[test]
    fn revert_of_seen_change_is_current() {
        assert_eq!([find_base_number("a", Some(3)), find_base_number("a c", Some(2))], [None; 2]);
    }

    #[test]
    fn conflicting_edit_is_stale() {
        let create = |number, text: &str| Revision { number, text: text.into(), signature: String::new() };
        let (base, active) = (create(1, "cpus = 2"), create(2, "cpus = 4"));
        assert_eq!(find_stale_base("cpus = 8", &active, &[], Some(&base)), Some(&base));
    }
}
