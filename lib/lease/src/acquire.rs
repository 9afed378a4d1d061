//! Acquires leases, and retries while the failure is transient.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use outboard_link::ConnectError;
use outboard_protocol::lease::{DeviceRequest, Gpu, Holder, LeaseRequest};
use outboard_types::limits::MAX_PARTIAL_DEVICES;

use crate::acquire_attempt::{AcquireAttempt, SLOW_SERVER_TIMEOUT};
use crate::error::Error;
use crate::placement::can_fit;
use crate::query_result::GrantedLease;
use crate::queue::QueueEntries;
use crate::servers::Servers;

/// The jitter adds up to 100% to each delay.
const RETRY_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(30))
    .with_max_delay(Duration::from_millis(700))
    .with_jitter()
    .without_max_times();
/// How many times a request may collide with another one for the same holder name.
const MAX_HOLDER_CONFLICTS: u32 = 8;
/// The minimum wait timeout while a server's driver is initializing.
const DRIVER_START_TIMEOUT: Duration = Duration::from_secs(60);
/// How often a queued request queries all servers, to notice drains, faults and servers that have no queue.
const FULL_ATTEMPT_INTERVAL: Duration = Duration::from_secs(10);

/// Why a request has not been granted yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WaitReason {
    /// `position` starts at 1.
    Queued {
        position: u32,
    },
    /// The request needs devices that are drained, faulty, unreachable or leased to VMs, so it is not queued.
    Unavailable,
    Error(String),
}

#[derive(Clone, Debug)]
pub struct AcquireOptions {
    pub holder: Holder,
    /// Indexed by ordinal.
    pub devices: Vec<DeviceRequest>,
    /// The ordinals to lease, if the holder has the others already.
    pub only_ordinals: Option<Vec<u32>>,
    pub weight: u32,
    pub priority: u32,
    /// Permits the server to move the shares to host memory.
    pub is_swappable: bool,
    /// The time from a renewal to expiry.
    pub ttl: Duration,
    /// How long to wait for capacity.
    pub wait_timeout: Duration,
    /// Place shares on one GPU if they fit, instead of spreading them.
    pub pack: bool,
    /// Assume that the holder has no leases on servers that do not respond. That is safe for the only user of a name, such
    /// as a VM's host.
    pub skip_unreachable: bool,
    /// Called whenever the reason for waiting changes.
    pub on_wait: fn(&WaitReason),
}

impl AcquireOptions {
    /// Longer than the reconnection timeout of a link.
    pub const DEFAULT_TTL: Duration = Duration::from_secs(45);

    pub fn new(holder: Holder, devices: Vec<DeviceRequest>) -> Self {
        let (ttl, wait_timeout) = (Self::DEFAULT_TTL, Duration::ZERO);
        Self {
            holder,
            devices,
            only_ordinals: None,
            weight: 1,
            priority: 0,
            is_swappable: false,
            ttl,
            wait_timeout,
            pack: false,
            skip_unreachable: false,
            on_wait: |_| {},
        }
    }

    fn build_request(&self) -> Result<LeaseRequest, Error> {
        let is_selected = |ordinal: &u32| self.only_ordinals.as_ref().is_none_or(|ordinals| ordinals.contains(ordinal));
        let ttl_seconds = self.ttl.as_secs().try_into().unwrap_or(u32::MAX);
        let mut request = LeaseRequest {
            weight: self.weight,
            priority: self.priority,
            is_swappable: self.is_swappable,
            pack: self.pack,
            ..LeaseRequest::new(self.holder.clone(), self.devices.clone(), ttl_seconds)
        };
        request.devices.retain(|(ordinal, _)| is_selected(ordinal));
        request.validate()?;
        let partial_count = self.devices.iter().filter(|&device| *device != DeviceRequest::Whole).count();
        if partial_count > MAX_PARTIAL_DEVICES { Err(Error::TooManyWorkers(partial_count)) } else { Ok(request) }
    }
}

impl Servers {
    /// Leases all requested devices or none, and returns the leases sorted by ordinal.
    pub fn acquire(&self, options: &AcquireOptions) -> Result<Vec<GrantedLease>, Error> {
        let mut acquirer = Acquirer {
            servers: self,
            options,
            request: options.build_request()?,
            start: Instant::now(),
            min_timeout: Duration::ZERO,
            queue: None,
            last_reason: None,
        };
        acquirer.run()
    }
}

struct Acquirer<'a> {
    servers: &'a Servers,
    options: &'a AcquireOptions,
    /// It gets its ticket when it first has to wait.
    request: LeaseRequest,
    start: Instant,
    min_timeout: Duration,
    queue: Option<QueueEntries>,
    last_reason: Option<WaitReason>,
}

