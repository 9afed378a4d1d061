//! Runs the planner against model workers, which move 50 MiB in each step of 1 ms.

use outboard_protocol::lease::{SwapBlocker, SwapState};
use outboard_protocol::swap::SwapCommand;

use super::*;
use crate::accounts::SwapReport;

const GIB: u64 = 1 << 30;
const STEP_BYTES: u64 = 50 << 20;
const FIXED_BYTES: u64 = GIB / 2;

struct Model {
    groups: Vec<Group>,
    capacities: Capacities,
    now: Duration,
    /// For each group: whether it makes calls, whether it cannot pause, and the steps in which it has run.
    is_busy: Vec<bool>,
    is_stuck: Vec<bool>,
    run_counts: Vec<u32>,
}

impl Model {
    /// Each holder has shares of the given GiB, on the devices `0`, `1` and so on. They fill them in turn.
    fn new(capacity_gib: u64, holders: &[&[u64]]) -> Self {
        let create_member = |(device, &gib): (usize, &u64)| Member {
            device: device.to_string(),
            size: gib * GIB,
            reserve: GIB,
            ..Member::default()
        };
        let create_group = |shares: &&[u64]| {
            let mut group = Group::default();
            group.members = shares.iter().enumerate().map(create_member).collect();
            group
        };
        let mut model = Self {
            groups: holders.iter().map(create_group).collect(),
            capacities: ["0", "1"].map(|device| (device.into(), capacity_gib * GIB)).into(),
            now: Duration::from_secs(1),
            is_busy: vec![false; holders.len()],
            is_stuck: vec![false; holders.len()],
            run_counts: vec![0; holders.len()],
        };
        for index in 0..holders.len() {
            for Member { report, size, .. } in &mut model.groups[index].members {
                *report = SwapReport {
                    total: FIXED_BYTES,
                    fixed: FIXED_BYTES,
                    requested: *size - FIXED_BYTES,
                    is_running: true,
                    last_active: model.now,
                    ..SwapReport::default()
                };
            }
            model.run_steps(2000);
        }
        model
    }

    fn run_steps(&mut self, step_count: u32) {
        for _ in 0..step_count {
            self.now += Duration::from_millis(1);
            advance_plan(&mut self.groups, &self.capacities, self.now);
            (0..self.groups.len()).for_each(|index| self.run_workers(index));
        }
    }

    fn run_workers(&mut self, index: usize) {
        let (command, is_busy, is_stuck) =
            (self.groups[index].get_command(), self.is_busy[index], self.is_stuck[index]);
        for Member { report, allowed, .. } in &mut self.groups[index].members {
            let resident = report.total - report.swapped;
            match command {
                SwapCommand::Run if report.swapped > 0 => {
                    report.swapped -= STEP_BYTES.min(report.swapped).min(allowed.saturating_sub(resident))
                }
                SwapCommand::Run if report.total + report.requested <= *allowed => {
                    report.total += std::mem::take(&mut report.requested)
                }
                SwapCommand::SwapOut => report.swapped += STEP_BYTES.min(resident - report.fixed),
                _ => {}
            }
            let can_run = command == SwapCommand::Run && report.swapped == 0;
            (report.is_running, report.is_waiting) = (command == SwapCommand::Run || is_stuck, is_busy && !can_run);
            report.blocker = (is_stuck && command != SwapCommand::Run).then_some(SwapBlocker::Work);
            if is_busy && can_run {
                report.last_active = self.now;
            }
        }
        self.run_counts[index] +=
            u32::from(self.groups[index].members.iter().all(|member| member.report.last_active == self.now));
    }

    /// Makes one call in the group `index`.
    fn call_group(&mut self, index: usize) {
        self.is_busy[index] = true;
        self.run_steps(1000);
        self.is_busy[index] = false;
        self.run_steps(200);
    }

    fn list_resident(&self) -> Vec<usize> {
        let is_resident = |group: &Group| group.get_status(&group.members[0]).state == SwapState::Resident;
        (0..self.groups.len()).filter(|&index| is_resident(&self.groups[index])).collect()
    }
}

