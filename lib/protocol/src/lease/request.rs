//! Lease API requests.

use std::collections::BTreeSet;

use outboard_types::limits::{MAX_DEVICES, MAX_PRIORITY, MAX_WEIGHT, MIN_SHARE};
use serde::{Deserialize, Serialize};

use super::device::DeviceRequest;
use super::error::InvalidRequest;
use super::format::is_default;
use super::grant::Lease;
use super::history::HistoryQuery;
use super::holder::Holder;
use super::quota::{QuotaReport, QuotaTable};
use super::status::ServerStatus;

pub const MAX_TTL_SECONDS: u32 = 24 * 60 * 60;
/// The `status` of the refusal that ends a [`Request::Wait`] for good: `CUDA_ERROR_ILLEGAL_STATE`.
pub const REMOVED_FROM_QUEUE_STATUS: i32 = 401;
const MAX_PROFILE_LEN: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Returns a [`ServerStatus`].
    #[serde(rename = "look")]
    GetStatus,
    /// Returns an [`AcquireResponse`].
    #[serde(rename = "take")]
    Acquire(LeaseRequest),
    /// Returns a `LeaseStatus` for each lease of the holder.
    Find(Holder),
    /// Restarts the TTL of the holder's leases, and returns a `LeaseStatus` for each.
    Renew {
        holder: Holder,
        /// No other device has capacity for this VM's leases, so a drain must not wait for them to move.
        #[serde(rename = "stuck")]
        migration_blocked: bool,
    },
    /// Ends the holder's leases and kills their workers. Returns the last `LeaseStatus` of each.
    Release {
        holder: Holder,
        /// Ends only the leases with these IDs, and none of them if one is in use.
        if_idle: Option<Vec<String>>,
    },
    /// Returns one page of the `UsageEntry` values whose key is greater than `after`. A tenant gets only its own.
    List { after: String },
    /// Starts a drain of the device with UUID `gpu`, or of the server if `gpu` is empty. Returns a [`ServerStatus`].
    Drain { gpu: String, seconds: u32, force: bool },
    /// Ends a drain. Returns a [`ServerStatus`].
    Undrain { gpu: String },
    /// Returns one page of the `Program` values whose ID is greater than `after`. A tenant gets only its own.
    ListPrograms { after: u32 },
    /// Kills the worker of one program. Returns `()` once it has exited.
    KillProgram { id: u32 },
    /// Queues the request, which must have a ticket, until the connection closes. Returns a [`ServerStatus`]: at once the
    /// first time, and later when the capacity that is free for the request changes, or after a few seconds.
    Wait(LeaseRequest),
    /// Lets the lease key with `fingerprint` run programs under the holder's leases. Returns a `LeaseStatus` for each.
    AddKey { holder: Holder, fingerprint: String },
    /// Swaps the holder's leases out and keeps them so, or ends that. Returns a `LeaseStatus` for each once they have moved.
    SetSuspended { holder: Holder, is_suspended: bool },
    /// Runs `query` if `offset` is 0. Returns the `HistoryPage` that starts at row `offset`. A tenant gets only its own.
    ReadHistory { query: HistoryQuery, offset: usize },
    /// From a server to the tenant's coordinator. Returns a `QuotaDecision` on the pending grant in `report`.
    ApproveGrant { tenant: String, report: QuotaReport },
    /// From a coordinator to a server. Returns a [`QuotaReport`] whose version is greater than `known_version`.
    ReportQuota { tenant: String, known_version: u64 },
    /// From a server to one of the tenant's replicas. Returns a [`QuotaTable`].
    StoreQuotaCounts {
        tenant: String,
        table: QuotaTable,
        /// Return the replica's counts that differ from `table`, instead of none.
        returns_differences: bool,
    },
}

