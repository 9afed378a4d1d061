//! Approves or refuses the grants of a tenant, one at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use outboard_config::{ClusterFile, ClusterFileWatcher, Name, Node};
use outboard_protocol::lease::{QuotaDecision, QuotaReport, QuotaTable, Request};
use parking_lot::Mutex;

use super::counts::{QuotaCounts, is_within_quota};
use super::ledger::{QuotaLedger, REPLICA_COUNT};
use super::peers::{PeerClients, PeerFailure, REQUEST_TIMEOUT};

/// Every majority of the replicas includes one of this many first ones.
pub const COORDINATOR_COUNT: usize = 2;
/// Servers with different cluster files may choose different replicas, so all servers are queried this often.
const RECOUNT_INTERVAL: Duration = Duration::from_secs(60);
/// A server's message about a release may be lost, so a refusal rests on a query that is at most this old.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

pub struct Coordinator {
    pub node: Name,
    pub config: ClusterFileWatcher,
    pub peers: Arc<PeerClients>,
    pub ledger: Arc<QuotaLedger>,
    /// Keyed by tenant. Each is locked during a decision.
    pub queries: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<QueryHistory>>>>,
}

#[derive(Default)]
pub struct QueryHistory {
    /// When all servers were last queried, and with which cluster file.
    last_recount: Option<(Instant, Weak<ClusterFile>)>,
    /// When the servers that have leases were last queried.
    last_refresh_at: Option<Instant>,
    /// The servers that did not respond to the last query.
    failed_nodes: BTreeSet<String>,
}

impl Coordinator {
    fn with_counts<T>(&self, tenant: &str, action: impl FnOnce(&mut QuotaCounts) -> T) -> T {
        self.ledger.with_state(tenant, |state| action(&mut state.counts))
    }

    /// Decides on the pending grant in `report`, which comes from the server `origin`.
    pub async fn decide_grant(&self, origin: &Name, tenant: &str, report: &QuotaReport) -> QuotaDecision {
        let lock = self.queries.lock().entry(tenant.into()).or_default().clone();
        let (mut history, file) = (lock.lock().await, self.config.current());
        let Some(limits) = file.config.find_tenant(tenant) else { return QuotaDecision::Approved };
        let list_others = || file.config.gpu_servers().filter(|node| node.name != *origin);
        let is_recount_recent = history.last_recount.as_ref().is_some_and(|(time, counted_file)| {
            time.elapsed() < RECOUNT_INTERVAL && std::ptr::eq(counted_file.as_ptr(), Arc::as_ptr(&file))
        });
        if !is_recount_recent {
            history.last_recount = Some((Instant::now(), Arc::downgrade(&file)));
            self.query_servers(&mut history, tenant, list_others().collect()).await;
        }
        let mut is_replicated = false;
        loop {
            let (holders, held_elsewhere) = self.with_counts(tenant, |counts| {
                let get_amount = |node: &&Node| counts.get_count(node.name.as_str()).get_amount();
                let holders: Vec<_> = list_others().filter(|node| get_amount(node).devices > 0).collect();
                let amount = holders.iter().map(get_amount).sum();
                (holders, amount)
            });
            if !is_within_quota(report.sum_amounts() + held_elsewhere, limits) {
                if history.last_refresh_at.is_none_or(|time| time.elapsed() > REFRESH_INTERVAL) {
                    self.query_servers(&mut history, tenant, holders).await;
                    continue;
                }
                let mut names = holders.iter().map(|node| node.name.to_string());
                let unreachable_node = names.find(|name| history.failed_nodes.contains(name));
                return QuotaDecision::Exceeded { held: report.granted + held_elsewhere, unreachable_node };
            }
            if !self.with_counts(tenant, |counts| counts.record_approval(origin.as_str(), report)) && is_replicated {
                return QuotaDecision::Approved;
            }
            // The response has the other coordinator's approvals, so the quota is checked again.
            is_replicated = self.exchange_counts(&file, tenant).await;
            if !is_replicated {
                return QuotaDecision::NoMajority;
            }
        }
    }

    /// Queries `nodes` concurrently. One that does not respond keeps its count, because its leases may continue.
    async fn query_servers(&self, history: &mut QueryHistory, tenant: &str, nodes: Vec<&Node>) {
        history.failed_nodes.clear();
        let start_call = |node: &&Node| {
            let known_version = self.with_counts(tenant, |counts| counts.get_count(node.name.as_str()).version);
            let request = Request::ReportQuota { tenant: tenant.into(), known_version };
            (known_version, (node.name != self.node).then(|| self.peers.start_call(node, request, REQUEST_TIMEOUT)))
        };
        let calls: Vec<_> = nodes.iter().map(start_call).collect();
        for (Node { name, .. }, (known_version, call)) in nodes.into_iter().zip(calls) {
            let result = match call {
                Some(call) => call.await,
                None => Ok(self.ledger.build_report(tenant, known_version)),
            };
            match result {
                Ok(report) => {
                    self.with_counts(tenant, |counts| counts.record_report(name.as_str(), &report, self.node.as_str()))
                }
                Err(_) => drop(history.failed_nodes.insert(name.to_string())),
            }
        }
        history.last_refresh_at = Some(Instant::now());
    }

    /// Sends this server's counts to another replica, and merges its response. Returns `false` if the other coordinator
    /// may be approving grants without this one's knowledge.
    async fn exchange_counts(&self, file: &Arc<ClusterFile>, tenant: &str) -> bool {
        let (mut replicas, table) =
            (self.ledger.get_replicas(file, tenant), self.with_counts(tenant, |counts| counts.table.clone()));
        // Of two replicas, the first one breaks the tie.
        let mut has_majority =
            replicas.len() < REPLICA_COUNT && replicas.iter().take(1).any(|node| node.name == self.node);
        replicas.retain(|node| node.name != self.node);
        let request = Request::StoreQuotaCounts { tenant: tenant.into(), table, returns_differences: true };
        match self.peers.call_any(replicas, request).await {
            Ok(differences) => {
                self.with_counts(tenant, |counts| counts.merge_table(differences));
                has_majority = true;
            }
            Err(failure) => has_majority |= failure == PeerFailure::Inactive,
        }
        has_majority
    }

    /// Sends this replica's counts to the others, if they have changed since the last call.
    pub fn broadcast_counts(&self, file: &Arc<ClusterFile>, tenant: &str) {
        let Some(table) = self.ledger.take_changed_table(tenant) else { return };
        let request = Request::StoreQuotaCounts { tenant: tenant.into(), table, returns_differences: false };
        for node in self.ledger.get_replicas(file, tenant).iter().filter(|node| node.name != self.node) {
            drop(self.peers.start_call::<QuotaTable>(node, request.clone(), REQUEST_TIMEOUT));
        }
    }
}
