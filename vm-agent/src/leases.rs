//! A VM's GPU leases: acquired before it starts, renewed and migrated while it runs, and released when it stops.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use outboard_config::vm::Vm;
use outboard_config::{Name, Size};
use outboard_dbus::vm::GPU_LEASE_FAILURE_PREFIX;
use outboard_identity::Identity;
use outboard_lease::{AcquireOptions, DeviceRequest, Error, GrantedLease, Holder, Servers};
use outboard_protocol::lease::Request;
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::util::run_blocking;

/// Long enough to cover an agent restart or a host shutdown, during which nothing renews the leases.
const LEASE_TTL: Duration = Duration::from_secs(180);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a server may be unreachable before its devices are leased elsewhere. Its clients have timed out by then.
const SERVER_TIMEOUT: Duration = Duration::from_secs(35);
/// The delay after an attempt to acquire a replacement has failed.
const REACQUIRE_INTERVAL: Duration = Duration::from_secs(10);

/// The devices that a VM leases during one run, and the servers that may provide them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuClaim {
    pub vm: Name,
    /// The host's key file. The guest's key cannot acquire or release a lease.
    pub identity: PathBuf,
    /// The guest's servers, at the addresses that the host uses.
    pub servers: Vec<String>,
    pub devices: Vec<DeviceRequest>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_swappable: bool,
}

pub(crate) fn list_device_requests(vm: &Vm) -> Vec<DeviceRequest> {
    vm.gpus.iter().map(|gpu| DeviceRequest::new(gpu.memory.map(Size::bytes), gpu.mig.as_ref())).collect()
}

pub(crate) fn is_swappable(vm: &Vm) -> bool {
    vm.gpus.iter().any(|gpu| gpu.swappable)
}

impl GpuClaim {
    /// Reloads the key on every call, because it may have been renewed.
    fn load_client(&self, addresses: &[String]) -> Result<(Servers, Holder)> {
        let servers = Servers { addresses: addresses.to_vec(), tls: Identity::load(&self.identity)?.client_config()? };
        Ok((servers, Holder::from_name(self.vm.as_str())?.with_tenant(self.vm.as_str())?))
    }

    fn acquire(&self, only_ordinals: Option<Vec<u32>>) -> Result<Vec<GrantedLease>> {
        let (servers, holder) = self.load_client(&self.servers)?;
        Ok(servers.acquire(&AcquireOptions {
            only_ordinals,
            ttl: LEASE_TTL,
            is_swappable: self.is_swappable,
            skip_unreachable: true,
            ..AcquireOptions::new(holder, self.devices.clone())
        })?)
    }

    /// Leases every device, replacing any leases that remain from before the host's last boot.
    pub fn acquire_leases(&self) -> Result<()> {
        let result = self.acquire(None).or_else(|error| match error.downcast_ref() {
            Some(Error::HolderExists(_)) => self.release_leases().and_then(|()| self.acquire(None)),
            _ => Err(error),
        });
        result.map(drop).context(GPU_LEASE_FAILURE_PREFIX)
    }

    /// A lease on an unreachable server is left to expire.
    pub fn release_leases(&self) -> Result<()> {
        let (servers, holder) = self.load_client(&self.servers)?;
        servers.query_leases(Request::Release { holder, if_idle: None }, Some(Instant::now() + RELEASE_TIMEOUT));
        Ok(())
    }

    /// Starts a task that maintains the leases, including those that an earlier process acquired.
    pub fn spawn_renewer(self) -> RenewerHandle {
        let ((stop, mut stopped), (error_sender, last_error)) = (oneshot::channel(), watch::channel(String::new()));
        let task = tokio::spawn(async move {
            let mut renewer = LeaseRenewer {
                active_servers: self.servers.clone(),
                claim: self,
                last_complete_at: Instant::now(),
                last_failure: None,
            };
            loop {
                let Ok((result, returned)) = run_blocking(move || Ok((renewer.renew_once(), renewer))).await else {
                    return;
                };
                renewer = returned;
                let message = result.err().map(|error| format!("{error:#}")).unwrap_or_default();
                if error_sender.send_replace(message.clone()) != message && !message.is_empty() {
                    log::warn!("{}: {message}", renewer.claim.vm);
                }
                if timeout(RENEW_INTERVAL, &mut stopped).await.is_ok() {
                    return;
                }
            }
        });
        RenewerHandle { last_error, stop, task }
    }
}

