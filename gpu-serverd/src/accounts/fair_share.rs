//! The weighted fair-share policy for GPU time, as a pure function.
//!
//! The GPU gives an equal time slice to every context that has work, so each tick is charged in that proportion. An
//! account whose virtual time (charged time divided by weight) gets ahead of a backlogged account is throttled until it
//! has the lowest virtual time. A kernel that spins on a throttled account is charged too, so throttling always ends.
//!
//! Backlogged accounts with different weights also run alternately. Context switches waste part of the time in which
//! accounts overlap, so an account that ran only in that time would get less than its weight.

// All durations are in seconds. The first three are GPU time.
/// How far ahead an account may run before it is throttled.
const QUANTUM: f64 = 0.03;
/// The credit that an idle account can accumulate.
const MAX_CREDIT: f64 = 0.1;
const MAX_DEBT: f64 = 1.0;
/// The time constant of the moving average of demand.
const DEMAND_WINDOW: f64 = 0.01;
/// How long an account counts as active after its last work.
const ACTIVE_TIMEOUT: f64 = 1.0;
/// A running kernel may depend on a throttled launch of its own account, so throttling is interrupted periodically.
const MAX_THROTTLE_TIME: f64 = 2.0;
const MIN_UNTHROTTLED_TIME: f64 = 0.2;
/// The demand above which an account counts as backlogged.
const BACKLOG_THRESHOLD: f64 = 0.7;

#[derive(Clone, Copy, Default)]
pub struct SchedulerState {
    pub weight: f64,
    pub priority: u32,
    /// The number of contexts that have work on the GPU.
    pub busy_contexts: f64,
    /// A worker reports that throttling blocks it.
    pub is_waiting: bool,
    /// The account's virtual time minus the lowest virtual time of a backlogged account.
    pub virtual_time_lead: f64,
    /// The recent fraction of time in which the account had work.
    pub demand: f64,
    pub active_time_remaining: f64,
    /// How long the account has been throttled. It is negative while throttling is interrupted.
    pub throttled_time: f64,
    pub is_ahead: bool,
    pub is_throttled: bool,
    /// An account of higher priority is the reason for `is_throttled`.
    pub is_preempted: bool,
    /// It grows while the account is preempted, and falls otherwise.
    pub preempted_time: f64,
    /// The account has been preempted for so long that it runs until `preempted_time` is 0.
    pub is_exempt: bool,
}

impl SchedulerState {
    pub fn is_active(&self) -> bool {
        self.active_time_remaining > 0.0
    }

    fn is_backlogged(&self) -> bool {
        self.demand > BACKLOG_THRESHOLD
    }
}

