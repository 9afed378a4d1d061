//! Finding, renewing and releasing a holder's leases on a set of servers.

use std::net::SocketAddrV6;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_identity::Identity;
use outboard_link::ConnectError;
use outboard_protocol::lease::{Holder, Request};
use rustls::ClientConfig;

use crate::client::{BUSY_SERVER_TIMEOUT, DEFAULT_TIMEOUT, LeaseClient};
use crate::error::Error;
use crate::fan_out::FanOut;
use crate::query_result::{GrantedLease, LeaseQueryResult};

/// After every lease is found, how long a lookup waits for a preferred address of the same server.
const PREFERRED_ADDRESS_TIMEOUT: Duration = Duration::from_millis(50);
/// The same for an address on the fabric, without which the program could not use RDMA. The first contact there needs
/// address and path resolution.
const FABRIC_ADDRESS_TIMEOUT: Duration = Duration::from_secs(1);

fn is_fabric_address(address: &str) -> bool {
    address.parse::<SocketAddrV6>().is_ok_and(|address| address.ip().is_unique_local())
}

/// Returns how long to wait for the `preferred` addresses, when `found` has responded after `elapsed`.
fn choose_preference_timeout<'a>(
    found: &str,
    mut preferred: impl Iterator<Item = &'a str>,
    elapsed: Duration,
) -> Duration {
    if !is_fabric_address(found) && preferred.any(is_fabric_address) {
        // On a loaded machine, every response is slow.
        FABRIC_ADDRESS_TIMEOUT + 4 * elapsed
    } else {
        PREFERRED_ADDRESS_TIMEOUT
    }
}

#[derive(Clone)]
pub struct Servers {
    /// Each is `HOST:PORT`. A node may have several addresses, in order of preference.
    pub addresses: Vec<String>,
    pub tls: Arc<ClientConfig>,
}

impl Servers {
    /// Returns the servers that granted `leases`.
    pub fn filter_by_leases(&self, leases: &[GrantedLease]) -> Self {
        let has_lease = |address: &&String| leases.iter().any(|granted| granted.server == **address);
        Self { addresses: self.addresses.iter().filter(has_lease).cloned().collect(), tls: self.tls.clone() }
    }

    /// Runs `call` on every server concurrently, and returns the results in address order. A server that has not
    /// responded by `deadline` yields a timeout error.
    pub fn call_all<T: Send + 'static>(
        &self,
        deadline: Option<Instant>,
        call: impl Fn(LeaseClient) -> Result<T, Error> + Clone + Send + 'static,
    ) -> Vec<Result<T, Error>> {
        let mut fan_out = FanOut::new(&self.addresses, &self.tls, DEFAULT_TIMEOUT);
        fan_out.start_all(call);
        let mut results: Vec<_> = std::iter::from_fn(|| fan_out.receive_result(deadline)).collect();
        for &index in &fan_out.pending {
            let server = self.addresses[index].clone();
            results.push((index, Err(Error::Server { server, cause: ConnectError::Timeout })));
        }
        results.sort_by_key(|&(index, _)| index);
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// Sends a `Find`, `Renew`, `Release` or `AddKey` request to every server, and merges the responses.
    pub fn query_leases(&self, request: Request, deadline: Option<Instant>) -> LeaseQueryResult {
        let mut result = LeaseQueryResult::default();
        for response in self.call_all(deadline, move |mut client| client.query_leases(&request)) {
            result.add_response(response, &self.addresses);
        }
        result
    }

    /// Returns one lease for each ordinal of `holder`, without waiting for the servers that have none of them.
    pub fn find_leases(&self, holder: &Holder) -> Result<Vec<GrantedLease>, Error> {
        let request = Request::Find(holder.clone());
        let mut fan_out = FanOut::new(&self.addresses, &self.tls, BUSY_SERVER_TIMEOUT);
        fan_out.start_all(move |mut client| client.query_leases(&request));
        let (mut result, mut deadline) = (LeaseQueryResult::default(), None);
        let (start, mut found_after) = (Instant::now(), None);
        while let Some((_, response)) = fan_out.receive_result(deadline) {
            result.add_response(response, &self.addresses);
            if result.find_missing_ordinal().is_none() {
                let has_lease = |address: &String| result.leases.iter().any(|granted| granted.server == *address);
                let last_used_index = self.addresses.iter().rposition(has_lease).unwrap_or(0);
                let preferred = fan_out.pending.iter().filter(|&&index| index < last_used_index);
                let mut preferred = preferred.map(|&index| self.addresses[index].as_str()).peekable();
                if preferred.peek().is_none() {
                    break;
                }
                let elapsed = *found_after.get_or_insert(start.elapsed());
                let timeout = choose_preference_timeout(&self.addresses[last_used_index], preferred, elapsed);
                deadline = Some(start + elapsed + timeout);
            }
        }
        let mut leases = result.into_complete(holder)?;
        leases.dedup_by_key(|granted| granted.lease.ordinal);
        Ok(leases)
    }

    pub fn renew(&self, holder: &Holder) -> Result<Vec<GrantedLease>, Error> {
        let request = Request::Renew { holder: holder.clone(), migration_blocked: false };
        self.query_leases(request, None).into_complete(holder)
    }

    /// Suspends or resumes the leases of `holder`, and waits until their memory has moved.
    pub fn set_suspended(&self, holder: &Holder, is_suspended: bool) -> Result<(), Error> {
        let request = Request::SetSuspended { holder: holder.clone(), is_suspended };
        // Swappable leases are all on one server, and any other server refuses.
        let server = self.find_leases(holder)?.swap_remove(0).server;
        LeaseClient::open(&server, &self.tls)?.query_leases(&request).map(drop)
    }

    /// Lets `key`, from [`Identity::generate_lease_key`], run programs under the current leases of `holder`.
    pub fn add_key(&self, holder: &Holder, key: &Identity) -> Result<(), Error> {
        let request = Request::AddKey { holder: holder.clone(), fingerprint: key.certificate()?.fingerprint };
        self.query_leases(request, None).into_complete(holder).map(drop)
    }

    /// Ends the leases of `holder` and kills their workers. Returns the number of leases. A failed server is an error
    /// only if one of the leases may be on it.
    pub fn release(&self, holder: &Holder) -> Result<usize, Error> {
        let request = Request::Release { holder: holder.clone(), if_idle: None };
        let mut fan_out = FanOut::new(&self.addresses, &self.tls, BUSY_SERVER_TIMEOUT);
        fan_out.start_all(move |mut client| client.query_leases(&request));
        let (mut result, deadline) = (LeaseQueryResult::default(), Instant::now() + DEFAULT_TIMEOUT);
        // The deadline applies only once every ordinal has been released.
        while let Some((_, response)) =
            fan_out.receive_result(result.find_missing_ordinal().is_none().then_some(deadline))
        {
            result.add_response(response, &self.addresses);
        }
        result.find_missing_ordinal().and(result.failures.pop()).map_or(Ok(result.leases.len()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_fallback_from_fabric_is_delayed() {
        let (fabric, ordinary) = ("[fd00::1]:7470", "192.0.2.1:7470");
        let timeouts = [(ordinary, fabric), (fabric, fabric), (ordinary, ordinary)].map(|(found, preferred)| {
            choose_preference_timeout(found, [preferred].into_iter(), Duration::from_millis(100)).as_millis()
        });
        assert_eq!(timeouts, [1400, 50, 50]);
    }
}
