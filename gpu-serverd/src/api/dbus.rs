//! Serves `org.outboard.Gpu1` on the system bus. The daemon works without a bus.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use outboard_config::tenant::Tenant;
use outboard_dbus::Reply;
use outboard_dbus::gpu::{self, Request, Status, state};
use outboard_dbus::zbus::object_server::SignalEmitter;
use outboard_dbus::zbus::{self, fdo};
use outboard_identity::{Peer, Role};
use outboard_protocol::lease::{
    AcquireResponse, DeviceRequest, DrainState, DrainStatus, HistoryGroup, HistoryQuery, Holder, Lease, LeaseRequest,
    Program, QuotaAmount, UsageEntry, UsageTotal,
};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::leases::{LeaseEvent, Waiter};
use crate::services::Services;

const RECONNECT_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_max_delay(Duration::from_secs(300))
    .without_max_times();
/// How long the first connection to the bus waits for the driver to initialize.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(5);
const DISCOVERY_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How often the properties are checked for changes.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const CALL_QUEUE_LEN: usize = 16;

/// Reconnects indefinitely, because the bus may start later or restart.
pub async fn serve_dbus(services: Arc<Services>) {
    let _ = timeout(DISCOVERY_TIMEOUT, services.manager.discover_devices()).await;
    let mut delays = RECONNECT_BACKOFF.build();
    loop {
        match serve_connection(&services).await {
            Ok(()) => delays = RECONNECT_BACKOFF.build(),
            Err(error) => log::debug!("cannot serve {} on the system bus: {error}", gpu::NAME),
        }
        sleep(delays.next().unwrap_or_default()).await;
    }
}

/// Returns when the bus closes, or when GPUs are discovered late. `Devices` is a constant property, so only a new
/// connection can announce those.
async fn serve_connection(services: &Arc<Services>) -> zbus::Result<()> {
    let devices = services.inventory.devices().iter().cloned();
    let devices = devices.map(|device| gpu::Device { name: device.name, uuid: device.uuid, memory: device.memory });
    let (status_sender, status) = watch::channel(read_status(services));
    let (requests, mut calls) = mpsc::channel(CALL_QUEUE_LEN);
    let interface = gpu::Gpu { devices: devices.collect(), status, requests };
    let mut events = services.manager.events.subscribe();
    let connection = gpu::serve(interface.clone()).await?;
    let (emitter, mut announced) = (SignalEmitter::new(&connection, gpu::PATH)?, status_sender.borrow().clone());
    let mut late_discovery = std::pin::pin!(wait_for_gpus(services));
    loop {
        tokio::select! {
            () = connection.closed() => return Ok(()),
            () = &mut late_discovery, if interface.devices.is_empty() => return connection.close().await,
            Some(call) = calls.recv() => {
                let handler = CallHandler { services: services.clone(), status_sender: status_sender.clone() };
                tokio::spawn(handler.handle_call(call));
            }
            Ok(event) = events.recv() => match event {
                LeaseEvent::Granted(lease) => gpu::Gpu::lease_granted(&emitter, to_dbus_lease(lease)).await?,
                LeaseEvent::Ended(lease) => gpu::Gpu::lease_ended(&emitter, to_dbus_lease(lease)).await?,
            },
            () = sleep(POLL_INTERVAL) => {}
        }
        let current = read_status(services);
        status_sender.send_replace(current.clone());
        if current.leases != announced.leases {
            interface.leases_changed(&emitter).await?;
        }
        if current.lease_states != announced.lease_states {
            interface.lease_states_changed(&emitter).await?;
        }
        if current.drains != announced.drains {
            interface.drains_changed(&emitter).await?;
        }
        if current.faults != announced.faults {
            interface.faults_changed(&emitter).await?;
        }
        if current.programs != announced.programs {
            interface.programs_changed(&emitter).await?;
        }
        if current.queue != announced.queue {
            interface.queue_changed(&emitter).await?;
        }
        if current.quotas != announced.quotas {
            interface.quotas_changed(&emitter).await?;
        }
        announced = current;
    }
}

/// The driver may be installed after the daemon has started.
async fn wait_for_gpus(services: &Services) {
    while !services.manager.discover_devices().await.is_ok_and(|devices| !devices.is_empty()) {
        sleep(DISCOVERY_RETRY_INTERVAL).await;
    }
}

