//! The requests that wait for capacity, and the memory that is held back for them.
//!
//! Each request, in ticket order, reserves the devices on which it is closest to fitting. Later requests get only what
//! remains, so a reserved device only becomes emptier, and no request starves.

use std::cmp::Reverse;

use outboard_protocol::lease::{DeviceRequest, Gpu, Lease, LeaseRequest, Ticket};
use serde::{Deserialize, Serialize};

/// It leaves most of a tenant's connections for renewals and programs.
const MAX_WAITERS_PER_TENANT: usize = 256;
/// The time that a client has to deliver a new ticket. A forged one advances a request by no more than this.
const MAX_TICKET_AGE_MICROS: u64 = 5_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiter {
    ticket: Ticket,
    /// It orders the queue, and is later than `ticket` if that was too old.
    pub rank: Ticket,
    pub tenant: String,
    pub holder: String,
    /// Pairs of ordinal and device. The largest device comes first.
    pub devices: Vec<(u32, DeviceRequest)>,
    /// A client that reconnects has two connections until the server notices that the first one is closed. After a
    /// restart of the daemon it has none, and reserves nothing.
    #[serde(skip)]
    connection_count: usize,
}

impl Waiter {
    pub fn is_ticket_stale(&self) -> bool {
        self.rank != self.ticket
    }

    /// A ticket is valid only for the holder and the devices that have waited with it.
    fn covers_request(&self, request: &LeaseRequest, tenant: &str) -> bool {
        request.ticket == Some(self.ticket)
            && (self.tenant == tenant && self.holder == request.holder.name)
            && request.devices.iter().all(|device| self.devices.contains(device))
    }
}

/// Sorted by rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitQueue(Vec<Waiter>);

impl WaitQueue {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter_connected(&self) -> impl Iterator<Item = &Waiter> {
        self.0.iter().filter(|waiter| waiter.connection_count > 0)
    }

    pub fn find_waiter(&self, ticket: Ticket) -> Option<&Waiter> {
        self.0.iter().find(|waiter| waiter.ticket == ticket)
    }

    /// Returns the ticket of `request`, if it is valid.
    pub fn verify_ticket(&self, request: &LeaseRequest, tenant: &str) -> Option<Ticket> {
        request.ticket.filter(|_| self.0.iter().any(|waiter| waiter.covers_request(request, tenant)))
    }

    /// Adds a connection to the entry of `request`, and returns its ticket. `unix_micros` is the current time.
    pub fn add_connection(&mut self, request: &LeaseRequest, tenant: &str, unix_micros: u64) -> Result<Ticket, String> {
        let ticket = request.ticket.ok_or("a queued request needs a ticket")?;
        if let Some(waiter) = self.0.iter_mut().find(|waiter| waiter.ticket == ticket) {
            let is_valid = waiter.covers_request(request, tenant);
            waiter.connection_count += usize::from(is_valid);
            return if is_valid { Ok(ticket) } else { Err("the ticket belongs to another request".into()) };
        }
        if self.iter_connected().filter(|waiter| waiter.tenant == tenant).count() >= MAX_WAITERS_PER_TENANT {
            return Err(format!("{tenant} has {MAX_WAITERS_PER_TENANT} queued requests, which is the limit"));
        }
        let mut devices = request.devices.clone();
        devices.sort_by_key(|(_, device)| {
            if let DeviceRequest::Share { memory } = *device { Reverse(memory) } else { Reverse(u64::MAX) }
        });
        let is_stale = ticket.unix_micros.saturating_add(MAX_TICKET_AGE_MICROS) < unix_micros;
        let rank = if is_stale { Ticket { unix_micros, ..ticket } } else { ticket };
        let (tenant, holder) = (tenant.into(), request.holder.name.clone());
        let index = self.0.partition_point(|waiter| waiter.rank <= rank);
        self.0.insert(index, Waiter { ticket, rank, tenant, holder, devices, connection_count: 1 });
        Ok(ticket)
    }

