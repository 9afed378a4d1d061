//! One attempt to acquire leases: reads the status of some servers, plans a placement, and sends the requests.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ConstantBuilder};
use outboard_link::ConnectError;
use outboard_protocol::lease::{
    AcquireResponse, DeviceRequest, Gpu, LeaseRequest, LeaseStatus, Request, ServerStatus, Ticket, format_counts,
};

use crate::client::{BUSY_SERVER_TIMEOUT, LeaseClient};
use crate::device_groups::group_by_worker;
use crate::error::Error;
use crate::fan_out::FanOut;
use crate::locality::mark_local_addresses;
use crate::placement::{CandidateServer, can_fit, plan_placement, plan_swappable_placement};
use crate::query_result::GrantedLease;
use crate::servers::Servers;

/// A cluster of up to this many servers is queried in one batch. A larger one is queried in batches of doubling size
/// until the request fits, so that the cost of a lease does not grow with the cluster.
const MAX_SINGLE_BATCH_SIZE: usize = 8;
const FIRST_BATCH_SIZE: usize = 2;
/// After this time, planning proceeds without the servers that have not responded.
pub(crate) const SLOW_SERVER_TIMEOUT: Duration = Duration::from_millis(750);
/// How many times one server may grant the planned devices to another client first.
const MAX_CONFLICTS: u32 = 16;
/// A server defers a conditional release for one second after any lookup of the holder.
const ROLLBACK_BACKOFF: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(250)).with_max_times(40);
/// The maximum number of servers that an error message lists.
const MAX_ERROR_LINES: usize = 12;

struct Candidate {
    address_index: usize,
    client: LeaseClient,
    conflict_count: u32,
    has_failed: bool,
}

pub(crate) struct AcquireAttempt<'a> {
    request: &'a LeaseRequest,
    devices: Vec<DeviceRequest>,
    /// For each address, whether the server is on this machine.
    is_local: Vec<bool>,
    has_rdma: bool,
    fan_out: FanOut<'a, LeaseClient>,
    /// Keyed by node name. All clients acquire in this order, so two requests cannot each obtain half of the devices.
    candidates: BTreeMap<String, Candidate>,
    failures: Vec<Error>,
}

impl<'a> AcquireAttempt<'a> {
    pub fn new(servers: &'a Servers, request: &'a LeaseRequest) -> Self {
        Self {
            request,
            devices: request.devices.iter().map(|(_, device)| device.clone()).collect(),
            is_local: mark_local_addresses(&servers.addresses),
            has_rdma: Path::new("/dev/infiniband").exists(),
            fan_out: FanOut::new(&servers.addresses, &servers.tls, BUSY_SERVER_TIMEOUT),
            candidates: BTreeMap::new(),
            failures: Vec::new(),
        }
    }

    pub fn iter_statuses(&self) -> impl Iterator<Item = &ServerStatus> {
        self.candidates.values().map(|candidate| &candidate.client.status)
    }

    /// Uses the latest of the servers' clocks, so that the ticket is not too old for any of them.
    pub fn create_ticket(&self) -> Option<Ticket> {
        let unix_micros =
            self.candidates.values().filter_map(|candidate| candidate.client.estimate_unix_micros()).max()?;
        Some(Ticket { unix_micros, random_id: fastrand::u64(..) })
    }

    /// Like [`Self::run`], but plans with `statuses`, which are keyed by address index, and connects only to the servers
    /// that have free capacity.
    pub fn run_with_statuses(&mut self, statuses: &BTreeMap<usize, ServerStatus>) -> Result<Vec<GrantedLease>, Error> {
        let is_usable = |gpu: &Gpu| {
            let free_bytes = gpu.free_bytes().max(if self.request.is_swappable { gpu.swappable } else { 0 });
            self.devices.iter().any(|device| device.accepts(gpu) && device.resolve_on(gpu).1 <= free_bytes)
        };
        for (&index, status) in statuses.iter().filter(|(_, status)| status.gpus.iter().any(is_usable)) {
            let status = status.clone();
            self.fan_out.start_call(index, |mut client| {
                client.status = status;
                Ok(client)
            });
        }
        let deadline = Instant::now() + SLOW_SERVER_TIMEOUT;
        while self.receive_candidate(Some(deadline)) {}
        self.try_candidates()?.map_or_else(|| self.try_slow_servers(), Ok)
    }

