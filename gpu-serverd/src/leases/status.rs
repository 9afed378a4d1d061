//! Reports the state of the server's devices and their usage. No method blocks on the driver for long.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_config::{ClusterFileWatcher, Name, Size};
use outboard_identity::Peer;
use outboard_mig::Device;
use outboard_protocol::lease::{Gpu, Lease, LeaseStatus, PAGE_SIZE, ServerStatus, Ticket, UsageEntry};

use super::access::can_view_tenant;
use super::drains::DrainController;
use super::manager::LeaseManager;
use super::reservations::SwapSettings;
use crate::accounts::AccountRegistry;
use crate::gpus::{HealthMonitor, Inventory};
use crate::history::get_unix_micros;

/// A driver that has not initialized after this time counts as hung, and clients stop waiting for it.
const DRIVER_HANG_TIMEOUT: Duration = Duration::from_secs(180);

pub struct StatusReporter {
    pub node: Name,
    pub config: ClusterFileWatcher,
    pub started_at: Instant,
    pub accounts: Arc<AccountRegistry>,
    pub inventory: Arc<Inventory>,
    pub health: Arc<HealthMonitor>,
    pub manager: Arc<LeaseManager>,
    pub drains: Arc<DrainController>,
}

impl StatusReporter {
    pub async fn get_server_status(&self) -> ServerStatus {
        self.get_status_for(None).await
    }

    /// Returns the status as the queued request with `ticket` sees it.
    pub(super) async fn get_status_for(&self, ticket: Option<Ticket>) -> ServerStatus {
        let (problem, starting) = match self.manager.wait_for_devices().await {
            Some(result) => (result.err().map(|refusal| refusal.reason), false),
            None => (
                Some("the GPU driver has not initialized; if this persists, read dmesg on the server".into()),
                self.started_at.elapsed() < DRIVER_HANG_TIMEOUT,
            ),
        };
        let (gpus, earlier_count) = self.list_gpus(ticket);
        ServerStatus {
            node: self.node.to_string(),
            rdma: has_active_rdma_port(),
            gpus,
            drains: self.drains.list_drains(),
            problem,
            starting,
            server_count: self.config.current().config.gpu_servers().count(),
            unix_micros: get_unix_micros(),
            queue_position: (earlier_count + 1).try_into().unwrap_or(u32::MAX),
            is_ticket_stale: false,
        }
    }

    /// Also returns the number of queued requests that rank before `ticket`, and whose reservations are included.
    pub(super) fn list_gpus(&self, ticket: Option<Ticket>) -> (Vec<Gpu>, usize) {
        let unleased_accounts = self.accounts.list_accounts().into_iter().filter(|account| !account.is_leased());
        let unleased_usage: Vec<_> =
            unleased_accounts.map(|account| (account.spec().device, account.get_usage().memory)).collect();
        let (fixed_bytes, mut table) = (self.manager.swap.list_fixed_bytes(), self.manager.lock_table());
        if let Some(node) = self.config.current().config.find_node(self.node.as_str()) {
            table.swap = SwapSettings {
                total_bytes: node.gpu_swap.map_or(0, Size::bytes),
                reserve_bytes: node.gpu_swap_reserve.bytes(),
            };
        }
        for (lease_id, bytes) in fixed_bytes {
            table.records.entry(lease_id).and_modify(|record| record.fixed_bytes = bytes);
        }
        let to_gpu = |device: &Device| Gpu {
            uuid: device.uuid.clone(),
            name: device.name.clone(),
            mig: device.profile.clone(),
            memory: device.memory,
            unleased: unleased_usage.iter().filter(|(uuid, _)| *uuid == device.uuid).map(|(_, bytes)| bytes).sum(),
            unavailable_reason: self.health.get_fault(&device.uuid),
            utilization: self.health.get_utilization(&device.uuid),
            ..Gpu::default()
        };
        let mut gpus: Vec<_> =
            self.inventory.devices().iter().map(|device| table.annotate_gpu(to_gpu(device))).collect();
        let earlier_count = table.queue.apply_reservations(&mut gpus, ticket);
        (gpus, earlier_count)
    }

    pub(super) fn get_lease_status(&self, lease: Lease) -> LeaseStatus {
        let is_draining = self.manager.lock_table().find_drains(&lease.device).next().is_some();
        let needs_migration = is_draining || self.health.get_fault(&lease.device).is_some();
        LeaseStatus { needs_migration, process_count: self.manager.get_usage(&lease.id).process_count, lease }
    }

    /// Sorted by key.
    pub fn list_usage(&self) -> Vec<UsageEntry> {
        let leases = self.manager.lock_table().list_leases();
        let leased_entries = leases.into_iter().map(|lease| UsageEntry {
            key: lease.id.clone(),
            tenant: lease.tenant.clone(),
            device: lease.device.clone(),
            usage: self.manager.get_usage(&lease.id),
            swap: self.manager.swap.get_status(&lease.id),
            lease: Some(lease),
        });
        let accounts = self.accounts.list_accounts().into_iter();
        let unleased_entries =
            accounts.filter(|account| !account.is_leased() && account.process_count() > 0).map(|account| {
                let spec = account.spec();
                let key = format!("{} {}", spec.tenant, spec.device);
                UsageEntry {
                    key,
                    tenant: spec.tenant,
                    device: spec.device,
                    lease: None,
                    usage: account.get_usage(),
                    swap: None,
                }
            });
        let mut entries: Vec<_> = leased_entries.chain(unleased_entries).collect();
        entries.sort_by(|a, b| a.key.cmp(&b.key));
        entries
    }

    /// Returns the first page of the entries that `peer` may see and whose key is greater than `after_key`.
    pub fn get_usage_page(&self, peer: &Peer, after_key: &str) -> Vec<UsageEntry> {
        let entries = self.list_usage().into_iter().filter(|entry| entry.key.as_str() > after_key);
        entries.filter(|entry| can_view_tenant(peer, &entry.tenant)).take(PAGE_SIZE).collect()
    }

    /// Returns the UUIDs of the devices that have a lease or a program.
    pub fn list_busy_devices(&self) -> Vec<String> {
        let active_accounts = self.accounts.list_accounts().into_iter().filter(|account| account.process_count() > 0);
        let leased_uuids = self.manager.lock_table().list_leases().into_iter().map(|lease| lease.device);
        active_accounts.map(|account| account.spec().device).chain(leased_uuids).collect()
    }
}

fn has_active_rdma_port() -> bool {
    let list_entries =
        |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut ports = list_entries("/sys/class/infiniband".into()).flat_map(|device| list_entries(device.join("ports")));
    ports.any(|port| fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE")))
}
