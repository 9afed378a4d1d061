//! A replica's table of what one tenant holds on each server. It does no I/O.
//!
//! Each count is an upper bound. Its server assigns its version, so tables can be merged in any order.

use std::collections::BTreeMap;

use outboard_config::tenant::Tenant;
use outboard_protocol::lease::{PendingGrant, QuotaAmount, QuotaCount, QuotaReport, QuotaTable};

pub fn is_within_quota(amount: QuotaAmount, tenant: &Tenant) -> bool {
    tenant.max_gpus.is_none_or(|max| amount.devices <= max.into())
        && tenant.max_gpu_memory.is_none_or(|max| amount.memory <= max.bytes())
}

#[derive(Default)]
pub struct QuotaCounts {
    pub table: QuotaTable,
    /// The ID of the last grant that this server has approved for each node.
    approved_ids: BTreeMap<String, String>,
}

fn combine_upper_bounds(first: QuotaCount, second: QuotaCount) -> QuotaCount {
    let (devices, memory) = (first.devices.max(second.devices), first.memory.max(second.memory));
    QuotaCount { version: first.version.max(second.version), devices, memory }
}

impl QuotaCounts {
    pub fn get_count(&self, node: &str) -> QuotaCount {
        self.table.get(node).copied().unwrap_or_default()
    }

    fn merge_count(&mut self, node: String, count: QuotaCount) {
        let stored = self.table.entry(node).or_default();
        if count.version >= stored.version {
            *stored = if count.version > stored.version { count } else { combine_upper_bounds(*stored, count) };
        }
    }

    pub fn merge_table(&mut self, table: QuotaTable) {
        table.into_iter().for_each(|(node, count)| self.merge_count(node, count));
    }

    /// Returns the counts that `table` lacks.
    pub fn list_differences(&self, table: &QuotaTable) -> QuotaTable {
        let differences = self.table.iter().filter(|&(node, count)| table.get(node) != Some(count));
        differences.map(|(node, count)| (node.clone(), *count)).collect()
    }

    /// A pending grant that still waits for this `coordinator` is not counted. Otherwise racing grants would all be
    /// refused because of each other.
    pub fn record_report(&mut self, node: &str, report: &QuotaReport, coordinator: &str) {
        let may_be_approved =
            |grant: &&PendingGrant| grant.coordinator != coordinator || self.approved_ids.get(node) == Some(&grant.id);
        let amount = report.granted + report.pending.iter().filter(may_be_approved).map(|grant| grant.amount).sum();
        self.merge_count(node.into(), QuotaCount::new(report.version, amount));
    }

    /// Raises the count of `node` to include the pending grant of `report`. Returns whether the count has changed.
    pub fn record_approval(&mut self, node: &str, report: &QuotaReport) -> bool {
        let (previous, approved) = (self.get_count(node), QuotaCount::new(report.version, report.sum_amounts()));
        // A later report may have been recorded while the grant was waiting.
        let is_newer = approved.version > previous.version;
        self.merge_count(node.into(), if is_newer { approved } else { combine_upper_bounds(previous, approved) });
        self.approved_ids.extend(report.pending.iter().map(|grant| (node.into(), grant.id.clone())));
        self.get_count(node) != previous
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_report(version: u64, coordinator: &str) -> QuotaReport {
        let amount = QuotaAmount { devices: 1, memory: 8 };
        let pending = Some(PendingGrant { id: "id".into(), amount, coordinator: coordinator.into() });
        QuotaReport { version, granted: amount, pending }
    }

    #[test]
    fn pending_grant_counts_if_it_may_be_approved() {
        let mut counts = QuotaCounts::default();
        counts.record_report("a", &create_report(1, "other"), "own");
        assert_eq!(counts.get_count("a").devices, 2);
        counts.record_report("a", &create_report(3, "own"), "own");
        assert_eq!(counts.get_count("a").devices, 1);
        assert_eq!([(); 2].map(|()| counts.record_approval("a", &create_report(2, "own"))), [true, false]);
        assert_eq!(counts.get_count("a"), QuotaCount { version: 3, devices: 2, memory: 16 });
        counts.record_report("a", &create_report(4, "own"), "own");
        assert_eq!(counts.get_count("a").devices, 2);
    }

    #[test]
    fn merge_order_does_not_matter() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..200 {
            let generate_table = |_| {
                let count = QuotaCount { version: rng.u64(1..4), devices: rng.u64(..4), memory: rng.u64(..4) };
                QuotaTable::from([(rng.char('a'..'c').into(), count)])
            };
            let mut tables: Vec<_> = (0..8).map(generate_table).collect();
            let [first, second] = [(); 2].map(|()| {
                let mut counts = QuotaCounts::default();
                rng.shuffle(&mut tables);
                tables.iter().for_each(|table| counts.merge_table(table.clone()));
                counts
            });
            assert_eq!(first.table, second.table);
        }
    }
}