/// The subset of a holder's devices that is requested from one server, which grants all of them or none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseRequest {
    pub holder: Holder,
    /// Pairs of ordinal and device.
    pub devices: Vec<(u32, DeviceRequest)>,
    /// The holder's number of devices on all servers.
    #[serde(rename = "count")]
    pub device_count: u32,
    pub weight: u32,
    #[serde(rename = "term")]
    pub ttl_seconds: u32,
    /// Place shares on one GPU if they fit, instead of spreading them.
    pub pack: bool,
    /// Identifies the request's entry in the queue. A request without one ranks behind all entries.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ticket: Option<Ticket>,
    /// The UUID of the only device that may be granted, for a scheduler that does its own placement.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device_uuid: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: u32,
    /// Permits swapping. A server that cannot reserve swap for all of the holder's devices grants ordinary shares.
    #[serde(default, rename = "swappable", skip_serializing_if = "is_default")]
    pub is_swappable: bool,
}

/// Orders waiting requests, in the same way on every server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket {
    /// When the request began to wait, by the servers' clocks.
    pub unix_micros: u64,
    pub random_id: u64,
}

impl LeaseRequest {
    /// Requests all of a holder's `devices`, with weight 1.
    pub fn new(holder: Holder, devices: Vec<DeviceRequest>, ttl_seconds: u32) -> Self {
        let device_count = devices.len().try_into().unwrap_or(u32::MAX);
        let devices = (0..).zip(devices).collect();
        Self {
            holder,
            devices,
            device_count,
            weight: 1,
            ttl_seconds,
            pack: false,
            ticket: None,
            device_uuid: None,
            priority: 0,
            is_swappable: false,
        }
    }

    pub fn validate(&self) -> Result<(), InvalidRequest> {
        self.holder.validate()?;
        let Self { devices, device_count, weight, ttl_seconds, priority, .. } = self;
        let ordinals: BTreeSet<u32> = devices.iter().map(|&(ordinal, _)| ordinal).collect();
        let message = if devices.is_empty() || *device_count > MAX_DEVICES {
            format!("cannot lease {device_count} devices; request 1 to {MAX_DEVICES}")
        } else if ordinals.len() < devices.len() || ordinals.last() >= Some(device_count) {
            format!("device ordinals must be distinct and less than the device count, {device_count}")
        } else if !(1..=MAX_WEIGHT).contains(weight) {
            format!("weight {weight} is outside the range 1 to {MAX_WEIGHT}")
        } else if *priority > MAX_PRIORITY {
            format!("priority {priority} is outside the range 0 to {MAX_PRIORITY}")
        } else if self.is_swappable && devices.iter().any(|(_, device)| !matches!(device, DeviceRequest::Share { .. }))
        {
            "only shares can be swappable; request an amount of memory".into()
        } else if !(1..=MAX_TTL_SECONDS).contains(ttl_seconds) {
            format!("a lease duration of {ttl_seconds} s is outside the range 1 to {MAX_TTL_SECONDS} s")
        } else {
            return devices.iter().try_for_each(|(_, device)| validate_device(device));
        };
        Err(InvalidRequest(message))
    }
}

