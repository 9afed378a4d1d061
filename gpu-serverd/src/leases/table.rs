//! The in-memory table of leases and drains. It does no I/O, and takes the time as a parameter.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use outboard_lease::{CandidateServer, plan_placement, plan_swappable_placement};
use outboard_protocol::lease::{Gpu, Lease, LeaseRequest, QuotaAmount};
use serde::{Deserialize, Serialize};

use super::queue::WaitQueue;
use super::reservations::{SwapSettings, annotate_capacity, fits_swap};

const MAX_LEASES: usize = 4096;
/// The key of a drain that covers all devices.
pub const WHOLE_SERVER: &str = "";

#[derive(Default)]
pub struct LeaseTable {
    /// Keyed by lease ID.
    pub records: BTreeMap<String, LeaseRecord>,
    /// Keyed by device UUID or [`WHOLE_SERVER`].
    pub drains: BTreeMap<String, Drain>,
    pub queue: WaitQueue,
    pub swap: SwapSettings,
}

/// What the server stores about a lease but does not send to clients. A lease of release 0.1.0 has the defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LeaseDetails {
    /// A Unix timestamp in milliseconds, like `ends_at_millis`.
    pub granted_at_millis: u64,
    /// When the lease ends, even if it is renewed.
    pub ends_at_millis: Option<u64>,
    /// The device's total memory, which is needed before the driver has initialized.
    pub device_bytes: Option<u64>,
    /// The certificate chain of the client that last acquired or renewed the lease, as key fingerprints.
    pub owner_keys: Vec<String>,
    /// The fingerprints of the lease keys that may use the lease.
    pub lease_keys: BTreeSet<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_suspended: bool,
    /// The fixed memory that a swappable lease is guaranteed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap_reserve_bytes: Option<u64>,
}

pub struct LeaseRecord {
    pub lease: Lease,
    pub details: LeaseDetails,
    /// The lease reserves its memory, but has not been granted yet.
    pub is_pending: bool,
    expires_at: Instant,
    /// The VM's host found no other device for the lease.
    pub migration_blocked: bool,
    /// When a program last looked the lease up, which it does just before it requests a worker.
    pub last_lookup_at: Option<Instant>,
    /// The lease has ended, but its workers have not released their memory yet.
    pub is_terminating: bool,
    /// The memory that a swappable lease cannot swap out, as last reported.
    pub fixed_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    pub deadline: SystemTime,
    pub force: bool,
    /// The devices became idle, and now accept no programs, even under a lease.
    #[serde(rename = "done")]
    pub is_complete: bool,
    /// The daemon started this drain because its lease file was corrupt, so it does not know which devices are leased.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_recovery: bool,
}

/// The persistent part of the table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub leases: Vec<Lease>,
    pub drains: BTreeMap<String, Drain>,
    /// Keyed by lease ID.
    #[serde(default)]
    pub details: BTreeMap<String, LeaseDetails>,
    /// It shows which old tickets are genuine.
    #[serde(default, skip_serializing_if = "WaitQueue::is_empty")]
    pub queue: WaitQueue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub weight: u32,
    pub priority: u32,
}

/// The owner of the leases that an authorized request creates.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Grantee {
    pub tenant: String,
    /// The node that renews the leases, if the tenant is a VM.
    pub host: Option<String>,
    /// One for each requested device.
    pub schedules: Vec<Schedule>,
    pub is_swappable: bool,
    /// The limit on each lease's lifetime.
    pub max_seconds: Option<u32>,
}

impl LeaseRecord {
    fn new(lease: Lease, details: LeaseDetails, is_pending: bool, now: Instant) -> Self {
        let mut record = Self {
            lease,
            details,
            is_pending,
            expires_at: now,
            migration_blocked: false,
            last_lookup_at: None,
            is_terminating: false,
            fixed_bytes: 0,
        };
        record.renew(now);
        record
    }

    pub fn is_active(&self) -> bool {
        !self.is_pending && !self.is_terminating
    }

    /// Whether the lease admits `lease_key`. `None` stands for an identity, which is authorized by its name instead.
    pub fn admits_key(&self, lease_key: Option<&String>) -> bool {
        lease_key.is_none_or(|key| self.details.lease_keys.contains(key))
    }

    pub fn renew(&mut self, now: Instant) {
        self.expires_at = now + Duration::from_secs(self.lease.ttl_seconds.into());
    }
}