    pub fn remove_connection(&mut self, ticket: Ticket) {
        self.0.retain_mut(|waiter| {
            waiter.connection_count = waiter.connection_count.saturating_sub((waiter.ticket == ticket).into());
            waiter.ticket != ticket || waiter.connection_count > 0
        });
    }

    /// Removes the entries that were restored from the lease file, and whose clients have not reconnected.
    pub fn remove_disconnected(&mut self) {
        self.0.retain(|waiter| waiter.connection_count > 0);
    }

    /// Returns whether `holder` had an entry.
    pub fn remove_holder(&mut self, tenant: &str, holder: &str) -> bool {
        self.0.extract_if(.., |waiter| waiter.tenant == tenant && waiter.holder == holder).count() > 0
    }

    /// Must be called when a program starts under `lease`, so that a ticket serves only once. Until then the client may
    /// roll the grant back, and keep its position.
    pub fn remove_served(&mut self, lease: &Lease) {
        self.0.retain(|Waiter { tenant, holder, devices, .. }| {
            (tenant, holder) != (&lease.tenant, &lease.holder)
                || devices.iter().all(|&(ordinal, _)| ordinal != lease.ordinal)
        });
    }

    /// Sets `reserved` in `gpus` for the entries before `ticket`, or for all entries. Returns the number of those entries.
    pub fn apply_reservations(&self, gpus: &mut [Gpu], ticket: Option<Ticket>) -> usize {
        gpus.iter_mut().for_each(|gpu| gpu.reserved = 0);
        let earlier: Vec<_> = self.iter_connected().take_while(|waiter| Some(waiter.ticket) != ticket).collect();
        earlier.iter().flat_map(|waiter| &waiter.devices).for_each(|(_, device)| reserve_device(gpus, device));
        earlier.len()
    }
}

fn reserve_device(gpus: &mut [Gpu], device: &DeviceRequest) {
    let get_size = |gpu: &Gpu| device.resolve_on(gpu).1;
    let can_become_free = |gpu: &&mut Gpu| {
        let is_usable = gpu.unavailable_reason.is_none() && device.accepts(gpu);
        is_usable && gpu.vm_leased + gpu.reserved + get_size(gpu) <= gpu.memory
    };
    let get_cost = |gpu: &&mut Gpu| {
        let missing_bytes = (gpu.leased + gpu.unleased + gpu.reserved + get_size(gpu)).saturating_sub(gpu.memory);
        (missing_bytes, gpu.free_bytes())
    };
    if let Some(gpu) = gpus.iter_mut().filter(can_become_free).min_by_key(get_cost) {
        gpu.reserved += get_size(gpu);
    }
}

#[cfg(test)]
mod tests {
    use DeviceRequest::{Share, Whole};
    use outboard_protocol::lease::Holder;

    use super::*;

    const SECOND_MICROS: u64 = 1_000_000;

    fn create_request(holder: &str, devices: &[DeviceRequest], unix_micros: u64) -> LeaseRequest {
        let request = LeaseRequest::new(Holder::from_name(holder).unwrap(), devices.to_vec(), 10);
        LeaseRequest { ticket: Some(Ticket { unix_micros, random_id: 0 }), ..request }
    }

    /// Queues a request for one GPU.
    fn add_waiter(queue: &mut WaitQueue, holder: &str, ticket_seconds: u64, arrival_seconds: u64) -> Ticket {
        let request = create_request(holder, &[Whole], ticket_seconds * SECOND_MICROS);
        queue.add_connection(&request, "t", arrival_seconds * SECOND_MICROS).unwrap()
    }

    fn list_holders(queue: &WaitQueue) -> Vec<&str> {
        queue.iter_connected().map(|waiter| waiter.holder.as_str()).collect()
    }

    fn create_gpus(leased_bytes: &[u64]) -> Vec<Gpu> {
        leased_bytes.iter().map(|&leased| Gpu { memory: 80, leased, ..Gpu::default() }).collect()
    }

