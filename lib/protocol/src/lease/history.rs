//! Queries of a server's usage records.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// The maximum number of rows in a [`HistoryPage`].
pub const HISTORY_PAGE_SIZE: usize = 128;
pub const MILLIS_PER_DAY: u64 = 86_400_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HistoryQuery {
    /// A Unix timestamp in milliseconds.
    pub since_millis: u64,
    pub group: HistoryGroup,
}

/// Selects the key of each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HistoryGroup {
    Tenant,
    /// `TENANT/HOLDER`, or `TENANT/` for programs without a lease and for records that have been summarized.
    Holder,
    /// The device's UUID.
    Gpu,
    /// The number of days since the Unix epoch.
    Day,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageTotal {
    /// The leases and unleased programs that started.
    pub count: u64,
    /// Each duration times the fraction of a GPU that was held.
    pub gpu_millis: u64,
    /// Each duration times the memory that was held.
    pub mib_seconds: u64,
    pub busy_micros: u64,
    /// Link traffic from and to the tenant's programs, in bytes.
    pub received: u64,
    pub sent: u64,
}

impl AddAssign for UsageTotal {
    fn add_assign(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.gpu_millis = self.gpu_millis.saturating_add(other.gpu_millis);
        self.mib_seconds = self.mib_seconds.saturating_add(other.mib_seconds);
        self.busy_micros = self.busy_micros.saturating_add(other.busy_micros);
        self.received = self.received.saturating_add(other.received);
        self.sent = self.sent.saturating_add(other.sent);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HistoryPage {
    /// Sorted by key.
    pub rows: Vec<(String, UsageTotal)>,
    /// The server has no records from before this Unix timestamp in milliseconds.
    pub recorded_since_millis: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn largest_page_fits_in_one_message() {
        let max = u64::MAX;
        let total =
            UsageTotal { count: max, gpu_millis: max, mib_seconds: max, busy_micros: max, received: max, sent: max };
        let page = HistoryPage { rows: vec![("n".repeat(127), total); HISTORY_PAGE_SIZE], recorded_since_millis: max };
        assert!(crate::encode(&page).len() < 63 << 10);
    }
}