pub struct RenewerHandle {
    last_error: watch::Receiver<String>,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl RenewerHandle {
    /// Returns the error of the last renewal, or an empty string.
    pub fn last_error(&self) -> String {
        self.last_error.borrow().clone()
    }

    /// Stops the task. No lease is acquired after this returns.
    pub async fn stop(self) {
        drop(self.stop);
        let _ = self.task.await;
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Step {
    Idle,
    /// Release these leases, which have been replaced.
    Release(Vec<String>),
    /// Acquire leases for these ordinals, which have none.
    Replace(Vec<u32>),
    /// Acquire leases for these ordinals, whose current leases are on a drained or failed GPU.
    Migrate(Vec<u32>),
}

/// Chooses the next step. `leases` is in query order, with each ordinal's preferred lease first. `is_complete` means
/// that a lease missing from `leases` no longer exists.
fn choose_step(count: u32, leases: &[GrantedLease], is_complete: bool) -> Step {
    let find_preferred = |ordinal| leases.iter().find(|granted| granted.lease.ordinal == ordinal);
    let replaced = leases
        .iter()
        .filter(|&granted| find_preferred(granted.lease.ordinal) != Some(granted) && granted.process_count == 0);
    let replaced: Vec<_> = replaced.map(|granted| granted.lease.id.clone()).collect();
    let missing: Vec<_> = (0..count).filter(|&ordinal| find_preferred(ordinal).is_none()).collect();
    let needs_migration: Vec<_> =
        (0..count).filter(|&ordinal| find_preferred(ordinal).is_some_and(|granted| granted.needs_migration)).collect();
    if is_complete && !missing.is_empty() {
        Step::Replace(missing)
    } else if !replaced.is_empty() {
        Step::Release(replaced)
    } else if !needs_migration.is_empty() && leases.iter().all(|granted| granted.process_count == 0) {
        Step::Migrate(needs_migration)
    } else {
        Step::Idle
    }
}

struct LeaseRenewer {
    claim: GpuClaim,
    /// The servers that may hold one of the leases.
    active_servers: Vec<String>,
    /// When every device last had a lease.
    last_complete_at: Instant,
    /// The time and error of the last failed attempt to acquire a replacement.
    last_failure: Option<(Instant, String)>,
}

impl LeaseRenewer {
    fn renew_once(&mut self) -> Result<()> {
        let (servers, holder) = self.claim.load_client(&self.active_servers)?;
        let mut response = servers.query_leases(
            Request::Renew { holder: holder.clone(), migration_blocked: self.last_failure.is_some() },
            None,
        );
        let is_unreachable = |address: &String| {
            response.failures.iter().any(|error| matches!(error, Error::Server { server, .. } if server == address))
        };
        self.active_servers.retain(|address| {
            is_unreachable(address) || response.leases.iter().any(|granted| granted.server == *address)
        });
        if response.find_missing_ordinal().is_none() {
            self.last_complete_at = Instant::now();
        }
        let is_complete = response.failures.is_empty() || self.last_complete_at.elapsed() > SERVER_TIMEOUT;
        match choose_step(self.claim.devices.len().try_into()?, &response.leases, is_complete) {
            Step::Idle => self.last_failure = None,
            Step::Release(ids) => drop(servers.query_leases(Request::Release { holder, if_idle: Some(ids) }, None)),
            Step::Replace(ordinals) => self.acquire_replacements(ordinals).context("the VM has lost a GPU")?,
            Step::Migrate(ordinals) => {
                self.acquire_replacements(ordinals).context("a GPU of the VM is drained or has failed")?
            }
        }
        response.find_missing_ordinal().and(response.failures.pop()).map_or(Ok(()), |failure| Err(failure.into()))
    }

    fn acquire_replacements(&mut self, ordinals: Vec<u32>) -> Result<()> {
        if self.last_failure.as_ref().is_none_or(|(failed_at, _)| failed_at.elapsed() > REACQUIRE_INTERVAL) {
            self.last_failure = None;
            match self.claim.acquire(Some(ordinals)) {
                Ok(leases) => {
                    for GrantedLease { server, node, lease, .. } in leases {
                        log::info!("{}'s device {} is now on {node}", self.claim.vm, lease.ordinal);
                        self.active_servers.extend(Some(server).filter(|server| !self.active_servers.contains(server)));
                    }
                }
                Err(error) => self.last_failure = Some((Instant::now(), format!("{error:#}"))),
            }
        }
        self.last_failure.as_ref().map_or(Ok(()), |(_, message)| Err(anyhow::anyhow!("{message}")))
    }
}

#[cfg(test)]
mod tests {
    use outboard_lease::Lease;

    use super::*;

    fn create_lease(id: &str, ordinal: u32, needs_migration: bool, process_count: u32) -> GrantedLease {
        let (tenant, holder, device, count, memory, weight, ttl_seconds, granted_at, host) = Default::default();
        let kind = DeviceRequest::Whole;
        let lease = Lease {
            id: id.into(),
            tenant,
            holder,
            ordinal,
            device_count: count,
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
        GrantedLease { server: String::new(), node: String::new(), lease, needs_migration, process_count }
    }

    #[test]
    fn only_idle_leases_migrate() {
        let old = |process_count| create_lease("old", 0, true, process_count);
        let other = |process_count| create_lease("other", 1, false, process_count);
        assert_eq!(choose_step(2, &[old(0), other(1)], true), Step::Idle);
        assert_eq!(choose_step(2, &[old(0), other(0)], true), Step::Migrate(vec![0]));
        assert_eq!(choose_step(2, &[create_lease("new", 0, false, 0), old(1), other(0)], true), Step::Idle);
        assert_eq!(
            choose_step(2, &[create_lease("new", 0, false, 1), old(0), other(0)], true),
            Step::Release(vec!["old".into()])
        );
    }

    #[test]
    fn replacement_requires_complete_query() {
        let other = [create_lease("other", 1, false, 1)];
        assert_eq!([choose_step(2, &other, false), choose_step(2, &other, true)], [Step::Idle, Step::Replace(vec![0])]);
    }
}
