//! Text formatting for lease messages and identifiers.

use std::collections::BTreeMap;
use std::fmt;

use crate::secret::Secret;

/// Displays a byte count in MiB or GiB. It rounds down, so that a size displayed as free can be requested.
pub struct ByteSize(pub u64);

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 >> 20 {
            0 => f.write_str("0"),
            mib if mib.is_multiple_of(1024) => write!(f, "{}GiB", mib >> 10),
            mib if mib >= 10 << 10 => write!(f, "{}.{}GiB", mib >> 10, (mib % 1024 * 10) >> 10),
            mib => write!(f, "{mib}MiB"),
        }
    }
}

/// Lists each distinct label with its number of occurrences, as in `2 × whole GPU, 1 × MIG 1g.10gb`.
pub fn format_counts(labels: impl Iterator<Item = String>) -> String {
    let mut counts = BTreeMap::<String, usize>::new();
    labels.for_each(|label| *counts.entry(label).or_default() += 1);
    counts.iter().map(|(label, count)| format!("{count} × {label}")).collect::<Vec<_>>().join(", ")
}

/// Returns 12 random hexadecimal digits.
pub(super) fn generate_random_id() -> String {
    hex::encode(&Secret::random().as_bytes()[..6])
}

/// Fields that release 0.1.0 lacks are omitted while they have their default.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_down() {
        let formatted = [0, 512 << 20, 1536 << 20, 2 << 30, (80 << 30) - 1].map(|bytes| ByteSize(bytes).to_string());
        assert_eq!(formatted, ["0", "512MiB", "1536MiB", "2GiB", "79.9GiB"]);
    }
}
