//! Obtains approval for this server's grants, and tells the replicas about its releases.

use std::sync::Arc;
use std::time::Duration;

use outboard_config::tenant::Tenant;
use outboard_config::{ClusterFile, ClusterFileWatcher, Name};
use outboard_identity::{Peer, Role};
use outboard_protocol::lease::{
    ByteSize, Lease, PendingGrant, QUOTA_EXCEEDED_STATUS, QuotaAmount, QuotaCount, QuotaDecision, QuotaTable, Request,
};
use outboard_protocol::{Refusal, Response};
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;
use tokio_rustls::rustls::ClientConfig;

use super::coordinator::{COORDINATOR_COUNT, Coordinator};
use super::counts::is_within_quota;
use super::ledger::{LeaseCounter, QuotaLedger};
use super::peers::PeerClients;
use crate::refusal::refuse_not_permitted;

/// It allows for one timeout of the coordinator's own requests.
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(7);

pub struct QuotaEnforcer {
    pub ledger: Arc<QuotaLedger>,
    pub coordinator: Coordinator,
    node: Name,
    config: ClusterFileWatcher,
    peers: Arc<PeerClients>,
}

fn describe_amount(QuotaAmount { devices, memory }: QuotaAmount) -> String {
    format!("{devices} device{} with {}", if devices == 1 { "" } else { "s" }, ByteSize(memory))
}

fn describe_quota(tenant: &Tenant) -> String {
    let devices = tenant.max_gpus.map(|count| format!("max_gpus = {count}"));
    let limits: Vec<_> =
        devices.into_iter().chain(tenant.max_gpu_memory.map(|size| format!("max_gpu_memory = {size}"))).collect();
    format!("the quota of {} ({})", tenant.name, limits.join(", "))
}

impl QuotaEnforcer {
    pub fn new(node: Name, config: ClusterFileWatcher, tls: Arc<ClientConfig>, count_leases: LeaseCounter) -> Self {
        let (peers, ledger) = (PeerClients::new(tls), Arc::new(QuotaLedger::new(count_leases)));
        let coordinator = Coordinator {
            node: node.clone(),
            config: config.clone(),
            peers: peers.clone(),
            ledger: ledger.clone(),
            queries: Default::default(),
        };
        Self { ledger, coordinator, node, config, peers }
    }

    /// Closes idle connections, and sends the counts that have changed since the last call.
    pub fn run_maintenance(&self) {
        self.peers.close_idle_connections();
        let file = self.config.current();
        for tenant in file.config.tenants.iter().filter(|tenant| tenant.has_quota()) {
            self.publish_count(&file, tenant);
            self.coordinator.broadcast_counts(&file, tenant.name.as_str());
        }
    }

    /// Refuses a request that would exceed the quota even if the tenant held nothing else.
    pub fn check_request_size(tenant: &Tenant, amount: QuotaAmount) -> Response<()> {
        if is_within_quota(amount, tenant) {
            return Ok(());
        }
        Err(refuse_not_permitted(format!("the request exceeds {}; request less", describe_quota(tenant))))
    }

    /// The guard must be held from before leases are reserved until they are confirmed or removed.
    pub async fn lock_grants(&self, tenant: &Tenant) -> OwnedMutexGuard<()> {
        self.ledger.with_state(tenant.name.as_str(), |state| state.grant_lock.clone()).lock_owned().await
    }

