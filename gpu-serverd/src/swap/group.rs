//! The state of one holder's swappable leases. They move together, because its ranks may wait for each other.
//!
//! Times are durations since an arbitrary epoch, and sizes are in bytes.

use std::time::Duration;

use outboard_protocol::lease::{SwapBlocker, SwapState, SwapStatus};
use outboard_protocol::swap::SwapCommand;

use super::capacity::ShareSize;
use crate::accounts::SwapReport;

/// Added to a lease's allowance, for the memory that the driver allocates without a request.
const HEADROOM_BYTES: u64 = 128 << 20;
/// The range of the time without work after which a group counts as idle.
const MIN_IDLE_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// A turn lasts this many times as long as the swap that began it.
const TURN_FACTOR: u32 = 20;
const MIN_TURN: Duration = Duration::from_secs(1);
const MAX_TURN: Duration = Duration::from_secs(60);
/// The first timeout of a pause. It doubles with each failure, for programs with long queues.
const MIN_PAUSE_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_PAUSE_TIMEOUT: Duration = Duration::from_secs(8);
const SWAP_OUT_TIMEOUT: Duration = Duration::from_secs(120);

/// One lease.
#[derive(Clone, Default)]
pub struct Member {
    pub lease_id: String,
    pub device: String,
    pub size: u64,
    /// The fixed memory that it is guaranteed, up to `size`.
    pub reserve: u64,
    pub report: SwapReport,
    pub allowed: u64,
    pub allowed_fixed: u64,
    pub is_fixed_request_denied: bool,
}

impl Member {
    pub fn to_share_size(&self) -> ShareSize {
        ShareSize { bytes: self.size, fixed_bytes: self.report.fixed.max(self.reserve) }
    }

    pub fn compute_resident(&self) -> u64 {
        self.report.total.saturating_sub(self.report.swapped).min(self.size)
    }

    /// The GPU memory that others cannot use.
    pub fn compute_charge(&self) -> u64 {
        self.allowed.max(self.compute_resident()).max(self.to_share_size().compute_swapped_size())
    }

    /// The memory without which its programs cannot continue.
    fn compute_demand(&self) -> u64 {
        let requested = if self.is_fixed_request_denied { 0 } else { self.report.requested };
        self.report.total.saturating_add(requested).min(self.size)
    }

    /// The allowance with which it runs when memory is scarce.
    pub fn compute_target(&self) -> u64 {
        self.compute_demand().saturating_add(HEADROOM_BYTES).min(self.size)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// Resident, or swapping in.
    #[default]
    Running,
    /// It was chosen because it `is_idle`, or else because its turn was over.
    Pausing {
        since: Duration,
        is_idle: bool,
    },
    SwappingOut {
        since: Duration,
        is_idle: bool,
    },
    Swapped,
}

#[derive(Clone, Default)]
pub struct Group {
    pub members: Vec<Member>,
    pub priority: u32,
    pub phase: Phase,
    pub is_suspended: bool,
    /// It is to be swapped in even though no call waits.
    pub is_resume_requested: bool,
    /// When it began to wait for memory.
    pub waiting_since: Option<Duration>,
    /// When memory was found for it.
    pub admitted_at: Option<Duration>,
    /// Its wait includes a swap, its own or another group's.
    pub earns_turn: bool,
    is_waking: bool,
    /// When the wait for the current turn began, and when that turn ends.
    turn_requested_at: Duration,
    turn_end: Duration,
    granted_at: Duration,
    /// How often in a row it was taken for idle, and had a call before it was swapped out.
    false_idle_count: u32,
    failure_count: u32,
    retry_at: Duration,
    status: SwapStatus,
}

impl Group {
    fn has_any(&self, predicate: impl Fn(&SwapReport) -> bool) -> bool {
        self.members.iter().any(|member| predicate(&member.report))
    }

    pub fn get_command(&self) -> SwapCommand {
        match self.phase {
            Phase::Running => SwapCommand::Run,
            Phase::Pausing { .. } => SwapCommand::Pause,
            Phase::SwappingOut { .. } | Phase::Swapped => SwapCommand::SwapOut,
        }
    }

    pub fn get_status(&self, member: &Member) -> SwapStatus {
        let state = match self.phase {
            Phase::Pausing { .. } | Phase::SwappingOut { .. } => SwapState::Evicting,
            Phase::Swapped if self.is_suspended => SwapState::Suspended,
            _ if self.waiting_since.is_some() || self.is_resume_requested => SwapState::Waiting,
            Phase::Swapped => SwapState::Swapped,
            Phase::Running => SwapState::Resident,
        };
        SwapStatus { state, swapped: member.report.swapped, ..self.status }
    }

    pub fn get_blocker(&self) -> Option<SwapBlocker> {
        self.status.blocker
    }

    pub fn set_suspended(&mut self, is_suspended: bool) {
        if std::mem::replace(&mut self.is_suspended, is_suspended) == is_suspended {
            return;
        }
        (self.failure_count, self.retry_at, self.is_resume_requested) = (0, Duration::ZERO, !is_suspended);
        if matches!(self.phase, Phase::Pausing { .. }) && !is_suspended {
            self.phase = Phase::Running;
        }
    }

    /// Takes the phase from the reports of workers that an earlier daemon started.
    pub fn restore_phase(&mut self) {
        if self.has_any(|report| report.swapped > 0) {
            self.phase = Phase::Swapped;
        }
        self.members.iter_mut().for_each(|member| {
            (member.allowed, member.allowed_fixed) = (member.compute_resident(), member.report.fixed.min(member.size))
        });
    }

