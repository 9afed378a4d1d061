//! The messages with which servers enforce a tenant's quota together.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::ops::Add;

use serde::{Deserialize, Serialize};

/// The `status` of a refusal that lasts only until the tenant releases other leases: `CUDA_ERROR_OUT_OF_MEMORY`.
pub const QUOTA_EXCEEDED_STATUS: i32 = 2;

/// What some leases count against a quota.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuotaAmount {
    pub devices: u64,
    /// In bytes.
    pub memory: u64,
}

impl Add for QuotaAmount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { devices: self.devices.saturating_add(other.devices), memory: self.memory.saturating_add(other.memory) }
    }
}

impl Sum for QuotaAmount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}

/// One tenant's leases on one server.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuotaReport {
    /// It increases with each of the server's reports.
    pub version: u64,
    pub granted: QuotaAmount,
    /// A server has at most one pending grant for each tenant.
    pub pending: Option<PendingGrant>,
}

impl QuotaReport {
    /// Includes the pending grant.
    pub fn sum_amounts(&self) -> QuotaAmount {
        self.granted + self.pending.as_ref().map(|grant| grant.amount).unwrap_or_default()
    }
}

/// An upper bound on one tenant's leases on one server. It is encoded as an array, so that the counts of 600 servers fit
/// in one message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[u64; 3]", into = "[u64; 3]")]
pub struct QuotaCount {
    /// The version of the [`QuotaReport`] that it comes from.
    pub version: u64,
    pub devices: u64,
    pub memory: u64,
}

/// Keyed by node name.
pub type QuotaTable = BTreeMap<String, QuotaCount>;

impl QuotaCount {
    pub fn new(version: u64, QuotaAmount { devices, memory }: QuotaAmount) -> Self {
        Self { version, devices, memory }
    }

    pub fn get_amount(self) -> QuotaAmount {
        QuotaAmount { devices: self.devices, memory: self.memory }
    }
}

impl From<[u64; 3]> for QuotaCount {
    fn from([version, devices, memory]: [u64; 3]) -> Self {
        Self { version, devices, memory }
    }
}

impl From<QuotaCount> for [u64; 3] {
    fn from(QuotaCount { version, devices, memory }: QuotaCount) -> Self {
        [version, devices, memory]
    }
}

/// Leases that reserve their devices, and that no program can use until a coordinator approves them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingGrant {
    pub id: String,
    pub amount: QuotaAmount,
    /// The node that was asked for approval.
    pub coordinator: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QuotaDecision {
    Approved,
    Exceeded {
        /// What the tenant holds on all servers, without the pending grant.
        held: QuotaAmount,
        /// A server that does not respond, and whose last count is part of `held`.
        unreachable_node: Option<String>,
    },
    /// The coordinator cannot store an approval on a majority of the replicas.
    NoMajority,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_of_600_servers_fits_in_one_message() {
        let count = QuotaCount { version: 1 << 52, devices: 4096, memory: 1 << 43 };
        let table: QuotaTable = (0..600).map(|index| (format!("{index:063}"), count)).collect();
        assert!(crate::encode(&table).len() < 63 << 10);
    }
}
