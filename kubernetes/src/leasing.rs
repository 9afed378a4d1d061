//! Leases the devices that Kubernetes has allocated to a claim. Every step is idempotent, and blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use outboard_lease::{GrantedLease, Holder, LeaseClient, Servers};
use outboard_protocol::lease::{AcquireResponse, LeaseRequest, MAX_TTL_SECONDS, Request};

use crate::claim::{get_device_name, get_device_request};

const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(3);

/// The address of each server that has responded, keyed by its name.
#[derive(Default)]
pub struct AddressCache(Mutex<BTreeMap<String, String>>);

impl AddressCache {
    fn connect_to_server(&self, servers: &Servers, name: &str) -> Result<LeaseClient> {
        let lock_addresses = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let cached_address = lock_addresses().get(name).cloned();
        let cached = cached_address.and_then(|address| LeaseClient::open(&address, &servers.tls).ok());
        if let Some(client) = cached.filter(|client| client.status.node == name) {
            return Ok(client);
        }
        let (mut found, mut failure) = (None, None);
        // In reverse, so that the first address of a server is the one that remains.
        for result in servers.call_all(Some(Instant::now() + DISCOVERY_TIMEOUT), Ok).into_iter().rev() {
            match result {
                Ok(client) => {
                    lock_addresses().insert(client.status.node.clone(), client.server.clone());
                    found = Some(client).filter(|client| client.status.node == name).or(found);
                }
                Err(error) => failure = Some(error),
            }
        }
        found.with_context(|| {
            format!("cannot reach {name}{}", failure.map(|error| format!(": {error}")).unwrap_or_default())
        })
    }
}

/// Gives `holder` a lease for each of `results`, unless it has one. Returns the servers of the leases.
pub fn acquire_leases(
    servers: &Servers,
    addresses: &AddressCache,
    holder: &Holder,
    results: &[DeviceRequestAllocationResult],
) -> Result<Servers> {
    let mut used = Servers { addresses: Vec::new(), tls: servers.tls.clone() };
    for name in results.iter().map(|result| &result.pool).collect::<BTreeSet<_>>() {
        let mut client = addresses.connect_to_server(servers, name)?;
        let mut requests = Vec::new();
        for (ordinal, result) in (0..).zip(results).filter(|(_, result)| result.pool == *name) {
            let gpu = client.status.gpus.iter().find(|gpu| get_device_name(gpu) == result.device);
            let gpu = gpu.with_context(|| format!("{name} has no device {}", result.device))?;
            requests.push(LeaseRequest {
                devices: vec![(ordinal, get_device_request(result, gpu)?)],
                device_count: results.len().try_into()?,
                device_uuid: Some(gpu.uuid.clone()),
                ..LeaseRequest::new(holder.clone(), Vec::new(), MAX_TTL_SECONDS)
            });
        }
        acquire_on_server(&mut client, holder, requests)?;
        used.addresses.push(client.server);
    }
    Ok(used)
}

fn acquire_on_server(client: &mut LeaseClient, holder: &Holder, mut requests: Vec<LeaseRequest>) -> Result<()> {
    let is_match = |request: &LeaseRequest, GrantedLease { lease, .. }: &GrantedLease| {
        request.device_uuid.as_ref() == Some(&lease.device) && request.devices == [(lease.ordinal, lease.kind.clone())]
    };
    let existing = client.query_leases(&Request::Find(holder.clone()))?;
    if existing.iter().all(|granted| requests.iter().any(|request| is_match(request, granted))) {
        requests.retain(|request| !existing.iter().any(|granted| is_match(request, granted)));
    } else {
        // The claim was allocated again before the controller released its previous devices.
        client.query_leases(&Request::Release { holder: holder.clone(), if_idle: None })?;
    }
    for request in requests {
        if let AcquireResponse::Full(status) = client.send_request(&Request::Acquire(request.clone()))? {
            let (uuid, kind) = (request.device_uuid.unwrap_or_default(), &request.devices[0].1);
            let reason =
                status.gpus.iter().find(|gpu| gpu.uuid == uuid).and_then(|gpu| gpu.unavailable_reason.as_deref());
            let reason = reason.unwrap_or("in use by a VM, job or pod that got it first");
            bail!("waiting for a {kind} on {uuid} of {}: the device is {reason}", status.node);
        }
    }
    Ok(())
}
