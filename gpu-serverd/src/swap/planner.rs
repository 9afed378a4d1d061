//! The swap policy, as a pure function: which groups are evicted, and how much GPU memory each lease may hold.
//!
//! Waiting groups are served in order. Each evicts others only if that frees enough, and receives memory as it becomes
//! free, so that one group's swap-in overlaps another's swap-out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::capacity::{DeviceDemand, ShareSize};
use super::group::{Group, Member, Phase};

/// An allowance of fixed memory grows in steps, so that most small allocations need no request.
const FIXED_STEP_BYTES: u64 = 64 << 20;

/// The bytes that swappable leases may use, by device UUID.
pub type Capacities = BTreeMap<String, u64>;
/// Signed bytes, by device UUID.
type Balances<'a> = BTreeMap<&'a str, i128>;

/// `get_size` gives each member's size.
fn compute_demand(groups: &[Group], device: &str, get_size: impl Fn(&Member) -> ShareSize) -> DeviceDemand {
    let mut demand = DeviceDemand::default();
    for group in groups {
        demand.add_holder(group.members.iter().filter(|member| member.device == device).map(&get_size));
    }
    demand
}

pub fn is_oversubscribed(groups: &[Group], capacities: &Capacities, device: &str) -> bool {
    compute_demand(groups, device, Member::to_share_size).total_bytes > capacities[device]
}

/// Returns each device's capacity minus the `get_charge` of its members.
pub fn compute_free<'a>(
    groups: &[Group],
    capacities: &'a Capacities,
    get_charge: impl Fn(&Group, &Member) -> u64,
) -> Balances<'a> {
    let mut free: Balances = capacities.iter().map(|(device, &bytes)| (device.as_str(), bytes.into())).collect();
    for group in groups {
        group.members.iter().for_each(|member| add_bytes(&mut free, member, -i128::from(get_charge(group, member))));
    }
    free
}

fn add_bytes(balances: &mut Balances, member: &Member, bytes: i128) {
    *balances.get_mut(member.device.as_str()).expect("every device has a capacity") += bytes;
}

/// Returns the charge that `member` will have when its group's eviction, if any, is complete.
fn compute_final_charge(group: &Group, member: &Member) -> u64 {
    if group.phase == Phase::Running { member.compute_charge() } else { member.to_share_size().compute_swapped_size() }
}

fn compute_evictable(member: &Member) -> i128 {
    (member.compute_charge() - member.to_share_size().compute_swapped_size()).into()
}

pub fn advance_plan(groups: &mut [Group], capacities: &Capacities, now: Duration) {
    capacities.keys().for_each(|device| update_fixed_allowances(groups, capacities, device));
    groups.iter_mut().for_each(|group| group.advance_phase(now));
    // A worker may have just used an allowance that is lowered below, so the difference is free only in the next step.
    let mut free = compute_free(groups, capacities, |_, member| member.compute_charge());
    let waiting_members = groups.iter().filter(|group| group.waiting_since.is_some()).flat_map(|group| &group.members);
    let mut scarce_devices: BTreeSet<_> = waiting_members.map(|member| member.device.clone()).collect();
    scarce_devices.extend(free.iter().filter(|&(_, &bytes)| bytes < 0).map(|(&device, _)| device.to_owned()));
    for group in &mut *groups {
        for member in &mut group.members {
            member.allowed = member.allowed.min(match group.phase {
                Phase::SwappingOut { .. } | Phase::Swapped => member.compute_resident(),
                _ if scarce_devices.contains(&member.device) => member.compute_target(),
                _ => u64::MAX,
            });
        }
    }
    serve_waiters(groups, capacities, &mut free, now);
    // The remainder goes to the groups that are most likely to allocate, and saves them a request.
    let mut running: Vec<_> = groups.iter_mut().filter(|group| group.phase == Phase::Running).collect();
    running.sort_by_key(|group| std::cmp::Reverse(group.get_last_active()));
    for member in running.into_iter().flat_map(|group| &mut group.members) {
        if !scarce_devices.contains(&member.device) {
            raise_allowance(member, member.size, &mut free);
        }
    }
}

/// Grants fixed memory only if every holder can still reach its full size.
fn update_fixed_allowances(groups: &mut [Group], capacities: &Capacities, device: &str) {
    let is_limited = is_oversubscribed(groups, capacities, device);
    let get_size =
        |member: &Member| ShareSize { bytes: member.size, fixed_bytes: member.allowed_fixed.max(member.report.fixed) };
    let get_needed = |member: &Member| {
        member.report.fixed.saturating_add(member.report.requested_fixed).clamp(member.reserve, member.size)
    };
    let get_goal = |member: &Member| match get_needed(member) {
        _ if !is_limited => member.size,
        bytes if bytes == member.reserve => bytes,
        bytes => bytes.next_multiple_of(FIXED_STEP_BYTES).min(member.size),
    };
    let mut growing = Vec::new();
    for (group_index, group) in groups.iter_mut().enumerate() {
        for (index, member) in group.members.iter_mut().enumerate().filter(|(_, member)| member.device == device) {
            member.allowed_fixed = member.allowed_fixed.clamp(member.reserve, get_goal(member));
            member.is_fixed_request_denied = false;
            growing.extend((member.allowed_fixed < get_goal(member)).then_some((group_index, index)));
        }
    }
    for (group_index, index) in growing {
        let member = &groups[group_index].members[index];
        let (previous, needed) = (member.allowed_fixed, get_needed(member));
        let granted = [get_goal(member), needed].into_iter().find(|&bytes| {
            groups[group_index].members[index].allowed_fixed = bytes;
            compute_demand(groups, device, get_size).compute_required_bytes() <= capacities[device]
        });
        let member = &mut groups[group_index].members[index];
        member.allowed_fixed = granted.unwrap_or(previous);
        member.is_fixed_request_denied = member.allowed_fixed < needed && member.report.requested_fixed > 0;
    }
}

