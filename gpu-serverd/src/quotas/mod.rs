//! Enforces the limits on a tenant's leases across all servers.
//!
//! A server reserves the devices of a grant, and then asks the tenant's coordinator for approval. Hashing selects three
//! servers as the replicas of the tenant's counts, and either of the first two can coordinate. An approval is stored on
//! a majority of the replicas, so the other coordinator sees it, and only one side of a partition can approve grants.

mod coordinator;
mod counts;
mod enforcer;
mod ledger;
mod peers;

pub use enforcer::QuotaEnforcer;
