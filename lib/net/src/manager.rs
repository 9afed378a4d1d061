//! Reconciles the kernel's network state with a [`NetworkConfig`].

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::{Notify, mpsc};
use tokio::task::JoinHandle;

use crate::config::NetworkConfig;
use crate::dhcp::{Client, Lease, Leases, uptime};
use crate::error::Error;
use crate::kernel::Kernel;
use crate::plan::compute_plan;
use crate::state::{Interface, InterfaceKind, State};

/// Exceeds the longest chain of dependent steps: free a name, create a bond, then create a VLAN on it.
const MAX_ROUNDS: usize = 10;

/// Manages every port, bond and VLAN in the current network namespace.
pub struct NetworkManager {
    kernel: Kernel,
    changed: Arc<Notify>,
    clients: BTreeMap<u32, RunningClient>,
    leases: Leases,
    lease_sender: mpsc::UnboundedSender<(u32, Option<Lease>)>,
    lease_receiver: mpsc::UnboundedReceiver<(u32, Option<Lease>)>,
}

struct RunningClient {
    client: Client,
    task: JoinHandle<()>,
}

impl Drop for RunningClient {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The result of [`NetworkManager::reconcile`].
#[derive(Debug, Default)]
pub struct Report {
    pub state: State,
    /// The number of steps that were applied.
    pub change_count: usize,
    /// One message for each failed step or missing port.
    pub problems: Vec<String>,
}

impl NetworkManager {
    /// Adopts the `leases` of an earlier process in this boot, so that a restart drops no address.
    pub fn new(leases: Leases) -> Result<Self, Error> {
        let changed = Arc::new(Notify::new());
        let (lease_sender, lease_receiver) = mpsc::unbounded_channel();
        let kernel = Kernel::connect(changed.clone())?;
        Ok(Self { kernel, changed, clients: BTreeMap::new(), leases, lease_sender, lease_receiver })
    }

    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    /// Waits until a link, an address or a lease changes. Cancel-safe.
    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.changed.notified() => {}
            Some((index, lease)) = self.lease_receiver.recv() => {
                self.leases.remove(&index);
                self.leases.extend(lease.map(|lease| (index, lease)));
            }
        }
    }

    /// Applies every possible step. Call it after [`Self::changed`], and periodically to retry failed steps.
    pub async fn reconcile(&mut self, config: &NetworkConfig) -> Result<Report, Error> {
        self.leases.retain(|_, lease| lease.expires > uptime());
        let mut report = Report::default();
        let mut previous = Vec::new();
        for round in 1.. {
            report.state = self.kernel.observe().await.map_err(Error::Observe)?;
            let plan = compute_plan(config, &report.state, &self.leases);
            if plan.steps.is_empty() {
                report.problems.clear();
            }
            if plan.steps.is_empty() || plan.steps == previous || round == MAX_ROUNDS {
                report.problems.extend(plan.missing);
                self.update_dhcp_clients(config, &report.state, &plan.dhcp);
                break;
            }
            report.problems.clear();
            for (link, step) in &plan.steps {
                match self.kernel.apply(step).await {
                    Ok(()) => {
                        log::info!("link {link}: {step}");
                        report.change_count += 1;
                    }
                    Err(error) => report.problems.push(format!("link {link}: cannot {step}: {error}")),
                }
            }
            previous = plan.steps;
        }
        Ok(report)
    }

    /// Starts and stops DHCP clients. A client runs only while its link has carrier, so that connecting a cable
    /// triggers a request immediately.
    fn update_dhcp_clients(&mut self, config: &NetworkConfig, state: &State, dhcp_indices: &[u32]) {
        self.leases.retain(|index, _| dhcp_indices.contains(index));
        let needs_client = |interface: &&Interface| interface.carrier && dhcp_indices.contains(&interface.index);
        let mut previous_clients = std::mem::take(&mut self.clients);
        for interface in state.interfaces.iter().filter(needs_client) {
            let client = Client {
                index: interface.index,
                name: interface.name.clone(),
                address: interface.address.clone(),
                infiniband: interface.kind == InterfaceKind::Infiniband,
                hostname: config.hostname.clone(),
            };
            let running = previous_clients
                .remove(&client.index)
                .filter(|running| running.client == client && !running.task.is_finished());
            let running = running.unwrap_or_else(|| {
                let (index, sender) = (client.index, self.lease_sender.clone());
                let previous = self.leases.get(&index).map(|lease| lease.address.addr());
                // Sending fails only after the manager is dropped, which also aborts the task.
                let task = tokio::spawn(client.clone().run(previous, move |lease| drop(sender.send((index, lease)))));
                RunningClient { client, task }
            });
            self.clients.insert(interface.index, running);
        }
    }
}
