//! Granted leases.

use serde::{Deserialize, Serialize};

use super::device::DeviceRequest;
use super::format::{generate_random_id, is_default};

/// The reservation of one device. It expires unless its holder renews it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub id: String,
    pub tenant: String,
    pub holder: String,
    /// The CUDA device ordinal in the holder's programs.
    pub ordinal: u32,
    /// The holder's number of devices on all servers.
    #[serde(rename = "count")]
    pub device_count: u32,
    /// The UUID of the GPU or MIG instance.
    pub device: String,
    /// The reserved memory in bytes.
    pub memory: u64,
    pub kind: DeviceRequest,
    pub weight: u32,
    /// The time from a renewal to expiry.
    #[serde(rename = "term")]
    pub ttl_seconds: u32,
    /// A Unix timestamp in seconds.
    #[serde(rename = "since")]
    pub granted_at: u64,
    /// The node that renews the lease, if the holder is a VM.
    pub host: Option<String>,
    /// A lease with work on the GPU preempts those of lower priority.
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: u32,
    /// The server has reserved host memory for the lease, and may move its memory there.
    #[serde(default, rename = "swappable", skip_serializing_if = "is_default")]
    pub is_swappable: bool,
}

impl Lease {
    pub fn generate_id() -> String {
        generate_random_id()
    }

    pub fn is_share(&self) -> bool {
        matches!(self.kind, DeviceRequest::Share { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseStatus {
    pub lease: Lease,
    /// The device is being drained, or has failed.
    #[serde(rename = "leaving")]
    pub needs_migration: bool,
    /// The number of CUDA programs that run under the lease.
    #[serde(rename = "programs")]
    pub process_count: u32,
}