    pub fn run(&mut self) -> Result<Vec<GrantedLease>, Error> {
        // Batches come from the end: first the local servers, then the others in random order.
        let mut unqueried: Vec<usize> = (0..self.is_local.len()).collect();
        fastrand::shuffle(&mut unqueried);
        unqueried.sort_by_key(|&index| self.is_local[index]);
        let mut batch_size = if unqueried.len() <= MAX_SINGLE_BATCH_SIZE { unqueried.len() } else { FIRST_BATCH_SIZE };
        while !unqueried.is_empty() {
            let batch = unqueried.split_off(unqueried.len().saturating_sub(batch_size));
            batch.into_iter().for_each(|index| self.fan_out.start_call(index, Ok));
            let deadline = Instant::now() + SLOW_SERVER_TIMEOUT;
            while self.receive_candidate(Some(deadline)) {}
            if let Some(leases) = self.try_candidates()? {
                return Ok(leases);
            }
            batch_size *= 2;
        }
        self.try_slow_servers()
    }

    fn try_slow_servers(&mut self) -> Result<Vec<GrantedLease>, Error> {
        while self.receive_candidate(None) {
            if let Some(leases) = self.try_candidates()? {
                return Ok(leases);
            }
        }
        Err(self.build_error())
    }

    /// Waits for one server's status, and keeps one connection for each node, at its most preferred address. Returns
    /// `false` if no server is pending, or at `deadline`.
    fn receive_candidate(&mut self, deadline: Option<Instant>) -> bool {
        match self.fan_out.receive_result(deadline) {
            None => return false,
            Some((_, Err(error))) => self.failures.push(error),
            Some((address_index, Ok(client))) => {
                let node = client.status.node.clone();
                if self.candidates.get(&node).is_none_or(|existing| address_index < existing.address_index) {
                    let candidate = Candidate { address_index, client, conflict_count: 0, has_failed: false };
                    self.candidates.insert(node, candidate);
                }
            }
        }
        true
    }

    /// Returns `None` if the request does not fit on the current candidates.
    fn try_candidates(&mut self) -> Result<Option<Vec<GrantedLease>>, Error> {
        while let Some(plan) = self.plan_nodes() {
            if let Some(leases) = self.execute_plan(&plan)? {
                return Ok(Some(leases));
            }
        }
        Ok(None)
    }

    /// Returns a node name for each requested device.
    fn plan_nodes(&self) -> Option<Vec<String>> {
        let is_usable = |candidate: &&Candidate| !candidate.has_failed && candidate.conflict_count < MAX_CONFLICTS;
        let mut usable: Vec<_> = self.candidates.values().filter(is_usable).collect();
        usable.sort_by_key(|candidate| candidate.address_index);
        let servers = usable.iter().map(|&Candidate { address_index, client, .. }| {
            let uses_rdma = self.has_rdma && client.status.rdma;
            let distance = if self.is_local[*address_index] { 0 } else { 2 - u8::from(uses_rdma) };
            CandidateServer { distance, gpus: &client.status.gpus }
        });
        let (servers, pack) = (servers.collect::<Vec<_>>(), self.request.pack);
        let swappable_plan = self.request.is_swappable.then(|| plan_swappable_placement(&servers, &self.devices, pack));
        let plan = swappable_plan.flatten().or_else(|| plan_placement(&servers, &self.devices, pack))?;
        Some(plan.into_iter().map(|(server_index, _)| usable[server_index].client.status.node.clone()).collect())
    }