impl Acquirer<'_> {
    fn run(&mut self) -> Result<Vec<GrantedLease>, Error> {
        if let Err(error @ Error::HolderExists(_)) = self.check_holder(&[], Some(self.start + SLOW_SERVER_TIMEOUT)) {
            return Err(error);
        }
        // A failed attempt queries every server, so the delay grows with the size of the cluster.
        let delay_factor = 1 + u32::try_from(self.servers.addresses.len() / 16).unwrap_or(0);
        let (mut delays, mut conflict_count) = (RETRY_BACKOFF.build(), 0);
        loop {
            let result = self.run_attempt(false).or_else(|error| self.wait_in_queue(error));
            let delay = delays.next().unwrap_or_default() * delay_factor;
            match result {
                // If both of two concurrent requests rolled back, the one that retries first succeeds.
                Err(error @ Error::HolderExists(_)) => {
                    (self.queue, conflict_count) = (None, conflict_count + 1);
                    std::thread::sleep(delay);
                    if conflict_count == MAX_HOLDER_CONFLICTS || self.check_holder(&[], None).is_err() {
                        return Err(error);
                    }
                }
                Err(error) if is_transient(&error) && !self.get_remaining_time().is_zero() => {
                    if self.queue.is_none() {
                        let first_line = error.to_string().lines().next().unwrap_or_default().to_owned();
                        self.report_reason(match error {
                            Error::InsufficientCapacity { .. } | Error::Server { .. } => WaitReason::Unavailable,
                            _ => WaitReason::Error(first_line),
                        });
                        std::thread::sleep(self.get_remaining_time().min(delay));
                    }
                }
                result => return result,
            }
        }
    }

    fn get_remaining_time(&self) -> Duration {
        self.options.wait_timeout.max(self.min_timeout).saturating_sub(self.start.elapsed())
    }

    fn report_reason(&mut self, reason: WaitReason) {
        if self.last_reason.replace(reason.clone()).as_ref() != Some(&reason) {
            (self.options.on_wait)(&reason);
        }
    }

    fn check_holder(&self, own_leases: &[GrantedLease], deadline: Option<Instant>) -> Result<(), Error> {
        let AcquireOptions { holder, only_ordinals, skip_unreachable, .. } = self.options;
        // A single server rejects a duplicate holder by itself.
        let is_verified = !own_leases.is_empty() && self.servers.addresses.len() == 1;
        if holder.is_generated() || only_ordinals.is_some() || is_verified {
            return Ok(());
        }
        match self.servers.check_holder(holder, own_leases, deadline) {
            Err(Error::HolderUnverified { .. }) if *skip_unreachable => Ok(()),
            result => result,
        }
    }

    /// Makes one attempt, with the queue's statuses if `uses_queue` is set. Joins or leaves the queue as the result requires.
    fn run_attempt(&mut self, uses_queue: bool) -> Result<Vec<GrantedLease>, Error> {
        let request = self.request.clone();
        let mut attempt = AcquireAttempt::new(self.servers, &request);
        let result = match self.queue.as_ref().filter(|_| uses_queue) {
            Some(queue) => attempt.run_with_statuses(&queue.statuses),
            None => attempt.run(),
        };
        let result = result.and_then(|leases| {
            self.check_holder(&leases, None).inspect_err(|_| attempt.roll_back(&leases)).map(|()| leases)
        });
        let is_starting = attempt.iter_statuses().any(|status| status.starting);
        self.min_timeout = if is_starting { DRIVER_START_TIMEOUT } else { Duration::ZERO };
        if result.is_err() && !self.options.wait_timeout.is_zero() {
            self.request.ticket = self.request.ticket.or_else(|| attempt.create_ticket());
        }
        match &result {
            Err(Error::InsufficientCapacity { .. } | Error::ExceedsTotalCapacity { .. }) if uses_queue => {}
            // A request that releases alone cannot satisfy must not hold back the others.
            Err(Error::InsufficientCapacity { .. })
                if self.request.ticket.is_some()
                    && can_fit(attempt.iter_statuses(), &self.list_devices(), remove_jobs) =>
            {
                self.queue.get_or_insert_with(|| QueueEntries::join(self.servers, &self.request));
            }
            // The server may be restarting.
            Err(Error::Server { cause: ConnectError::Unreachable(_), .. }) => {}
            _ => self.queue = None,
        }
        result
    }

    fn list_devices(&self) -> Vec<DeviceRequest> {
        self.request.devices.iter().map(|(_, device)| device.clone()).collect()
    }

    /// Makes an attempt whenever the request fits. Returns `error` if it is not queued, or is due for a full attempt.
    fn wait_in_queue(&mut self, error: Error) -> Result<Vec<GrantedLease>, Error> {
        let (start, devices) = (Instant::now(), self.list_devices());
        loop {
            let timeout = self.get_remaining_time().min(FULL_ATTEMPT_INTERVAL.saturating_sub(start.elapsed()));
            let Some(queue) = self.queue.as_mut().filter(|_| !timeout.is_zero()) else { return Err(error) };
            queue.receive_updates(timeout)?;
            // Servers that disagree on the order could each hold back a part of what two requests need.
            if queue.list_statuses_in_ticket_order().is_some_and(|statuses| !can_fit(statuses, &devices, remove_jobs)) {
                (self.queue, self.request.ticket) = (None, None);
                return self.run_attempt(false);
            }
            let fits = |adjust| can_fit(queue.statuses.values(), &devices, adjust);
            if fits(|gpu| gpu) || (self.request.is_swappable && fits(|gpu| gpu.to_swappable(u64::MAX))) {
                match self.run_attempt(true) {
                    Err(Error::InsufficientCapacity { .. } | Error::ExceedsTotalCapacity { .. }) => {}
                    result => return result,
                }
            } else if let Some(position) = queue.get_position() {
                self.report_reason(WaitReason::Queued { position });
            }
        }
    }
}

/// Returns `gpu` as it will be when all leases except those of VMs have ended.
fn remove_jobs(gpu: Gpu) -> Gpu {
    Gpu { leased: gpu.vm_leased, unleased: 0, reserved: 0, ..gpu }
}

/// An unreachable server may be restarting.
fn is_transient(error: &Error) -> bool {
    use ConnectError::{Link, Timeout, Unreachable};
    match error {
        Error::HolderUnverified { cause, .. } => is_transient(cause),
        Error::InsufficientCapacity { .. } | Error::QuotaExceeded(_) => true,
        other => matches!(other, Error::Server { cause: Unreachable(_) | Timeout | Link(_), .. }),
    }
}