impl Drain {
    pub fn must_kill_programs(&self, now: SystemTime) -> bool {
        self.force && now >= self.deadline
    }
}

/// Returns a lease for each device of `request`, on the GPU that `plan` gives for it.
fn create_leases(
    request: &LeaseRequest,
    grantee: &Grantee,
    gpus: &[Gpu],
    plan: Vec<(usize, usize)>,
    unix_millis: u64,
) -> Vec<Lease> {
    let entries = request.devices.iter().zip(plan).zip(&grantee.schedules);
    let leases = entries.map(|(((ordinal, device), (_, gpu_index)), &Schedule { weight, priority })| {
        let (kind, memory) = device.resolve_on(&gpus[gpu_index]);
        Lease {
            id: Lease::generate_id(),
            tenant: grantee.tenant.clone(),
            holder: request.holder.name.clone(),
            ordinal: *ordinal,
            device_count: request.device_count,
            device: gpus[gpu_index].uuid.clone(),
            memory,
            kind,
            weight,
            ttl_seconds: request.ttl_seconds.min(grantee.max_seconds.unwrap_or(u32::MAX)),
            granted_at: unix_millis / 1000,
            host: grantee.host.clone(),
            priority,
            is_swappable: false,
        }
    });
    leases.collect()
}

impl LeaseTable {
    /// Each lease gets a full TTL, because it could not be renewed while the daemon was stopped.
    pub fn from_snapshot(Snapshot { leases, drains, mut details, queue }: Snapshot, now: Instant) -> Self {
        let restore_record = |lease: Lease| {
            let details = details.remove(&lease.id).unwrap_or_default();
            (lease.id.clone(), LeaseRecord::new(lease, details, false, now))
        };
        Self { records: leases.into_iter().map(restore_record).collect(), drains, queue, swap: SwapSettings::default() }
    }

    pub fn to_snapshot(&self) -> Snapshot {
        let details = self.iter_active().map(|record| (record.lease.id.clone(), record.details.clone())).collect();
        Snapshot { leases: self.list_leases(), drains: self.drains.clone(), details, queue: self.queue.clone() }
    }

    pub fn iter_active(&self) -> impl Iterator<Item = &LeaseRecord> {
        self.records.values().filter(|record| record.is_active())
    }

    /// Returns the leases that have not ended.
    pub fn list_leases(&self) -> Vec<Lease> {
        self.iter_active().map(|record| record.lease.clone()).collect()
    }