fn validate_device(device: &DeviceRequest) -> Result<(), InvalidRequest> {
    match device {
        DeviceRequest::Share { memory } if *memory < MIN_SHARE.bytes() => {
            Err(InvalidRequest(format!("a share of {memory} bytes is below the minimum of {MIN_SHARE}")))
        }
        DeviceRequest::Mig { profile } if profile.len() > MAX_PROFILE_LEN => Err(InvalidRequest(format!(
            "the MIG profile name is longer than {MAX_PROFILE_LEN} bytes; use a name from `outboard gpu list`"
        ))),
        _ => Ok(()),
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AcquireResponse {
    Granted(Vec<Lease>),
    /// The request does not fit the server's current status, for example because another request was granted first.
    Full(ServerStatus),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encoding::{decode, encode};
    use crate::lease::status::{PAGE_SIZE, Usage, UsageEntry};
    use crate::lease::swap::{SwapBlocker, SwapStatus};

    fn create_request() -> LeaseRequest {
        let devices = vec![(0, DeviceRequest::Whole), (2, DeviceRequest::Share { memory: 1 << 30 })];
        let holder = Holder::from_name("job").unwrap();
        LeaseRequest { devices, device_count: 3, ..LeaseRequest::new(holder, Vec::new(), 40) }
    }

    #[test]
    fn invalid_fields_are_rejected() {
        create_request().validate().unwrap();
        let mutations: [fn(&mut LeaseRequest); 12] = [
            |request| request.devices.clear(),
            |request| request.device_count = 2,
            |request| request.device_count = 65,
            |request| request.devices[1].0 = 0,
            |request| request.devices[1].1 = DeviceRequest::Share { memory: 0 },
            |request| request.devices[1].1 = DeviceRequest::Mig { profile: "p".repeat(MAX_PROFILE_LEN + 1) },
            |request| request.weight = 0,
            |request| request.weight = 101,
            |request| request.priority = 10,
            |request| request.is_swappable = true,
            |request| request.ttl_seconds = 0,
            |request| request.holder.tenant = Some("a b".into()),
        ];
        for (index, mutate) in mutations.into_iter().enumerate() {
            let mut request = create_request();
            mutate(&mut request);
            assert!(request.validate().is_err(), "mutation {index}");
        }
    }

    #[test]
    fn wire_names_match_first_release() {
        let holder = Holder::from_name("job").unwrap();
        let requests = [
            Request::GetStatus,
            Request::Acquire(create_request()),
            Request::Renew { holder, migration_blocked: true },
        ];
        let holder = serde_json::json!({ "name": "job", "tenant": null });
        let devices = serde_json::json!([[0, "whole"], [2, { "share": { "memory": 1 << 30 } }]]);
        let expected = serde_json::json!([
            "look",
            { "take": { "holder": holder, "devices": devices, "count": 3, "weight": 1, "term": 40, "pack": false } },
            { "renew": { "holder": holder, "stuck": true } },
        ]);
        assert_eq!(serde_json::to_value(requests).unwrap(), expected);
    }

    #[test]
    fn corrupted_request_is_rejected_or_round_trips() {
        let encoded = serde_json::to_vec(&Request::Acquire(create_request())).unwrap();
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..3000 {
            let mut corrupted = encoded.clone();
            corrupted[rng.usize(..encoded.len())] = rng.u8(..);
            if let Ok(Request::Acquire(request)) = decode(&corrupted) {
                let _ = request.validate();
                assert_eq!(decode::<LeaseRequest>(&serde_json::to_vec(&request).unwrap()).unwrap(), request);
            }
        }
    }

    #[test]
    fn largest_page_fits_in_one_message() {
        let (name, uuid, max) = ("n".repeat(63), "u".repeat(40), u64::MAX);
        let lease = Lease {
            id: Lease::generate_id(),
            tenant: name.clone(),
            holder: name.clone(),
            ordinal: 63,
            device_count: 64,
            device: uuid.clone(),
            memory: max,
            kind: DeviceRequest::Mig { profile: "p".repeat(MAX_PROFILE_LEN) },
            weight: MAX_WEIGHT,
            ttl_seconds: MAX_TTL_SECONDS,
            granted_at: max,
            host: Some(name.clone()),
            priority: MAX_PRIORITY,
            is_swappable: true,
        };
        let usage = Usage { process_count: 9999, memory: max, pinned: max, busy_micros: max, received: max, sent: max };
        let (blocker, swapped, wake_millis) = (Some(SwapBlocker::HostMemory), 1 << 44, 1 << 40);
        let swap = SwapStatus {
            swapped,
            blocker,
            wake_count: u32::MAX,
            wake_millis,
            last_wake_millis: u32::MAX,
            ..SwapStatus::default()
        };
        let entry = UsageEntry {
            key: lease.id.clone(),
            tenant: name,
            device: uuid,
            lease: Some(lease),
            usage,
            swap: Some(swap),
        };
        assert!(encode(&vec![entry; PAGE_SIZE]).len() < 63 << 10);
    }
}