fn read_status(services: &Services) -> Status {
    let leases = services.manager.lock_table().list_leases();
    let get_fault = |uuid: &String| Some(gpu::Fault { reason: services.health.get_fault(uuid)?, gpu: uuid.clone() });
    let queue = services.manager.lock_table().queue.iter_connected().map(to_dbus_waiter).collect();
    let get_quota = |tenant: &Tenant| {
        to_dbus_quota(tenant, services.manager.lock_table().count_tenant_leases(tenant.name.as_str()))
    };
    Status {
        queue,
        lease_states: services.status.list_usage().into_iter().filter_map(to_dbus_lease_state).collect(),
        quotas: services.leases.config.current().config.tenants.iter().map(get_quota).collect(),
        programs: services.programs.list_programs().into_iter().map(to_dbus_program).collect(),
        leases: leases.into_iter().map(to_dbus_lease).collect(),
        drains: services.drains.list_drains().into_iter().map(to_dbus_drain).collect(),
        faults: services.inventory.devices().iter().filter_map(|device| get_fault(&device.uuid)).collect(),
    }
}

fn to_dbus_lease(Lease { id, tenant, holder, ordinal, device, kind, memory, weight, .. }: Lease) -> gpu::Lease {
    gpu::Lease { id, tenant, holder, ordinal, device, kind: kind.kind_name().into(), memory, weight }
}

fn to_dbus_lease_state(UsageEntry { lease, usage, swap, .. }: UsageEntry) -> Option<gpu::LeaseState> {
    let (lease, status) = (lease.filter(|lease| lease.is_swappable || lease.priority > 0)?, swap.unwrap_or_default());
    Some(gpu::LeaseState {
        id: lease.id,
        priority: lease.priority,
        state: swap.map_or("", |swap| swap.state.as_str()).into(),
        resident_bytes: usage.memory,
        swapped_bytes: status.swapped,
        wake_count: status.wake_count,
        last_wake_millis: status.last_wake_millis,
        blocker: status.blocker.map(|blocker| blocker.to_string()).unwrap_or_default(),
    })
}

fn to_dbus_program(Program { id, tenant, holder, devices, client_address, started_at, .. }: Program) -> gpu::Program {
    gpu::Program { id, tenant, holder: holder.unwrap_or_default(), devices, client_address, started_at }
}

fn to_dbus_drain(drain: DrainStatus) -> gpu::Drain {
    let state = match drain.state {
        DrainState::Draining => state::DRAINING,
        DrainState::Overdue => state::OVERDUE,
        DrainState::Drained => state::DRAINED,
    };
    gpu::Drain { gpu: drain.gpu, state: state.into(), waits_for: drain.blockers }
}

fn to_dbus_waiter(Waiter { tenant, holder, devices, rank, .. }: &Waiter) -> gpu::Waiter {
    let to_dbus_device = |(_, device): &(u32, DeviceRequest)| match device {
        DeviceRequest::Whole => gpu::DeviceRequest::default(),
        DeviceRequest::Share { memory } => gpu::DeviceRequest { memory: *memory, profile: String::new() },
        DeviceRequest::Mig { profile } => gpu::DeviceRequest { memory: 0, profile: profile.clone() },
    };
    let (devices, queued_at) = (devices.iter().map(to_dbus_device).collect(), rank.unix_micros / 1_000_000);
    gpu::Waiter { tenant: tenant.clone(), holder: holder.clone(), devices, queued_at }
}

fn to_dbus_quota(tenant: &Tenant, leased: QuotaAmount) -> gpu::Quota {
    gpu::Quota {
        tenant: tenant.name.to_string(),
        max_gpus: tenant.max_gpus.map_or(-1, i64::from),
        max_gpu_memory: tenant.max_gpu_memory.and_then(|size| size.bytes().try_into().ok()).unwrap_or(-1),
        max_lease_seconds: tenant.max_lease_seconds.map_or(-1, i64::from),
        can_run_unleased: tenant.can_run_unleased(),
        leased_devices: leased.devices,
        leased_memory: leased.memory,
    }
}

fn to_dbus_usage((key, total): (String, UsageTotal)) -> gpu::UsageRow {
    let UsageTotal { count, gpu_millis, mib_seconds, busy_micros, received: received_bytes, sent: sent_bytes } = total;
    gpu::UsageRow { key, count, gpu_millis, mib_seconds, busy_micros, received_bytes, sent_bytes }
}

