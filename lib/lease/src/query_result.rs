//! A holder's leases, merged from the responses of several servers.

use std::cmp::Reverse;

use outboard_protocol::lease::{Holder, Lease};

use crate::error::Error;

/// A lease and the server that granted it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GrantedLease {
    /// The server's `HOST:PORT`.
    pub server: String,
    pub node: String,
    pub lease: Lease,
    /// The device is being drained, or has failed.
    pub needs_migration: bool,
    pub process_count: u32,
}

#[derive(Debug, Default)]
pub struct LeaseQueryResult {
    /// Sorted by ordinal. During a migration an ordinal has two leases, and the one to use comes first.
    pub leases: Vec<GrantedLease>,
    pub failures: Vec<Error>,
}

impl LeaseQueryResult {
    /// Of the addresses at which one lease is reported, keeps the one that comes first in `addresses`.
    pub(crate) fn add_response(&mut self, response: Result<Vec<GrantedLease>, Error>, addresses: &[String]) {
        match response {
            Ok(leases) => self.leases.extend(leases),
            Err(error) => self.failures.push(error),
        }
        self.leases.sort_by_cached_key(|GrantedLease { server, lease, needs_migration, .. }| {
            let address_index = addresses.iter().position(|address| address == server);
            (lease.ordinal, *needs_migration, Reverse(lease.granted_at), lease.id.clone(), address_index)
        });
        self.leases.dedup_by(|a, b| a.lease.id == b.lease.id);
    }

    /// Returns the lowest of the holder's ordinals that has no lease.
    pub fn find_missing_ordinal(&self) -> Option<u32> {
        let device_count = self.leases.iter().map(|granted| granted.lease.device_count).max().unwrap_or(1);
        (0..device_count).find(|&ordinal| !self.leases.iter().any(|granted| granted.lease.ordinal == ordinal))
    }

    /// Returns the leases if every ordinal has one.
    pub fn into_complete(mut self, holder: &Holder) -> Result<Vec<GrantedLease>, Error> {
        match (self.find_missing_ordinal(), self.failures.pop()) {
            (None, _) => Ok(self.leases),
            (Some(_), Some(failure)) => Err(failure),
            (Some(_), None) if self.leases.is_empty() => Err(Error::NoLease(holder.name.clone())),
            (Some(ordinal), None) => Err(Error::MissingDevice { holder: holder.name.clone(), ordinal }),
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use outboard_protocol::lease::DeviceRequest;

    use super::*;

    /// The first character of `server` is the node name.
    pub fn create_lease(id: &str, ordinal: u32, server: &str, kind: DeviceRequest) -> GrantedLease {
        let (tenant, holder, device, memory, weight, ttl_seconds, granted_at, host) = Default::default();
        let (id, device_count) = (id.into(), 5);
        let lease = Lease {
            id,
            tenant,
            holder,
            ordinal,
            device_count,
            device,
            memory,
            kind,
            weight,
            priority: 0,
            is_swappable: false,
            ttl_seconds,
            granted_at,
            host,
        };
        GrantedLease {
            server: server.into(),
            node: server[..1].into(),
            lease,
            needs_migration: false,
            process_count: 0,
        }
    }

    #[test]
    fn replacement_lease_at_best_address_sorts_first() {
        let (addresses, mut result) = (["b", "a-fabric", "a-slow"].map(String::from), LeaseQueryResult::default());
        let draining = GrantedLease { needs_migration: true, ..create_lease("old", 0, "b", DeviceRequest::Whole) };
        result.add_response(Ok(vec![draining]), &addresses);
        for server in ["a-slow", "a-fabric"] {
            result.add_response(Ok(vec![create_lease("new", 0, server, DeviceRequest::Whole)]), &addresses);
        }
        assert_eq!(result.leases.iter().map(|granted| granted.server.as_str()).collect::<Vec<_>>(), ["a-fabric", "b"]);
    }

    #[test]
    fn missing_ordinal_is_an_error() {
        let leases = vec![create_lease("id", 0, "a", DeviceRequest::Whole)];
        let result = LeaseQueryResult { leases, failures: Vec::new() }.into_complete(&Holder::random());
        assert!(matches!(result, Err(Error::MissingDevice { ordinal: 1, .. })));
    }
}
