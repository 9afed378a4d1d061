//! Reconciles the servers' leases with the claims, and the published devices with the servers.

use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::future::join_all;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::ListParams;
use kube::runtime::reflector::{self, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use outboard_common::warn_rate_limited;
use outboard_identity::Identity;
use outboard_lease::{Error, Holder, Lease, LeaseClient};
use outboard_protocol::lease::{Request, ServerStatus};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::claim::list_allocated_devices;
use crate::inventory::build_inventory;
use crate::publisher::Publisher;
use crate::settings::Settings;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// Changes to claims within this time are handled together.
const MIN_PASS_INTERVAL: Duration = Duration::from_millis(100);
/// A server that has not responded by then is skipped for one pass.
const SERVER_TIMEOUT: Duration = Duration::from_secs(3);
const RENEW_INTERVAL: Duration = Duration::from_secs(60);

struct ServerState {
    address: String,
    status: ServerStatus,
    leases: Vec<Lease>,
}

/// One claim's leases on one server.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ClaimLeases<'a> {
    claim_uid: &'a str,
    server: &'a str,
    address: &'a str,
    tenant: &'a str,
}

struct Controller {
    settings: Settings,
    api: Api<ResourceClaim>,
    claims: Store<ResourceClaim>,
    publisher: Publisher,
    last_renewal_at: Option<Instant>,
}

pub async fn run_controller(client: Client, settings: Settings, reader_key: &Path) -> Result<()> {
    let (api, (claims, writer), changed) = (Api::all(client.clone()), reflector::store(), Arc::new(Notify::new()));
    let notifier = changed.clone();
    tokio::spawn(watcher(api.clone(), watcher::Config::default()).default_backoff().reflect(writer).for_each(
        move |event| {
            match event {
                Ok(_) => notifier.notify_one(),
                Err(error) => warn_rate_limited!("cannot watch the claims: {error}"),
            }
            ready(())
        },
    ));
    let mut controller = Controller { settings, api, claims, publisher: Publisher::new(client), last_renewal_at: None };
    loop {
        let servers = controller.settings.get_servers(&Identity::load(reader_key)?)?;
        let read_state = |mut client: LeaseClient| {
            let leases = client.list_usage()?.into_iter().filter_map(|entry| entry.lease).collect();
            Ok(ServerState { address: client.server, status: client.status, leases })
        };
        let results =
            spawn_blocking(move || servers.call_all(Some(Instant::now() + SERVER_TIMEOUT), read_state)).await?;
        for result in [controller.reconcile_leases(&results).await, controller.publish_devices(&results).await] {
            result.unwrap_or_else(|error| warn_rate_limited!("{error:#}"));
        }
        sleep(MIN_PASS_INTERVAL).await;
        let _ = timeout(POLL_INTERVAL, changed.notified()).await;
    }
}

/// Returns the claim UID and the server of each allocated device.
fn list_allocations<'a>(claims: impl Iterator<Item = &'a ResourceClaim>) -> BTreeSet<(&'a str, &'a str)> {
    let list_servers = |claim: &'a ResourceClaim| {
        let uid = claim.metadata.uid.as_deref().unwrap_or_default();
        list_allocated_devices(claim).into_iter().map(move |result| (uid, result.pool.as_str()))
    };
    claims.flat_map(list_servers).collect()
}

impl Controller {
    async fn reconcile_leases(&mut self, results: &[Result<ServerState, Error>]) -> Result<()> {
        let mut groups = BTreeSet::new();
        for ServerState { address, status, leases } in results.iter().flatten() {
            groups.extend(leases.iter().filter_map(|Lease { holder, tenant, .. }| {
                Some(ClaimLeases {
                    claim_uid: self.settings.parse_claim_uid(holder)?,
                    server: &status.node,
                    address,
                    tenant,
                })
            }));
        }
        // Renewal does not depend on the API server, so that running pods survive its failure.
        if self.last_renewal_at.is_none_or(|time| time.elapsed() > RENEW_INTERVAL) {
            self.last_renewal_at = Some(Instant::now());
            self.send_requests(&groups, |holder| Request::Renew { holder, migration_blocked: false }).await;
        }
        let cached_claims = self.claims.state();
        let allocations = list_allocations(cached_claims.iter().map(Arc::as_ref));
        groups.retain(|group| !allocations.contains(&(group.claim_uid, group.server)));
        if !groups.is_empty() {
            // The cache may lag. This list is newer than the leases, so it has every allocation that they were granted for.
            let claims = self.api.list(&ListParams::default()).await.context("cannot list the claims")?;
            let allocations = list_allocations(claims.iter());
            groups.retain(|group| !allocations.contains(&(group.claim_uid, group.server)));
            groups.iter().for_each(|group| log::info!("releasing claim {} on {}", group.claim_uid, group.server));
            self.send_requests(&groups, |holder| Request::Release { holder, if_idle: None }).await;
        }
        Ok(())
    }

    /// Sends the requests concurrently, each with its tenant's key. A later pass repeats those that fail.
    async fn send_requests(&self, groups: &BTreeSet<ClaimLeases<'_>>, build_request: fn(Holder) -> Request) {
        let keys = self.settings.list_tenant_keys();
        let send_request = async |&ClaimLeases { claim_uid, address, tenant, .. }: &ClaimLeases<'_>| {
            let key = keys.iter().find(|key| key.peer().name.as_str() == tenant);
            let tls = key.with_context(|| format!("the tenants' secret has no key of {tenant}"))?.client_config()?;
            let (address, request) = (address.to_owned(), build_request(self.settings.get_holder(claim_uid)?));
            anyhow::Ok(spawn_blocking(move || LeaseClient::open(&address, &tls)?.query_leases(&request)).await??)
        };
        for error in join_all(groups.iter().map(send_request)).await.into_iter().filter_map(Result::err) {
            warn_rate_limited!("cannot renew or release a lease: {error:#}");
        }
    }

    async fn publish_devices(&mut self, results: &[Result<ServerState, Error>]) -> Result<()> {
        let (mut devices, mut restrictions) = (BTreeMap::new(), Vec::new());
        for result in results {
            match result {
                Ok(ServerState { status, leases, .. }) => {
                    let foreign = leases.iter().filter(|lease| self.settings.parse_claim_uid(&lease.holder).is_none());
                    let inventory = build_inventory(status, &foreign.collect::<Vec<_>>());
                    devices.insert(status.node.clone(), inventory.devices);
                    restrictions.extend(inventory.restrictions);
                }
                Err(error) => {
                    warn_rate_limited!("{error}");
                    if let Error::Server { server, .. } = error {
                        restrictions.push(format!("{server} (not responding)"));
                    }
                }
            }
        }
        self.publisher.report_restrictions(&self.claims.state(), &restrictions);
        self.publisher.publish_slices(devices).await
    }
}
