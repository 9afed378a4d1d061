//! Server status and usage reports.

use serde::{Deserialize, Serialize};

use super::device::{DeviceRequest, Gpu};
use super::format::{ByteSize, format_counts};
use super::grant::Lease;
use super::swap::SwapStatus;

/// The maximum number of [`UsageEntry`] values in one response.
pub const PAGE_SIZE: usize = 64;
/// The maximum number of [`Program`] values in one response.
pub const PROGRAM_PAGE_SIZE: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerStatus {
    pub node: String,
    /// The server has an active RDMA port.
    pub rdma: bool,
    pub gpus: Vec<Gpu>,
    pub drains: Vec<DrainStatus>,
    /// Why `gpus` is empty.
    pub problem: Option<String>,
    /// `problem` is transient: the driver is still initializing.
    pub starting: bool,
    /// The number of GPU servers in the server's cluster file. Release 0.1.0 omits this and the following fields.
    #[serde(default)]
    pub server_count: usize,
    /// The server's clock, from which a client derives its ticket.
    #[serde(default)]
    pub unix_micros: u64,
    /// The position of the caller's request in the queue, or the one that it would get. It starts at 1.
    #[serde(default)]
    pub queue_position: u32,
    /// The caller's ticket was too old when it arrived, so this server ranks the request by its arrival instead.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_ticket_stale: bool,
}

impl ServerStatus {
    /// Returns one line with the node's name and its free devices.
    pub fn describe_free_capacity(&self) -> String {
        let describe_gpu = |gpu: &Gpu| match (&gpu.unavailable_reason, gpu.free_bytes()) {
            (Some(reason), _) => Some(format!("GPU unavailable ({reason})")),
            (None, 0) if gpu.reserved > 0 && gpu.leased < gpu.memory => {
                Some("GPU reserved for an earlier request".into())
            }
            (None, 0) => None,
            (None, memory) if gpu.is_free() => {
                Some(format!("{} ({})", DeviceRequest::Whole.resolve_on(gpu).0, ByteSize(memory)))
            }
            (None, memory) => Some(DeviceRequest::Share { memory }.to_string()),
        };
        let devices = format_counts(self.gpus.iter().filter_map(describe_gpu));
        let description = if devices.is_empty() { self.problem.as_deref().unwrap_or("nothing") } else { &devices };
        format!("{}: {description}", self.node)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DrainStatus {
    /// A device UUID, or empty for the whole server.
    pub gpu: String,
    pub state: DrainState,
    /// A description of the programs and leases that remain.
    #[serde(rename = "waits_for")]
    pub blockers: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DrainState {
    Draining,
    /// The deadline has passed, and the drain is not forced.
    Overdue,
    /// No program runs, and none can start.
    Drained,
}

/// The usage under one lease, or one tenant's unleased usage of one device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageEntry {
    /// The sort and pagination key.
    pub key: String,
    pub tenant: String,
    pub device: String,
    pub lease: Option<Lease>,
    pub usage: Usage,
    /// `None` unless the lease is swappable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swap: Option<SwapStatus>,
}

/// Sizes are in bytes. `busy_micros`, `received` and `sent` are monotonic counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    #[serde(rename = "programs")]
    pub process_count: u32,
    pub memory: u64,
    pub pinned: u64,
    pub busy_micros: u64,
    /// Link traffic from the tenant's programs.
    pub received: u64,
    /// Link traffic to the tenant's programs.
    pub sent: u64,
}

/// A program's connection to one worker. A program that uses several shares or servers has one for each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The PID of the worker.
    pub id: u32,
    pub tenant: String,
    /// `None` for a program without a lease.
    pub holder: Option<String>,
    /// Device UUIDs.
    pub devices: Vec<String>,
    /// The GPU memory in use, in bytes.
    pub memory: u64,
    /// The client's IP address. It is empty, and `started_at` is 0, if release 0.1.0 started the worker.
    pub client_address: String,
    /// A Unix timestamp in seconds.
    pub started_at: u64,
}