    /// Obtains approval for `leases`, which are reserved. The caller must confirm or remove them before it yields.
    pub async fn request_approval(&self, tenant: &Tenant, leases: &[Lease]) -> Response<()> {
        let (file, name) = (self.config.current(), tenant.name.as_str());
        let amount = leases.iter().map(|lease| QuotaAmount { devices: 1, memory: lease.memory }).sum();
        scopeguard::defer! { self.ledger.with_state(name, |state| state.pending = None); }
        let replicas = self.ledger.get_replicas(&file, name);
        for node in replicas.iter().take(COORDINATOR_COUNT) {
            let grant = PendingGrant { id: leases[0].id.clone(), amount, coordinator: node.name.to_string() };
            self.ledger.with_state(name, |state| state.pending = Some(grant));
            let report = self.ledger.build_report(name, 0);
            let approved_amount = report.sum_amounts();
            let result = if node.name == self.node {
                Ok(self.coordinator.decide_grant(&self.node, name, &report).await)
            } else {
                self.peers
                    .start_call(node, Request::ApproveGrant { tenant: name.into(), report }, APPROVAL_TIMEOUT)
                    .await
            };
            let (held, unreachable_node) = match result {
                Ok(QuotaDecision::Approved) => {
                    // The coordinator has stored this count on a majority, so it need not be sent again.
                    self.ledger.with_state(name, |state| state.published = Some(approved_amount));
                    return Ok(());
                }
                Ok(QuotaDecision::Exceeded { held, unreachable_node }) => (describe_amount(held), unreachable_node),
                Ok(QuotaDecision::NoMajority) | Err(_) => continue,
            };
            let remedy = unreachable_node.map_or("; release some, or wait".into(), |node| {
                format!(", including leases on {node}, which does not respond; repair it, or remove it from the cluster file")
            });
            let (requested, quota) = (describe_amount(amount), describe_quota(tenant));
            let reason = format!("leasing {requested} would exceed {quota}, who holds {held}{remedy}");
            return Err(Refusal::new(QUOTA_EXCEEDED_STATUS, reason));
        }
        let names: Vec<_> = replicas.iter().map(|node| node.name.as_str()).collect();
        let reason = format!(
            "{} cannot check {}, because it reaches no majority of {}; repair those, or remove them from the cluster file",
            self.node,
            describe_quota(tenant),
            names.join(", ")
        );
        Err(Refusal::new(QUOTA_EXCEEDED_STATUS, reason))
    }

    /// Returns once another replica has the current count of `tenant`, or all have failed.
    pub async fn publish_release(&self, tenant: &str) {
        let file = self.config.current();
        let Some(limits) = file.config.find_tenant(tenant) else { return };
        // No count is published during a grant.
        let guard = self.lock_grants(limits).await;
        // The replicas may have a count from before this daemon started.
        self.ledger.with_state(tenant, |state| state.published = None);
        let task = self.publish_count(&file, limits);
        drop(guard);
        if let Some(task) = task {
            let _ = task.await;
        }
    }

    /// If the count of `tenant` has changed, sends it to the first replica other than this server, so that it survives this
    /// server's failure. That replica passes it on to the others.
    fn publish_count(&self, file: &Arc<ClusterFile>, tenant: &Tenant) -> Option<JoinHandle<()>> {
        let name = tenant.name.as_str();
        let report = tenant.has_quota().then(|| self.ledger.take_unpublished_report(name))??;
        let table = QuotaTable::from([(self.node.to_string(), QuotaCount::new(report.version, report.granted))]);
        let replicas = self.ledger.get_replicas(file, name);
        if replicas.iter().any(|node| node.name == self.node) {
            self.ledger.store_counts(name, table.clone(), false);
        }
        let others = replicas.into_iter().filter(|node| node.name != self.node).collect();
        let request = Request::StoreQuotaCounts { tenant: name.into(), table, returns_differences: false };
        let peers = self.peers.clone();
        Some(tokio::spawn(async move { drop(peers.call_any(others, request).await) }))
    }

    /// Only the cluster's GPU servers may take part in a quota.
    pub fn authorize_peer(&self, peer: &Peer, tenant: &str) -> Response<()> {
        let config = &self.config.current().config;
        if peer.role != Role::Node || !config.gpu_servers().any(|node| node.name == peer.name) {
            return Err(refuse_not_permitted(format!(
                "{peer} is not a GPU server in the cluster file of {}",
                self.node
            )));
        }
        tenant.parse::<Name>().map(drop).map_err(|error| refuse_not_permitted(error.to_string()))
    }
}
