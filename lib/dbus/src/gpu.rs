//! `org.outboard.Gpu1`: a GPU server's inventory, leases, queue, quotas, usage and drains.

#![allow(clippy::too_many_arguments, reason = "they are the signatures of D-Bus methods")]

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use zbus::connection::Builder;
use zbus::object_server::SignalEmitter;
use zbus::{Connection, Type, fdo, interface};

use crate::introspection::serve_parent_introspection;
use crate::service::{ROOT_PATH, Reply, send_request};

pub const NAME: &str = "org.outboard.Gpu1";
pub const PATH: &str = "/org/outboard/Gpu1";

/// The values of [`Drain::state`].
pub mod state {
    pub const DRAINING: &str = "draining";
    /// The deadline has passed, and `force` was not set.
    pub const OVERDUE: &str = "overdue";
    /// No program runs, and none can start.
    pub const DRAINED: &str = "drained";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Device {
    pub name: String,
    pub uuid: String,
    /// In bytes.
    pub memory: u64,
}

/// With neither memory nor a profile, a whole GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct DeviceRequest {
    /// In bytes.
    pub memory: u64,
    pub profile: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Lease {
    pub id: String,
    pub tenant: String,
    pub holder: String,
    pub ordinal: u32,
    pub device: String,
    /// `whole`, `share` or `mig`.
    pub kind: String,
    /// In bytes.
    pub memory: u64,
    pub weight: u32,
}

/// The priority and the swap state of a lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct LeaseState {
    pub id: String,
    pub priority: u32,
    /// Empty unless the lease is swappable.
    pub state: String,
    pub resident_bytes: u64,
    pub swapped_bytes: u64,
    pub wake_count: u32,
    pub last_wake_millis: u32,
    pub blocker: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Drain {
    /// Empty for the whole server.
    pub gpu: String,
    pub state: String,
    pub waits_for: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Fault {
    pub gpu: String,
    pub reason: String,
}

/// A program's connection to this server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Program {
    pub id: u32,
    pub tenant: String,
    /// Empty for a program without a lease.
    pub holder: String,
    pub devices: Vec<String>,
    pub client_address: String,
    /// A Unix timestamp in seconds.
    pub started_at: u64,
}

/// A request that waits for capacity.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Waiter {
    pub tenant: String,
    pub holder: String,
    pub devices: Vec<DeviceRequest>,
    /// A Unix timestamp in seconds.
    pub queued_at: u64,
}

/// A tenant's limits in the whole cluster, and its leases on this server. -1 stands for no limit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct Quota {
    pub tenant: String,
    pub max_gpus: i64,
    /// In bytes, like `leased_memory`.
    pub max_gpu_memory: i64,
    pub max_lease_seconds: i64,
    pub can_run_unleased: bool,
    pub leased_devices: u64,
    pub leased_memory: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Type)]
pub struct UsageRow {
    pub key: String,
    pub count: u64,
    pub gpu_millis: u64,
    pub mib_seconds: u64,
    pub busy_micros: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

/// The properties that change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub leases: Vec<Lease>,
    pub lease_states: Vec<LeaseState>,
    pub drains: Vec<Drain>,
    pub faults: Vec<Fault>,
    pub programs: Vec<Program>,
    pub queue: Vec<Waiter>,
    pub quotas: Vec<Quota>,
}

/// A method call for the daemon to handle.
pub enum Request {
    Lease {
        tenant: String,
        holder: String,
        devices: Vec<DeviceRequest>,
        weight: u32,
        seconds: u32,
        priority: u32,
        is_swappable: bool,
        reply: Reply<Vec<Lease>>,
    },
    SetSuspended {
        tenant: String,
        holder: String,
        is_suspended: bool,
        reply: Reply<()>,
    },
    Renew {
        tenant: String,
        holder: String,
        reply: Reply<()>,
    },
    Release {
        tenant: String,
        holder: String,
        reply: Reply<()>,
    },
    Drain {
        gpu: String,
        seconds: u32,
        force: bool,
        reply: Reply<()>,
    },
    KillProgram {
        id: u32,
        reply: Reply<()>,
    },
    CancelWait {
        tenant: String,
        holder: String,
        reply: Reply<()>,
    },
    GetUsage {
        since: u64,
        by: String,
        reply: Reply<(u64, Vec<UsageRow>)>,
    },
    Undrain {
        gpu: String,
        reply: Reply<()>,
    },
}

#[derive(Clone)]
pub struct Gpu {
    pub devices: Vec<Device>,
    pub status: watch::Receiver<Status>,
    pub requests: mpsc::Sender<Request>,
}

impl Gpu {
    async fn call_daemon<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> fdo::Result<T> {
        send_request("gpu-serverd", &self.requests, request).await
    }

    /// An object that lists `devices`, with no daemon to handle its methods.
    pub fn with_devices(devices: Vec<Device>) -> Self {
        Self { devices, status: watch::channel(Status::default()).1, requests: mpsc::channel(1).0 }
    }
}

#[interface(
    name = "org.outboard.Gpu1",
    proxy(default_service = "org.outboard.Gpu1", default_path = "/org/outboard/Gpu1")
)]
impl Gpu {
    /// Leases all these devices of this server to a tenant, or none. Each is bytes of memory for a share or a profile
    /// for a MIG instance, and with neither a whole GPU. The leases expire unless they are renewed within `seconds`.
    pub async fn lease(
        &self,
        tenant: String,
        holder: String,
        devices: Vec<DeviceRequest>,
        weight: u32,
        seconds: u32,
    ) -> fdo::Result<Vec<Lease>> {
        self.lease_with_options(tenant, holder, devices, weight, seconds, 0, false).await
    }

