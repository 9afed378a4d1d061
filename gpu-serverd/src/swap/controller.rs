//! The thread that applies the swap policy to all devices, through the leases' swap pages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_protocol::accounting::get_monotonic_microseconds;
use outboard_protocol::lease::{Lease, SwapBlocker, SwapStatus};
use parking_lot::Mutex;

use super::group::{Group, Member, Phase};
use super::planner::{Capacities, advance_plan, compute_free, is_oversubscribed};
use crate::accounts::{Account, SwapDirective};

const ACTIVE_INTERVAL: Duration = Duration::from_millis(1);
const IDLE_INTERVAL: Duration = Duration::from_millis(4);
/// How long a restarted daemon waits for its workers to report what they hold.
const REPORT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct SwappableLease {
    pub lease: Lease,
    /// Equal for the leases of one grant.
    pub granted_at_millis: u64,
    pub reserve_bytes: u64,
    pub is_suspended: bool,
    /// `None` until a program has used the lease.
    pub account: Option<Arc<Account>>,
}

#[derive(Default)]
struct State {
    groups: Vec<Group>,
    /// Keyed by lease ID.
    accounts: BTreeMap<String, Arc<Account>>,
    capacities: Capacities,
    /// When the running workers were adopted. No decision is made before that.
    started_at: Option<Instant>,
    has_reports: bool,
    has_thread: bool,
}

#[derive(Default)]
pub struct SwapController(Mutex<State>);

impl State {
    fn find_member(&self, lease_id: &str) -> Option<(&Group, &Member)> {
        self.groups
            .iter()
            .find_map(|group| Some((group, group.members.iter().find(|member| member.lease_id == lease_id)?)))
    }

    /// Returns the delay until the next step.
    fn run_step(&mut self) -> Duration {
        let mut is_complete = true;
        for member in self.groups.iter_mut().flat_map(|group| &mut group.members) {
            member.report =
                self.accounts.get(&member.lease_id).map(|account| account.read_swap_report()).unwrap_or_default();
            is_complete &= !member.report.is_incomplete;
        }
        if !self.has_reports {
            self.has_reports = self.started_at.is_some_and(|time| is_complete || time.elapsed() > REPORT_TIMEOUT);
            if !self.has_reports {
                return IDLE_INTERVAL;
            }
            self.groups.iter_mut().for_each(Group::restore_phase);
        }
        advance_plan(&mut self.groups, &self.capacities, Duration::from_micros(get_monotonic_microseconds()));
        let check_device = |device: &&String| is_oversubscribed(&self.groups, &self.capacities, device);
        let oversubscribed_devices: Vec<_> = self.capacities.keys().filter(check_device).collect();
        for group in &self.groups {
            for member in &group.members {
                let Some(account) = self.accounts.get(&member.lease_id) else { continue };
                account.write_swap_directive(SwapDirective {
                    command: group.get_command(),
                    allowed: member.allowed,
                    allowed_fixed: member.allowed_fixed,
                    denied_fixed: if member.is_fixed_request_denied { member.report.requested_fixed } else { 0 },
                    is_oversubscribed: oversubscribed_devices.contains(&&member.device),
                    device_capacity: self.capacities[&member.device],
                });
            }
        }
        let is_settled =
            |group: &Group| matches!(group.phase, Phase::Running | Phase::Swapped) && group.waiting_since.is_none();
        if self.groups.iter().all(is_settled) { IDLE_INTERVAL } else { ACTIVE_INTERVAL }
    }
}

impl SwapController {
    /// Must follow the adoption of running workers, and a call of [`Self::set_leases`] with their accounts.
    pub fn start(&self) {
        let mut state = self.0.lock();
        state.started_at.get_or_insert_with(Instant::now);
        state.has_reports |= state.groups.is_empty();
    }

    /// Replaces the swappable leases. `capacities` must include each of their devices.
    pub fn set_leases(self: &Arc<Self>, leases: Vec<SwappableLease>, capacities: Capacities) {
        let mut state = self.0.lock();
        let (mut groups, mut accounts) = (BTreeMap::new(), BTreeMap::new());
        for SwappableLease { lease, granted_at_millis, reserve_bytes, is_suspended, account } in leases {
            let (previous_group, previous_member) = state.find_member(&lease.id).unzip();
            let group = groups.entry((lease.tenant, lease.holder, granted_at_millis)).or_insert_with(|| {
                let mut group = previous_group.cloned().unwrap_or_default();
                group.members.clear();
                group.set_suspended(is_suspended);
                group
            });
            let create_member = || Member {
                lease_id: lease.id.clone(),
                device: lease.device,
                size: lease.memory,
                reserve: reserve_bytes.min(lease.memory),
                ..Member::default()
            };
            group.members.push(previous_member.cloned().unwrap_or_else(create_member));
            group.priority = group.priority.max(lease.priority);
            accounts.extend(account.map(|account| (lease.id, account)));
        }
        (state.groups, state.accounts, state.capacities) = (groups.into_values().collect(), accounts, capacities);
        if !state.groups.is_empty() && !std::mem::replace(&mut state.has_thread, true) {
            let controller = self.clone();
            std::thread::spawn(move || controller.run_until_unused());
        }
    }

    fn run_until_unused(&self) {
        loop {
            let mut state = self.0.lock();
            if state.groups.is_empty() {
                state.has_thread = false;
                return;
            }
            let delay = state.run_step();
            drop(state);
            std::thread::sleep(delay);
        }
    }

    /// Swaps the lease in, even if no call waits for it.
    pub fn request_resume(&self, lease_id: &str) {
        let has_lease = |group: &&mut Group| group.members.iter().any(|member| member.lease_id == lease_id);
        self.0.lock().groups.iter_mut().filter(has_lease).for_each(|group| group.is_resume_requested = true);
    }

    pub fn get_status(&self, lease_id: &str) -> Option<SwapStatus> {
        self.0.lock().find_member(lease_id).map(|(group, member)| group.get_status(member))
    }

    /// Returns the memory that each lease cannot swap out, by lease ID.
    pub fn list_fixed_bytes(&self) -> BTreeMap<String, u64> {
        let state = self.0.lock();
        let members = state.groups.iter().flat_map(|group| &group.members);
        members.map(|member| (member.lease_id.clone(), member.report.fixed)).collect()
    }

    /// Fails while swappable leases hold more of `device` than they may, with a reason why one cannot be swapped out.
    pub fn check_capacity(&self, device: &str) -> Result<(), Option<SwapBlocker>> {
        let state = self.0.lock();
        let get_charge =
            |_: &Group, member: &Member| if state.has_reports { member.compute_charge() } else { member.size };
        if compute_free(&state.groups, &state.capacities, get_charge).get(device).is_none_or(|&bytes| bytes >= 0) {
            return Ok(());
        }
        let mut groups = state.groups.iter().filter(|group| group.members.iter().any(|member| member.device == device));
        Err(groups.find_map(Group::get_blocker))
    }
}