fn from_dbus_device(gpu::DeviceRequest { memory, profile }: gpu::DeviceRequest) -> DeviceRequest {
    DeviceRequest::new((memory > 0).then_some(memory), (!profile.is_empty()).then_some(profile))
}

fn parse_holder(tenant: &str, name: &str) -> Result<Holder> {
    Ok(Holder::from_name(name)?.with_tenant(tenant)?)
}

struct CallHandler {
    services: Arc<Services>,
    status_sender: watch::Sender<Status>,
}

impl CallHandler {
    async fn handle_call(self, call: Request) {
        // The bus policy and the gateway allow only admins to call the methods that change state.
        let peer = &Peer::new("d-bus".parse().expect("a valid name"), Role::Admin);
        let Services { leases, drains, programs, manager, recorder, .. } = &*self.services;
        match call {
            Request::Lease { tenant, holder, devices, weight, seconds, priority, is_swappable, reply } => {
                let acquire = async {
                    let devices = devices.into_iter().map(from_dbus_device).collect();
                    let request = LeaseRequest {
                        weight,
                        priority,
                        is_swappable,
                        ..LeaseRequest::new(parse_holder(&tenant, &holder)?, devices, seconds)
                    };
                    match leases.acquire_leases(peer, &[], &request).await? {
                        AcquireResponse::Granted(granted) => Ok(granted.into_iter().map(to_dbus_lease).collect()),
                        AcquireResponse::Full(status) => {
                            bail!("insufficient capacity. Free now on {}", status.describe_free_capacity())
                        }
                    }
                };
                self.send_reply(reply, acquire).await;
            }
            Request::Renew { tenant, holder, reply } => {
                let renew = async {
                    let renewed = leases.renew_leases(peer, &[], &parse_holder(&tenant, &holder)?, false)?;
                    ensure!(!renewed.is_empty(), outboard_lease::Error::NoLease(holder));
                    Ok(())
                };
                self.send_reply(reply, renew).await;
            }
            Request::SetSuspended { tenant, holder, is_suspended, reply } => {
                let set_suspended = async {
                    let statuses = leases.set_suspended(peer, &parse_holder(&tenant, &holder)?, is_suspended).await?;
                    ensure!(!statuses.is_empty(), outboard_lease::Error::NoLease(holder));
                    Ok(())
                };
                self.send_reply(reply, set_suspended).await;
            }
            Request::Release { tenant, holder, reply } => {
                let release = async {
                    leases.release_leases(peer, &parse_holder(&tenant, &holder)?, None).await?;
                    Ok(())
                };
                self.send_reply(reply, release).await;
            }
            Request::Drain { gpu, seconds, force, reply } => {
                self.send_reply(reply, async { Ok(drains.start_drain(peer, gpu, seconds, force).await?) }).await;
            }
            Request::KillProgram { id, reply } => {
                self.send_reply(reply, async { Ok(programs.kill_program(peer, id).await?) }).await;
            }
            Request::CancelWait { tenant, holder, reply } => {
                let cancel = async {
                    ensure!(
                        manager.edit_queue(|queue| queue.remove_holder(&tenant, &holder)),
                        "{holder:?} of {tenant:?} is not queued"
                    );
                    Ok(())
                };
                self.send_reply(reply, cancel).await;
            }
            Request::GetUsage { since, by, reply } => {
                let query = async {
                    let group: HistoryGroup = serde_json::from_value(by.into())?;
                    let query = HistoryQuery { since_millis: since.saturating_mul(1000), group };
                    let page = recorder.run_query(query, None).await?;
                    Ok((page.recorded_since_millis / 1000, page.rows.into_iter().map(to_dbus_usage).collect()))
                };
                self.send_reply(reply, query).await;
            }
            Request::Undrain { gpu, reply } => {
                self.send_reply(reply, async { Ok(drains.end_drain(peer, &gpu).await?) }).await;
            }
        }
    }

    /// Runs `operation`, and replies once the properties reflect its result.
    async fn send_reply<T>(&self, reply: Reply<T>, operation: impl Future<Output = Result<T>>) {
        let result = operation.await.map_err(|error| fdo::Error::Failed(format!("{error:#}")));
        self.status_sender.send_replace(read_status(&self.services));
        // This fails only if the caller has disconnected.
        let _ = reply.send(result);
    }
}
