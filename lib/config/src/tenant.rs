//! The keys that describe a tenant.

use outboard_types::{Name, Size};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[tenant]] table")]
pub struct Tenant {
    /// The name in the tenant's certificate, as given to `outboard key tenant`.
    pub name: Name,
    /// The VMs that it may start, stop and restart, and whose consoles it may use.
    #[serde(default)]
    pub vms: Vec<Name>,
    /// The most devices that it may lease at once, on all servers together. A whole GPU, a share and a MIG instance
    /// each count as one.
    pub max_gpus: Option<u32>,
    /// The most GPU memory that it may lease at once, on all servers together.
    pub max_gpu_memory: Option<Size>,
    /// How long after its grant a lease ends, even if it is renewed. A change applies to new leases.
    #[schemars(range(min = 1))]
    pub max_lease_seconds: Option<u32>,
    /// Whether it may run programs without a lease, which no limit counts. The default is `false` if it has a limit.
    pub unleased: Option<bool>,
}

impl Tenant {
    /// Whether a grant depends on the tenant's leases on other servers.
    pub fn has_quota(&self) -> bool {
        self.max_gpus.is_some() || self.max_gpu_memory.is_some()
    }

    pub fn can_run_unleased(&self) -> bool {
        self.unleased.unwrap_or(!self.has_quota() && self.max_lease_seconds.is_none())
    }
}
