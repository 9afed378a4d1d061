//! The services of an image: written by `image-build`, run by `initd`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// `initd` replaces an argument that equals this with the node's name.
pub const NODE_ARGUMENT: &str = "{node}";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the service list is malformed")]
    Syntax(#[from] serde_json::Error),
    #[error("the service list has version {0}, but this program supports version {VERSION}")]
    Version(u32),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    /// The program's absolute path, then its arguments.
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The service starts at boot, before the node is configured. The boot fails if it never becomes ready.
    pub essential: bool,
    /// The services that must be ready for this one to run.
    pub dependencies: Vec<String>,
    /// The nodes that run the service. An empty list means all nodes.
    pub nodes: Vec<String>,
    /// The time limit for reporting readiness. With `None`, the service is ready as soon as it has started.
    pub start_timeout_seconds: Option<u64>,
    /// The maximum interval between the watchdog notifications of a ready service.
    pub watchdog_timeout_seconds: Option<u64>,
    /// The time from SIGTERM to SIGKILL. The default is 10 seconds.
    pub stop_timeout_seconds: Option<u64>,
    /// The service's child processes keep running when it exits. It starts in the child cgroup `main`, and may create
    /// others.
    pub kill_main_process_only: bool,
}

#[derive(Serialize, Deserialize)]
struct ServiceList {
    version: u32,
    services: Vec<Service>,
}

/// Services start in the order given and stop in the reverse.
pub fn encode(services: Vec<Service>) -> Result<Vec<u8>, Error> {
    Ok(serde_json::to_vec_pretty(&ServiceList { version: VERSION, services })?)
}

pub fn decode(bytes: &[u8]) -> Result<Vec<Service>, Error> {
    match serde_json::from_slice(bytes)? {
        ServiceList { version: VERSION, services } => Ok(services),
        ServiceList { version, .. } => Err(Error::Version(version)),
    }
}