#[test]
fn leases_that_fit_are_never_swapped() {
    let model = Model::new(30, &[&[10], &[10], &[10]]);
    assert_eq!(model.list_resident(), [0, 1, 2]);
    assert!(model.groups.iter().all(|group| group.members[0].allowed == 10 * GIB));
}

#[test]
fn longest_idle_lease_is_evicted() {
    let mut model = Model::new(22, &[&[10], &[10], &[10]]);
    assert_eq!(model.list_resident(), [1, 2]);
    model.call_group(1);
    model.call_group(0);
    assert_eq!(model.list_resident(), [0, 1]);
}

#[test]
fn busy_leases_take_turns() {
    let mut model = Model::new(20, &[&[16], &[16], &[8]]);
    model.is_busy.fill(true);
    model.run_steps(100_000);
    assert!(model.run_counts.iter().sum::<u32>() > 90_000, "{:?}", model.run_counts);
    assert!(model.run_counts.iter().all(|&count| count > 15_000), "{:?}", model.run_counts);
}

#[test]
fn wake_up_lasts_until_workers_run() {
    let mut model = Model::new(12, &[&[10], &[10]]);
    model.groups[0].members[0].report.is_paused = true;
    model.call_group(0);
    assert_eq!(model.list_resident(), [0; 0]);
    model.groups[0].members[0].report.is_paused = false;
    model.run_steps(1);
    assert_eq!(model.groups[0].get_status(&model.groups[0].members[0]).last_wake_millis, 1199);
}

#[test]
fn lease_that_cannot_pause_is_skipped() {
    let mut model = Model::new(22, &[&[10], &[10], &[10]]);
    model.is_stuck[1] = true;
    model.call_group(0);
    assert_eq!((model.list_resident(), model.groups[1].get_blocker()), (vec![0, 1], Some(SwapBlocker::Work)));
}

#[test]
fn shares_of_one_holder_move_together() {
    let mut model = Model::new(12, &[&[10, 10], &[10]]);
    assert!(model.groups[0].members.iter().all(|member| member.report.swapped > 0));
    model.call_group(0);
    assert!(model.groups[0].members.iter().all(|member| member.report.swapped == 0));
}

#[test]
fn lower_capacity_evicts_busy_lease() {
    let mut model = Model::new(20, &[&[10], &[10]]);
    model.is_busy.fill(true);
    model.capacities.insert("0".into(), 11 * GIB);
    model.run_steps(500);
    assert_eq!(model.list_resident().len(), 1);
}

#[test]
fn fixed_memory_cannot_prevent_a_wake_up() {
    let mut model = Model::new(13, &[&[10], &[10]]);
    let mut is_denied = |requested_fixed| {
        model.groups[1].members[0].report.requested_fixed = requested_fixed;
        model.run_steps(1);
        model.groups[1].members[0].is_fixed_request_denied
    };
    assert_eq!([is_denied(2 * GIB), is_denied(3 * GIB)], [false, true]);
}

#[test]
fn random_activity_never_overcommits_or_starves() {
    for seed in 0..4 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let holders: Vec<Vec<u64>> = (0..5).map(|_| (0..rng.usize(1..3)).map(|_| rng.u64(2..8)).collect()).collect();
        let mut model = Model::new(12, &holders.iter().map(Vec::as_slice).collect::<Vec<_>>());
        for _ in 0..5000 {
            let index = rng.usize(..5);
            match rng.u8(..100) {
                ..3 => model.is_busy[index] = rng.bool(),
                3 => model.is_stuck[index] = model.groups[index].phase == Phase::Running && rng.u8(..4) == 0,
                4 => model.groups[index].set_suspended(rng.u8(..4) == 0),
                _ => {}
            }
            model.run_steps(2);
            assert!(
                compute_free(&model.groups, &model.capacities, |_, member| member.compute_resident())
                    .values()
                    .all(|&bytes| bytes >= 0)
            );
        }
        model.groups.iter_mut().for_each(|group| group.set_suspended(false));
        (model.is_busy, model.is_stuck, model.run_counts) = (vec![true; 5], vec![false; 5], vec![0; 5]);
        model.run_steps(25_000);
        assert!(model.run_counts.iter().all(|&count| count > 0), "seed {seed}: {:?}", model.run_counts);
    }
}
