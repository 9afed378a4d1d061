//! Keeps a holder name unique.
//!
//! No server knows the leases of the others, so after a grant the client queries all servers, and rolls back if the
//! holder has other leases. Of two concurrent requests, at least the later one sees the other.

use std::collections::BTreeSet;
use std::time::Instant;

use outboard_protocol::lease::{Holder, Request};

use crate::error::Error;
use crate::query_result::GrantedLease;
use crate::servers::Servers;

impl Servers {
    /// Fails with [`Error::HolderExists`] if a server has a lease of `holder` that is not in `own_leases`. Otherwise
    /// fails with [`Error::HolderUnverified`] if a server does not respond by `deadline`, because it may have one.
    pub(crate) fn check_holder(
        &self,
        holder: &Holder,
        own_leases: &[GrantedLease],
        deadline: Option<Instant>,
    ) -> Result<(), Error> {
        let request = Request::Find(holder.clone());
        let results = self.call_all(deadline, move |mut client| Ok((client.query_leases(&request)?, client.status)));
        let responses = || results.iter().flatten();
        let is_own = |found: &GrantedLease| own_leases.iter().any(|own| own.lease.id == found.lease.id);
        if !responses().flat_map(|(leases, _)| leases).all(is_own) {
            return Err(Error::HolderExists(holder.name.clone()));
        }
        // A failed address may be the second one of a server that responded.
        let node_count = responses().map(|(_, status)| &status.node).collect::<BTreeSet<_>>().len();
        let server_count = responses().map(|(_, status)| status.server_count).max().filter(|&count| count > 0);
        match results.into_iter().find_map(Result::err) {
            Some(cause) if server_count.is_none_or(|count| node_count < count) => {
                Err(Error::HolderUnverified { holder: holder.name.clone(), cause: cause.into() })
            }
            _ => Ok(()),
        }
    }
}