/// Raises the allowance of `member` towards `target`, as far as `free` permits.
fn raise_allowance(member: &mut Member, target: u64, free: &mut Balances) {
    let charge = member.compute_charge();
    let available = u64::try_from(free[member.device.as_str()]).unwrap_or(0);
    // What a lease holds without an allowance is not legitimized while the device is overfull.
    let base = if free[member.device.as_str()] < 0 { member.allowed } else { charge };
    member.allowed = member.allowed.max(target.min(base.saturating_add(available)));
    add_bytes(free, member, -i128::from(member.compute_charge() - charge));
}

fn serve_waiters(groups: &mut [Group], capacities: &Capacities, free: &mut Balances, now: Duration) {
    let mut final_free = compute_free(groups, capacities, compute_final_charge);
    // An ordinary lease has taken memory that swappable ones occupy.
    for device in capacities.keys().filter(|device| final_free[device.as_str()] < 0).collect::<Vec<_>>() {
        let victims =
            select_victims(groups, &BTreeSet::new(), &mut final_free, &[device.clone()].into(), now, Duration::ZERO);
        victims.into_iter().for_each(|index| groups[index].start_eviction(now));
    }
    let mut waiters: Vec<_> =
        (0..groups.len()).filter_map(|index| Some((groups[index].waiting_since?, index))).collect();
    waiters.sort();
    let mut protected = BTreeSet::new();
    for (waiting_since, index) in waiters {
        let waiter = &groups[index];
        if !matches!(waiter.phase, Phase::Running | Phase::Swapped) {
            continue;
        }
        let (mut balances, devices) =
            (final_free.clone(), waiter.members.iter().map(|member| member.device.clone()).collect());
        for member in &waiter.members {
            add_bytes(
                &mut balances,
                member,
                -i128::from(member.compute_target().saturating_sub(compute_final_charge(waiter, member))),
            );
        }
        protected.insert(index);
        let victims = select_victims(groups, &protected, &mut balances, &devices, now, waiting_since);
        let is_short = |member: &Member| devices.contains(&member.device) && balances[member.device.as_str()] < 0;
        let fits = !waiter.members.iter().any(is_short);
        // The driver's unrequested allocations can break the guarantee of `capacity` by a small amount.
        let mut other_members =
            (0..groups.len()).filter(|&other| other != index).flat_map(|other| &groups[other].members);
        let is_forced = !fits && !other_members.any(|member| is_short(member) && compute_evictable(member) > 0);
        if !fits && !is_forced {
            protected.remove(&index);
            groups[index].admitted_at = None;
            continue;
        }
        final_free = balances;
        victims.iter().for_each(|&victim| groups[victim].start_eviction(now));
        let is_pausing = |group: &Group| {
            matches!(group.phase, Phase::Pausing { .. })
                && group.members.iter().any(|member| devices.contains(&member.device))
        };
        let may_fail = groups.iter().any(is_pausing);
        let waiter = &mut groups[index];
        waiter.admitted_at.get_or_insert(now);
        waiter.earns_turn |= !victims.is_empty();
        for member in &mut waiter.members {
            raise_allowance(member, member.compute_target(), free);
            member.allowed = member.allowed.max(if is_forced { member.compute_target() } else { 0 });
        }
        if !may_fail || waiter.members.iter().all(|member| member.allowed >= member.compute_target()) {
            waiter.phase = Phase::Running;
        }
    }
}

/// Selects groups, the longest idle first, until the `balances` of `devices` are not negative or none is left. Adds their
/// memory to `balances`.
fn select_victims(
    groups: &[Group],
    protected: &BTreeSet<usize>,
    balances: &mut Balances,
    devices: &BTreeSet<String>,
    now: Duration,
    waiting_since: Duration,
) -> Vec<usize> {
    let mut candidates: Vec<_> = (0..groups.len())
        .filter(|index| !protected.contains(index) && groups[*index].is_evictable(now, waiting_since))
        .collect();
    candidates.sort_by_key(|&index| {
        let group = &groups[index];
        ((!group.is_idle(now)).then_some(group.priority), group.get_last_active())
    });
    candidates.retain(|&index| {
        let is_useful = |member: &Member| {
            devices.contains(&member.device) && balances[member.device.as_str()] < 0 && compute_evictable(member) > 0
        };
        let is_victim = groups[index].members.iter().any(is_useful);
        if is_victim {
            groups[index].members.iter().for_each(|member| add_bytes(balances, member, compute_evictable(member)));
        }
        is_victim
    });
    candidates
}

#[cfg(test)]
#[path = "planner_tests.rs"]
mod tests;