    pub fn find_by_holder<'a>(
        &'a mut self,
        tenant: &'a str,
        holder: &'a str,
    ) -> impl Iterator<Item = &'a mut LeaseRecord> {
        let records = self.records.values_mut().filter(|record| record.is_active());
        records.filter(move |record| record.lease.tenant == tenant && record.lease.holder == holder)
    }

    /// Includes terminating leases.
    pub fn sum_leased_bytes(&self, device: &str) -> u64 {
        self.records.values().filter(|record| record.lease.device == device).map(|record| record.lease.memory).sum()
    }

    pub fn count_tenant_leases(&self, tenant: &str) -> QuotaAmount {
        let records = self.iter_active().filter(|record| record.lease.tenant == tenant);
        records.map(|record| QuotaAmount { devices: 1, memory: record.lease.memory }).sum()
    }

    /// Returns the drains that cover `device`.
    pub fn find_drains(&self, device: &str) -> impl Iterator<Item = &Drain> {
        [WHOLE_SERVER, device].map(|key| self.drains.get(key)).into_iter().flatten()
    }

    /// Whether the server is drained because its lease file was corrupt.
    pub fn is_recovering(&self) -> bool {
        self.drains.get(WHOLE_SERVER).is_some_and(|drain| drain.is_recovery)
    }

    /// Returns `gpu` with its leased memory and drain state filled in.
    pub fn annotate_gpu(&self, gpu: Gpu) -> Gpu {
        let is_drained = self.find_drains(&gpu.uuid).map(|drain| drain.is_complete).max();
        let cause = if self.is_recovering() { ": corrupt lease file" } else { "" };
        let drain_state =
            is_drained.map(|is_drained| format!("{}{cause}", if is_drained { "drained" } else { "draining" }));
        let unavailable_reason = gpu.unavailable_reason.or(drain_state);
        annotate_capacity(Gpu { unavailable_reason, ..gpu }, &self.list_reservations(), self.swap)
    }

    fn list_reservations(&self) -> Vec<(&Lease, u64)> {
        self.records
            .values()
            .map(|record| (&record.lease, record.fixed_bytes.max(record.details.swap_reserve_bytes.unwrap_or(0))))
            .collect()
    }

    /// Like [`Self::annotate_gpu`], but also fills in the reservations that apply to `request` of `tenant`.
    pub fn annotate_gpus(&self, gpus: &[Gpu], request: &LeaseRequest, tenant: &str) -> Vec<Gpu> {
        let mut gpus: Vec<_> = gpus.iter().map(|gpu| self.annotate_gpu(gpu.clone())).collect();
        self.queue.apply_reservations(&mut gpus, self.queue.verify_ticket(request, tenant));
        gpus
    }

    /// Adds a pending lease for every device of `request`, or returns `None` and adds none.
    pub fn reserve_leases(
        &mut self,
        request: &LeaseRequest,
        grantee: &Grantee,
        gpus: &[Gpu],
        now: Instant,
        unix_millis: u64,
    ) -> Option<Vec<Lease>> {
        if self.records.len() + request.devices.len() > MAX_LEASES {
            return None;
        }
        let mut gpus = self.annotate_gpus(gpus, request, &grantee.tenant);
        gpus.retain(|gpu| request.device_uuid.as_ref().is_none_or(|uuid| *uuid == gpu.uuid));
        let devices: Vec<_> = request.devices.iter().map(|(_, device)| device.clone()).collect();
        let servers = [CandidateServer { distance: 0, gpus: &gpus }];
        // A holder's devices are swapped together, which only one server can do.
        let may_swap = grantee.is_swappable && devices.len() == request.device_count as usize;
        let swappable_leases =
            may_swap.then(|| plan_swappable_placement(&servers, &devices, request.pack)).flatten().map(|plan| {
                let leases = create_leases(request, grantee, &gpus, plan, unix_millis);
                leases.into_iter().map(|lease| Lease { is_swappable: true, ..lease }).collect::<Vec<_>>()
            });
        let leases = match swappable_leases
            .filter(|leases| fits_swap(leases, &gpus, self.list_reservations(), self.swap))
        {
            Some(leases) => leases,
            None => {
                create_leases(request, grantee, &gpus, plan_placement(&servers, &devices, request.pack)?, unix_millis)
            }
        };
        for lease in &leases {
            let details = LeaseDetails {
                granted_at_millis: unix_millis,
                ends_at_millis: grantee.max_seconds.map(|seconds| unix_millis + u64::from(seconds) * 1000),
                device_bytes: gpus.iter().find(|gpu| gpu.uuid == lease.device).map(|gpu| gpu.memory),
                swap_reserve_bytes: lease.is_swappable.then_some(self.swap.reserve_bytes),
                ..LeaseDetails::default()
            };
            self.records.insert(lease.id.clone(), LeaseRecord::new(lease.clone(), details, true, now));
        }
        Some(leases)
    }

    /// Returns lease IDs.
    pub fn find_expired(&self, now: Instant) -> Vec<String> {
        self.iter_active().filter(|record| now >= record.expires_at).map(|record| record.lease.id.clone()).collect()
    }

    /// Postpones every expiry by `duration`, for which the daemon could not process renewals.
    pub fn extend_expiry(&mut self, duration: Duration) {
        self.records.values_mut().for_each(|record| record.expires_at += duration);
    }
}

#[cfg(test)]
pub(super) mod tests {
    use outboard_protocol::lease::{DeviceRequest, Holder};

    use super::*;

    /// The TTL is 10 s.
    pub fn create_request(devices: &[DeviceRequest]) -> LeaseRequest {
        LeaseRequest::new(Holder::from_name("job").unwrap(), devices.to_vec(), 10)
    }

    /// Grants `devices` to the tenant `t` on the GPUs `a` and `b`, which have 80 bytes each.
    pub fn grant_devices(table: &mut LeaseTable, devices: &[DeviceRequest], now: Instant) -> Option<Vec<Lease>> {
        let gpus = ["a", "b"].map(|uuid| Gpu { uuid: uuid.into(), memory: 80, ..Gpu::default() });
        let grantee = Grantee {
            tenant: "t".into(),
            schedules: vec![Schedule { weight: 1, priority: 0 }; devices.len()],
            ..Grantee::default()
        };
        let leases = table.reserve_leases(&create_request(devices), &grantee, &gpus, now, 0);
        table.records.values_mut().for_each(|record| record.is_pending = false);
        leases
    }