/// Advances `states` by `elapsed` seconds, and returns the GPU time charged to each. `current_weight` is the weight of
/// the backlogged accounts that may run.
pub fn advance_schedule(states: &mut [SchedulerState], current_weight: &mut Option<f64>, elapsed: f64) -> Vec<f64> {
    let total_contexts = states.iter().map(|state| state.busy_contexts).sum::<f64>().max(1.0);
    let charged: Vec<_> = states.iter().map(|state| elapsed * state.busy_contexts / total_contexts).collect();
    for (state, charged) in states.iter_mut().zip(&charged) {
        // Waiting is not charged, so a worker's claim to be waiting counts only while it is throttled.
        let has_work = state.busy_contexts > 0.0 || (state.is_waiting && state.is_throttled);
        state.virtual_time_lead += charged / state.weight;
        state.demand += (f64::from(u8::from(has_work)) - state.demand) * (elapsed / DEMAND_WINDOW).min(1.0);
        state.active_time_remaining = if has_work { ACTIVE_TIMEOUT } else { state.active_time_remaining - elapsed };
    }
    let backlogged = states.iter().filter(|state| state.is_backlogged());
    let furthest_behind = backlogged.min_by(|a, b| a.virtual_time_lead.total_cmp(&b.virtual_time_lead)).copied();
    for state in &mut *states {
        let lead = state.virtual_time_lead - furthest_behind.map_or(0.0, |behind| behind.virtual_time_lead);
        state.virtual_time_lead = lead.clamp(-MAX_CREDIT / state.weight, MAX_DEBT / state.weight);
        let threshold = if state.is_ahead { 0.0 } else { QUANTUM };
        state.is_ahead = furthest_behind.is_some() && state.virtual_time_lead * state.weight > threshold;
    }
    if !states.iter().any(|state| Some(state.weight) == *current_weight && state.is_backlogged() && !state.is_ahead) {
        *current_weight = furthest_behind.map(|behind| behind.weight);
    }
    for state in states {
        let must_wait = state.is_ahead || (state.is_backlogged() && Some(state.weight) != *current_weight);
        state.throttled_time = match state.throttled_time + elapsed {
            time if time > MAX_THROTTLE_TIME => -MIN_UNTHROTTLED_TIME,
            time if must_wait || time < 0.0 => time,
            _ => 0.0,
        };
        state.is_throttled = must_wait && state.throttled_time >= 0.0;
    }
    charged
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: f64 = 0.001;

    /// Returns each account's fraction of 20 s on a model GPU that wastes a fifth of any shared time. An account queues
    /// `batch_seconds` of work whenever it is not throttled and `has_demand(account_index, step)` holds.
    fn simulate_shares(weights: &[u32], batch_seconds: f64, has_demand: impl Fn(usize, u32) -> bool) -> Vec<f64> {
        let create_state = |&weight: &u32| SchedulerState { weight: weight.into(), ..SchedulerState::default() };
        let mut states: Vec<_> = weights.iter().map(create_state).collect();
        let (mut queued, mut shares) = (vec![0.0; weights.len()], vec![0.0; weights.len()]);
        let mut current_weight = None;
        for step in 0..20_000 {
            for (index, state) in states.iter_mut().enumerate() {
                state.is_waiting = has_demand(index, step) && state.is_throttled;
                if has_demand(index, step) && !state.is_throttled && queued[index] < STEP {
                    queued[index] = batch_seconds;
                }
                state.busy_contexts = u8::from(queued[index] > 0.0).into();
            }
            for (index, charged) in advance_schedule(&mut states, &mut current_weight, STEP).into_iter().enumerate() {
                let completed = if charged < STEP { 0.8 * charged } else { charged };
                queued[index] -= completed;
                shares[index] += completed / 20.0;
            }
        }
        shares
    }

    #[test]
    fn time_is_proportional_to_weight() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let weights: Vec<_> = (0..rng.usize(2..6)).map(|_| rng.u32(1..6)).collect();
            let shares = simulate_shares(&weights, 0.002 + 0.01 * rng.f64(), |_, _| true);
            let utilization = shares.iter().sum::<f64>();
            assert!(utilization > 0.79, "{weights:?} got {shares:?}");
            for (share, &weight) in shares.iter().zip(&weights) {
                let expected = utilization * f64::from(weight) / f64::from(weights.iter().sum::<u32>());
                assert!((share / expected - 1.0).abs() < 0.2, "{weights:?} got {shares:?}");
            }
        }
    }

    #[test]
    fn different_weights_rarely_overlap() {
        let shares = simulate_shares(&[3, 1], 0.005, |_, _| true);
        assert!((shares[0] / shares[1] - 3.0).abs() < 0.15 && shares[0] + shares[1] > 0.97, "{shares:?}");
    }

    #[test]
    fn half_idle_high_weight_account_keeps_its_throughput() {
        let mut states = [3.0, 1.0].map(|weight| SchedulerState { weight, ..SchedulerState::default() });
        let (mut rng, mut current_weight, mut queued, mut share) = (fastrand::Rng::with_seed(1), None, 0.0, 0.0);
        for _ in 0..20_000 {
            // The program produces work for half of the time, and has a short queue.
            queued += if queued < 0.005 && rng.bool() { STEP } else { 0.0 };
            for (state, has_work) in states.iter_mut().zip([queued > 0.0, true]) {
                state.busy_contexts = u8::from(has_work && !state.is_throttled).into();
                state.is_waiting = has_work && state.is_throttled;
            }
            let charged = advance_schedule(&mut states, &mut current_weight, STEP)[0];
            (queued, share) = (queued - charged, share + charged / 20.0);
        }
        assert!(share > 0.47, "{share}");
    }

    #[test]
    fn unused_time_goes_to_other_accounts() {
        let shares = simulate_shares(&[100, 1], 0.002, |index, step| index == 1 || step % 50 == 0);
        assert!(shares[1] > 0.9, "{shares:?}");
    }

    #[test]
    fn unused_time_cannot_be_reclaimed() {
        let shares = simulate_shares(&[1, 1], 0.002, |index, step| index == 1 || step >= 10_000);
        assert!((shares[0] - 0.2).abs() < 0.02, "{shares:?}");
    }

    #[test]
    fn throttling_is_bounded() {
        let create_spinning =
            |weight| SchedulerState { weight, busy_contexts: 1.0, is_waiting: true, ..Default::default() };
        let mut states = [1.0, 100.0].map(create_spinning);
        let (mut current_weight, mut throttled_time, mut longest) = (None, 0.0, 0.0f64);
        for _ in 0..10_000 {
            advance_schedule(&mut states, &mut current_weight, STEP);
            throttled_time = if states[0].is_throttled { throttled_time + STEP } else { 0.0 };
            longest = longest.max(throttled_time);
        }
        assert!((longest - MAX_THROTTLE_TIME).abs() < 0.01, "{longest}");
    }
}