    /// Returns the free bytes of each GPU behind `waiters`.
    fn list_free_bytes(mut gpus: Vec<Gpu>, waiters: &[&[DeviceRequest]]) -> Vec<u64> {
        let mut queue = WaitQueue::default();
        for (time, devices) in (0..).zip(waiters) {
            queue.add_connection(&create_request("job", devices, time), "t", 0).unwrap();
        }
        assert_eq!(queue.apply_reservations(&mut gpus, None), waiters.len());
        gpus.iter().map(Gpu::free_bytes).collect()
    }

    #[test]
    fn waiter_reserves_emptiest_gpus() {
        assert_eq!(list_free_bytes(create_gpus(&[60, 0, 10, 80]), &[&[Whole, Whole]]), [20, 0, 0, 0]);
    }

    #[test]
    fn share_reserves_only_its_size() {
        assert_eq!(list_free_bytes(create_gpus(&[0, 70]), &[&[Share { memory: 50 }, Share { memory: 50 }]]), [30, 0]);
    }

    #[test]
    fn unusable_gpus_are_not_reserved() {
        let mut gpus = create_gpus(&[10, 0, 60]);
        (gpus[0].vm_leased, gpus[1].mig) = (10, Some("7g.80gb".into()));
        assert_eq!(list_free_bytes(gpus, &[&[Whole], &[Whole]]), [70, 80, 0]);
    }

    #[test]
    fn only_earlier_tickets_reserve() {
        let (mut queue, mut gpus) = (WaitQueue::default(), create_gpus(&[0]));
        let tickets = [2, 1].map(|seconds| add_waiter(&mut queue, "job", seconds, 2));
        let get_view = |ticket| (queue.apply_reservations(&mut gpus, Some(ticket)), gpus[0].free_bytes());
        assert_eq!(tickets.map(get_view), [(1, 0), (0, 80)]);
    }

    #[test]
    fn backdated_ticket_ranks_by_arrival() {
        let mut queue = WaitQueue::default();
        let tickets =
            [("honest", 100), ("forged", 1)].map(|(holder, seconds)| add_waiter(&mut queue, holder, seconds, 101));
        assert_eq!(list_holders(&queue), ["honest", "forged"]);
        assert_eq!(tickets.map(|ticket| queue.find_waiter(ticket).unwrap().is_ticket_stale()), [false, true]);
    }

    #[test]
    fn old_ticket_is_valid_after_restart() {
        let mut queue = WaitQueue::default();
        add_waiter(&mut queue, "first", 1, 1);
        let mut restored: WaitQueue = serde_json::from_value(serde_json::to_value(&queue).unwrap()).unwrap();
        assert_eq!(list_holders(&restored), [""; 0]);
        add_waiter(&mut restored, "second", 100, 100);
        add_waiter(&mut restored, "first", 1, 101);
        assert_eq!(list_holders(&restored), ["first", "second"]);
    }

    #[test]
    fn ticket_covers_only_its_request() {
        let mut queue = WaitQueue::default();
        add_waiter(&mut queue, "job", 0, 0);
        let is_valid = |(tenant, holder, gpu_count)| {
            queue.verify_ticket(&create_request(holder, &vec![Whole; gpu_count], 0), tenant).is_some()
        };
        let requests = [("t", "job", 1), ("u", "job", 1), ("t", "other", 1), ("t", "job", 2)];
        assert_eq!(requests.map(is_valid), [true, false, false, false]);
    }

    #[test]
    fn entries_are_limited_per_tenant() {
        let mut queue = WaitQueue::default();
        let mut is_added =
            |tenant, time| queue.add_connection(&create_request("job", &[Whole], time), tenant, 0).is_ok();
        assert_eq!((0..300).filter(|&time| is_added("t", time)).count(), MAX_WAITERS_PER_TENANT);
        assert_eq!([0, 300].map(|time| is_added("u", time)), [false, true]);
    }
}