    /// Like Lease, with a priority from 0 to 9. With `swappable`, the server may move the shares to host memory.
    pub async fn lease_with_options(
        &self,
        tenant: String,
        holder: String,
        devices: Vec<DeviceRequest>,
        weight: u32,
        seconds: u32,
        priority: u32,
        swappable: bool,
    ) -> fdo::Result<Vec<Lease>> {
        self.call_daemon(|reply| Request::Lease {
            tenant,
            holder,
            devices,
            weight,
            seconds,
            priority,
            is_swappable: swappable,
            reply,
        })
        .await
    }

    /// Moves a holder's swappable leases to host memory. Their programs wait until Resume.
    pub async fn suspend(&self, tenant: String, holder: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::SetSuspended { tenant, holder, is_suspended: true, reply }).await
    }

    /// Moves a holder's swappable leases back to the GPU.
    pub async fn resume(&self, tenant: String, holder: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::SetSuspended { tenant, holder, is_suspended: false, reply }).await
    }

    /// Restarts the time-to-live of a holder's leases.
    pub async fn renew(&self, tenant: String, holder: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Renew { tenant, holder, reply }).await
    }

    /// Ends a holder's leases, and their programs.
    pub async fn release(&self, tenant: String, holder: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Release { tenant, holder, reply }).await
    }

    /// Starts draining the GPU with this UUID, or the server for "". With `force`, programs that still run after
    /// `seconds` are killed. The Drains property shows the progress.
    pub async fn drain(&self, gpu: String, seconds: u32, force: bool) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Drain { gpu, seconds, force, reply }).await
    }

    /// Ends a drain, which otherwise persists across reboots.
    pub async fn undrain(&self, gpu: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::Undrain { gpu, reply }).await
    }

    /// Kills the worker of one entry of the Programs property. Its lease, if it has one, continues.
    pub async fn kill_program(&self, id: u32) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::KillProgram { id, reply }).await
    }

    /// Removes a holder's entries from the Queue property. Their clients then stop waiting on every server.
    pub async fn cancel_wait(&self, tenant: String, holder: String) -> fdo::Result<()> {
        self.call_daemon(|reply| Request::CancelWait { tenant, holder, reply }).await
    }

    /// Sums this server's usage from the Unix time `since`, in seconds, by "tenant", "holder", "gpu" or "day". Returns
    /// the time at which its records start, and for each key: the number of leases and unleased programs, GPU
    /// milliseconds, MiB seconds, busy microseconds, and the bytes received and sent.
    #[zbus(out_args("recorded_since", "rows"))]
    pub async fn get_usage(&self, since: u64, by: String) -> fdo::Result<(u64, Vec<UsageRow>)> {
        self.call_daemon(|reply| Request::GetUsage { since, by, reply }).await
    }

    #[zbus(signal)]
    pub async fn lease_granted(emitter: &SignalEmitter<'_>, lease: Lease) -> zbus::Result<()>;

    /// The lease was released, expired, or was ended by a drain.
    #[zbus(signal)]
    pub async fn lease_ended(emitter: &SignalEmitter<'_>, lease: Lease) -> zbus::Result<()>;

    /// Each GPU or MIG instance in the driver's order: name, UUID and bytes of memory.
    #[zbus(property(emits_changed_signal = "const"))]
    pub fn devices(&self) -> Vec<Device> {
        self.devices.clone()
    }

    /// Each lease: id, tenant, holder, ordinal, the device's UUID, kind, bytes of memory and weight.
    #[zbus(property)]
    pub fn leases(&self) -> Vec<Lease> {
        self.status.borrow().leases.clone()
    }

    /// Each lease that is swappable or has a priority: id, priority, swap state or "", bytes on the GPU and in host memory,
    /// the number of wake-ups, the milliseconds of the last one, and why it could not be swapped out or "".
    #[zbus(property)]
    pub fn lease_states(&self) -> Vec<LeaseState> {
        self.status.borrow().lease_states.clone()
    }

    /// Each drain: a UUID or "", its state, and what it waits for.
    #[zbus(property)]
    pub fn drains(&self) -> Vec<Drain> {
        self.status.borrow().drains.clone()
    }

    /// Each running program: ID, tenant, holder or "", device UUIDs, the client's IP address, and its start time.
    #[zbus(property)]
    pub fn programs(&self) -> Vec<Program> {
        self.status.borrow().programs.clone()
    }

    /// Each waiting request, in order: tenant, holder, devices as for Lease, and when it began to wait.
    #[zbus(property)]
    pub fn queue(&self) -> Vec<Waiter> {
        self.status.borrow().queue.clone()
    }

    /// Each tenant in the cluster file: name, max_gpus, max_gpu_memory and max_lease_seconds or -1, whether it may run
    /// programs without a lease, and the devices and bytes that it leases on this server.
    #[zbus(property)]
    pub fn quotas(&self) -> Vec<Quota> {
        self.status.borrow().quotas.clone()
    }

    /// Each GPU that hangs or has failed: its UUID, and the reason.
    #[zbus(property)]
    pub fn faults(&self) -> Vec<Fault> {
        self.status.borrow().faults.clone()
    }
}

/// Serves `gpu` on the system bus until the connection is dropped.
pub async fn serve(gpu: Gpu) -> zbus::Result<Connection> {
    let builder = Builder::system().serve_at(PATH, gpu).serve_at(ROOT_PATH, fdo::ObjectManager).name(NAME);
    let connection = builder.build().await?;
    serve_parent_introspection(&connection, &[PATH]).await?;
    Ok(connection)
}