    /// Returns `None` if a server did not grant its part. That server's state is updated, so the next plan differs.
    fn execute_plan(&mut self, plan: &[String]) -> Result<Option<Vec<GrantedLease>>, Error> {
        let (mut leases, mut quota_error) = (Vec::new(), None);
        for (node, candidate) in self.candidates.iter_mut().filter(|(node, _)| plan.contains(node)) {
            let devices = self.request.devices.iter().zip(plan).filter(|&(_, planned_node)| planned_node == node);
            let devices = devices.map(|(device, _)| device.clone()).collect();
            match candidate.client.send_request(&Request::Acquire(LeaseRequest { devices, ..self.request.clone() })) {
                Ok(AcquireResponse::Granted(granted)) => {
                    let to_status = |lease| LeaseStatus { lease, needs_migration: false, process_count: 0 };
                    leases.extend(granted.into_iter().map(|lease| candidate.client.to_granted_lease(to_status(lease))));
                    continue;
                }
                Ok(AcquireResponse::Full(status)) => {
                    candidate.client.status = status;
                    candidate.conflict_count += 1;
                }
                Err(error @ Error::QuotaExceeded(_)) => quota_error = Some(error),
                Err(error) => {
                    candidate.has_failed = true;
                    self.failures.push(error);
                }
            }
            break;
        }
        leases.sort_by_key(|granted| granted.lease.ordinal);
        let groups = group_by_worker(leases.clone());
        if leases.len() == plan.len() && groups.is_ok() {
            return Ok(Some(leases));
        }
        self.roll_back(&leases);
        quota_error.map_or(groups.map(|_| None), Err)
    }

    /// Releases `leases`, which this attempt acquired. One that cannot be released expires after its TTL.
    pub fn roll_back(&mut self, leases: &[GrantedLease]) {
        let lease_ids = leases.iter().map(|granted| granted.lease.id.clone()).collect();
        let request = Request::Release { holder: self.request.holder.clone(), if_idle: Some(lease_ids) };
        for (node, candidate) in &mut self.candidates {
            if !leases.iter().any(|granted| granted.node == *node) {
                continue;
            }
            let is_deferred = |error: &Option<Error>| error.is_none();
            let release = || match candidate.client.query_leases(&request) {
                Ok(released) if released.is_empty() => Err(None),
                result => result.map_err(Some),
            };
            if let Err(Some(error)) = release.retry(ROLLBACK_BACKOFF).when(is_deferred).call() {
                candidate.has_failed = true;
                self.failures.push(error);
            }
        }
    }

    fn build_error(&mut self) -> Error {
        // A server that failed after it was chosen had capacity, so its error is the cause.
        let is_cause = |error: &Error| match error {
            Error::Server { cause: ConnectError::Refused(_), .. } => true,
            Error::Server { server, .. } => {
                self.candidates.values().any(|candidate| candidate.client.server == *server)
            }
            _ => false,
        };
        if let Some(index) = self.failures.iter().position(|error| self.candidates.is_empty() || is_cause(error)) {
            return self.failures.swap_remove(index);
        }
        let mut statuses: Vec<_> = self.iter_statuses().collect();
        statuses.sort_by_key(|status| Reverse(status.gpus.iter().map(Gpu::free_bytes).sum::<u64>()));
        let requested = format_counts(self.devices.iter().map(DeviceRequest::to_string));
        let free = format_server_lines(&statuses, &self.failures);
        let is_inventory_complete = self.failures.is_empty() && statuses.iter().all(|status| status.problem.is_none());
        let to_idle = |gpu| Gpu { leased: 0, unleased: 0, reserved: 0, unavailable_reason: None, ..gpu };
        if is_inventory_complete && !can_fit(statuses, &self.devices, to_idle) {
            return Error::ExceedsTotalCapacity { requested, free };
        }
        Error::InsufficientCapacity { requested, free }
    }
}

fn format_server_lines(statuses: &[&ServerStatus], failures: &[Error]) -> String {
    let lines = statuses.iter().map(|status| status.describe_free_capacity());
    let lines = lines.chain(failures.iter().map(Error::to_string));
    let mut lines: Vec<_> = lines.map(|line| format!("  {}", line.replace(char::is_control, " "))).collect();
    if lines.len() > MAX_ERROR_LINES {
        let omitted_count = lines.split_off(MAX_ERROR_LINES).len();
        lines.push(format!("  and {omitted_count} more servers, which `outboard gpu list` shows"));
    }
    lines.join("\n")
}
