//! What this server knows about each tenant that has a quota.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use aws_lc_rs::digest::{SHA256, digest};
use outboard_config::{ClusterFile, Config, Node};
use outboard_protocol::lease::{PendingGrant, QuotaAmount, QuotaReport, QuotaTable};
use parking_lot::Mutex;

use super::counts::QuotaCounts;
use crate::history::get_unix_micros;

pub const REPLICA_COUNT: usize = 3;

/// Returns what a tenant holds on this server, without a pending grant.
pub type LeaseCounter = Box<dyn Fn(&str) -> QuotaAmount + Send + Sync>;

#[derive(Default)]
pub struct TenantState {
    /// Held from the reservation of a grant to its confirmation.
    pub grant_lock: Arc<tokio::sync::Mutex<()>>,
    pub pending: Option<PendingGrant>,
    /// The version of the last report. It follows the clock, so that it also increases across a restart.
    version: u64,
    /// The count that the replicas may have for this server, or `None` if they may disagree.
    pub published: Option<QuotaAmount>,
    /// Empty unless this server is a replica.
    pub counts: QuotaCounts,
    /// The counts that were last sent to all other replicas.
    broadcast_table: QuotaTable,
    /// The replicas, and the cluster file from which they were selected.
    replicas: (Vec<Node>, Weak<ClusterFile>),
}

pub struct QuotaLedger {
    count_leases: LeaseCounter,
    tenants: Mutex<BTreeMap<String, TenantState>>,
}

/// Returns the GPU servers that store the counts of `tenant`, in order of preference. All releases must agree on them.
fn select_replicas(config: &Config, tenant: &str) -> Vec<Node> {
    let mut nodes: Vec<_> = config.gpu_servers().collect();
    nodes.sort_by_cached_key(|node| digest(&SHA256, format!("{tenant}/{}", node.name).as_bytes()).as_ref().to_vec());
    nodes.into_iter().take(REPLICA_COUNT).cloned().collect()
}

impl QuotaLedger {
    pub fn new(count_leases: LeaseCounter) -> Self {
        Self { count_leases, tenants: Mutex::default() }
    }

    pub fn with_state<T>(&self, tenant: &str, action: impl FnOnce(&mut TenantState) -> T) -> T {
        let create_state = || TenantState { published: Some(QuotaAmount::default()), ..TenantState::default() };
        action(self.tenants.lock().entry(tenant.into()).or_insert_with(create_state))
    }

    /// Caches [`select_replicas`], which hashes the name of every server.
    pub fn get_replicas(&self, file: &Arc<ClusterFile>, tenant: &str) -> Vec<Node> {
        self.with_state(tenant, |TenantState { replicas, .. }| {
            if !std::ptr::eq(replicas.1.as_ptr(), Arc::as_ptr(file)) {
                *replicas = (select_replicas(&file.config, tenant), Arc::downgrade(file));
            }
            replicas.0.clone()
        })
    }

    /// The report's version is greater than `known_version`, even if the clock has been set back.
    pub fn build_report(&self, tenant: &str, known_version: u64) -> QuotaReport {
        let granted = (self.count_leases)(tenant);
        self.with_state(tenant, |state| {
            state.version = get_unix_micros().max(state.version.max(known_version).saturating_add(1));
            let report = QuotaReport { version: state.version, granted, pending: state.pending.clone() };
            state.published.take_if(|published| *published != report.sum_amounts());
            report
        })
    }

    /// Returns a report if the replicas need one, and assumes that the caller sends it.
    pub fn take_unpublished_report(&self, tenant: &str) -> Option<QuotaReport> {
        let granted = (self.count_leases)(tenant);
        let is_due =
            |state: &mut TenantState| state.pending.is_none() && state.published.replace(granted) != Some(granted);
        self.with_state(tenant, is_due).then(|| self.build_report(tenant, 0))
    }

    /// Returns this replica's counts if they have changed since the last call.
    pub fn take_changed_table(&self, tenant: &str) -> Option<QuotaTable> {
        self.with_state(tenant, |TenantState { counts, broadcast_table, .. }| {
            (counts.table != *broadcast_table).then(|| {
                broadcast_table.clone_from(&counts.table);
                counts.table.clone()
            })
        })
    }

    /// Merges `table`. With `returns_differences`, returns the counts that it lacks.
    pub fn store_counts(&self, tenant: &str, table: QuotaTable, returns_differences: bool) -> QuotaTable {
        self.with_state(tenant, |TenantState { counts, .. }| {
            let differences = returns_differences.then(|| counts.list_differences(&table));
            counts.merge_table(table);
            differences.unwrap_or_default()
        })
    }
}