    pub fn get_last_active(&self) -> Duration {
        self.members.iter().map(|member| member.report.last_active).fold(self.granted_at, Duration::max)
    }

    pub fn is_idle(&self, now: Duration) -> bool {
        let timeout = MIN_IDLE_TIMEOUT.saturating_mul(1 << self.false_idle_count.min(16)).min(MAX_IDLE_TIMEOUT);
        self.admitted_at.is_none()
            && !self.has_any(|report| report.is_waiting)
            && now.saturating_sub(self.get_last_active()) >= timeout
    }

    /// Whether it may be swapped out for a request that has waited since `waiting_since`. A turn does not delay a
    /// request that it has overtaken.
    pub fn is_evictable(&self, now: Duration, waiting_since: Duration) -> bool {
        let (requested_at, is_turn_over) = match self.waiting_since.filter(|_| self.admitted_at.is_some()) {
            Some(requested_at) => (requested_at, false),
            None => (self.turn_requested_at, now >= self.turn_end),
        };
        self.phase == Phase::Running
            && now >= self.retry_at
            && (self.is_idle(now) || is_turn_over || requested_at > waiting_since)
    }

    pub fn start_eviction(&mut self, now: Duration) {
        (self.phase, self.admitted_at) =
            (Phase::Pausing { since: now, is_idle: !self.is_suspended && self.is_idle(now) }, None);
    }

    fn get_pause_timeout(&self) -> Duration {
        MIN_PAUSE_TIMEOUT.saturating_mul(1 << self.failure_count.min(16)).min(MAX_PAUSE_TIMEOUT)
    }

    /// The group is left alone for as long as the attempt could take, so that it is paused for half of the time at most.
    fn cancel_eviction(&mut self, now: Duration, blocker: Option<SwapBlocker>) {
        (self.phase, self.retry_at) = (Phase::Running, now + self.get_pause_timeout());
        self.failure_count = self.failure_count.saturating_add(1);
        self.status.blocker = blocker.or(Some(SwapBlocker::Timeout));
    }

    /// Applies the members' reports.
    pub fn advance_phase(&mut self, now: Duration) {
        let blocker = self.members.iter().find_map(|member| member.report.blocker);
        let has_failed = matches!(blocker, Some(SwapBlocker::HostMemory | SwapBlocker::Driver));
        let (is_paused, has_call) =
            (!self.has_any(|report| report.is_running), self.has_any(|report| report.is_waiting));
        let has_movable = self.has_any(|report| report.total.saturating_sub(report.swapped) > report.fixed);
        match self.phase {
            Phase::Running if self.is_suspended && now >= self.retry_at => self.start_eviction(now),
            Phase::Pausing { is_idle: true, .. } if has_call => (self.phase, self.granted_at) = (Phase::Running, now),
            Phase::Pausing { is_idle, .. } if is_paused => self.phase = Phase::SwappingOut { since: now, is_idle },
            Phase::Pausing { since, .. } if has_failed || now > since + self.get_pause_timeout() => {
                self.cancel_eviction(now, blocker)
            }
            Phase::SwappingOut { is_idle, .. } if is_paused && !has_movable => {
                if is_idle {
                    self.false_idle_count = if has_call { self.false_idle_count.saturating_add(1) } else { 0 };
                }
                (self.phase, self.failure_count, self.status.blocker) = (Phase::Swapped, 0, None);
            }
            Phase::SwappingOut { since, .. }
                if has_failed || now > since + SWAP_OUT_TIMEOUT || (!is_paused && now > since + MAX_PAUSE_TIMEOUT) =>
            {
                self.cancel_eviction(now, blocker);
            }
            Phase::Swapped if !self.is_suspended && !self.has_any(|report| report.total > 0) => {
                self.phase = Phase::Running
            }
            _ => {}
        }
        self.update_wait(now);
    }

    fn update_wait(&mut self, now: Duration) {
        let lacks_memory = |member: &Member| member.report.swapped > 0 || member.compute_demand() > member.allowed;
        let must_wait = match self.phase {
            Phase::Running => {
                self.members.iter().any(lacks_memory) || (self.is_waking && self.has_any(|report| report.is_paused))
            }
            _ => {
                !self.is_suspended
                    && (self.is_resume_requested || self.has_any(|report| report.is_waiting || report.requested > 0))
            }
        };
        if must_wait {
            self.waiting_since.get_or_insert(now);
            self.is_waking |= self.phase == Phase::Swapped;
            return;
        }
        let (waiting_since, admitted_at) = (self.waiting_since.take(), self.admitted_at.take());
        let (earns_turn, is_waking) = (std::mem::take(&mut self.earns_turn), std::mem::take(&mut self.is_waking));
        self.is_resume_requested = false;
        let Some((waiting_since, admitted_at)) = waiting_since.zip(admitted_at) else { return };
        self.granted_at = now;
        if earns_turn || is_waking {
            self.turn_requested_at = waiting_since;
            self.turn_end = now + (TURN_FACTOR * (now - admitted_at)).clamp(MIN_TURN, MAX_TURN);
        }
        if is_waking {
            let millis = (now - waiting_since).as_millis().try_into().unwrap_or(u32::MAX);
            self.status.wake_count = self.status.wake_count.wrapping_add(1);
            (self.status.last_wake_millis, self.status.wake_millis) =
                (millis, self.status.wake_millis + u64::from(millis));
        }
    }
}