    pub fn create_drain() -> Drain {
        Drain { deadline: SystemTime::UNIX_EPOCH, force: false, is_complete: false, is_recovery: false }
    }

    #[test]
    fn random_operations_never_overcommit() {
        let (mut rng, mut table, now) = (fastrand::Rng::with_seed(6), LeaseTable::default(), Instant::now());
        let mut grant_count = 0;
        for _ in 0..5000 {
            let previous_len = table.records.len();
            let lease_id = rng.choice(table.records.keys().cloned().collect::<Vec<_>>());
            match (rng.u8(..10), lease_id) {
                (0, _) => table = LeaseTable::from_snapshot(table.to_snapshot(), now),
                (1..3, Some(id)) => table.records.get_mut(&id).unwrap().is_terminating = true,
                (3..5, Some(id)) => drop(table.records.remove(&id)),
                _ => {
                    let device_count = rng.usize(1..4);
                    let generate_device =
                        |_| DeviceRequest::new((rng.u8(..4) > 0).then(|| rng.u64(1..60)), None::<&str>);
                    let devices: Vec<_> = (0..device_count).map(generate_device).collect();
                    let is_granted = grant_devices(&mut table, &devices, now).is_some();
                    assert_eq!(table.records.len() - previous_len, if is_granted { device_count } else { 0 });
                    grant_count += usize::from(is_granted);
                }
            }
            assert!(table.sum_leased_bytes("a") <= 80 && table.sum_leased_bytes("b") <= 80);
        }
        assert!(grant_count > 500);
    }

    #[test]
    fn lease_expires_one_ttl_after_renewal() {
        let (mut table, start) = (LeaseTable::default(), Instant::now());
        let count_expired =
            |table: &LeaseTable, seconds| table.find_expired(start + Duration::from_secs(seconds)).len();
        grant_devices(&mut table, &[DeviceRequest::Whole], start).unwrap();
        assert_eq!([count_expired(&table, 9), count_expired(&table, 10)], [0, 1]);
        table.find_by_holder("t", "job").for_each(|record| record.renew(start + Duration::from_secs(5)));
        table.extend_expiry(Duration::from_secs(2));
        assert_eq!([count_expired(&table, 16), count_expired(&table, 17)], [0, 1]);
        let restored = LeaseTable::from_snapshot(table.to_snapshot(), start + Duration::from_secs(100));
        assert_eq!([count_expired(&restored, 109), count_expired(&restored, 110)], [0, 1]);
    }

    #[test]
    fn request_can_name_its_device() {
        let gpus = ["a", "b"].map(|uuid| Gpu { uuid: uuid.into(), memory: 80, ..Gpu::default() });
        let request = LeaseRequest { device_uuid: Some("b".into()), ..create_request(&[DeviceRequest::Whole]) };
        let (mut table, grantee) = (
            LeaseTable::default(),
            Grantee { schedules: vec![Schedule { weight: 1, priority: 0 }], ..Grantee::default() },
        );
        let reserve = |()| Some(table.reserve_leases(&request, &grantee, &gpus, Instant::now(), 0)?.remove(0).device);
        assert_eq!([(); 2].map(reserve), [Some("b".into()), None]);
    }

    #[test]
    fn draining_device_is_not_granted() {
        let mut table = LeaseTable::default();
        table.drains.insert("a".into(), create_drain());
        assert_eq!(grant_devices(&mut table, &[DeviceRequest::Whole], Instant::now()).unwrap()[0].device, "b");
    }

    #[test]
    fn terminating_lease_reserves_memory_but_is_not_stored() {
        let (mut table, now) = (LeaseTable::default(), Instant::now());
        grant_devices(&mut table, &[DeviceRequest::Whole, DeviceRequest::Whole], now).unwrap();
        table.records.values_mut().for_each(|record| record.is_terminating = true);
        assert_eq!(grant_devices(&mut table, &[DeviceRequest::Share { memory: 1 }], now), None);
        assert_eq!(table.to_snapshot().leases, []);
    }
}
