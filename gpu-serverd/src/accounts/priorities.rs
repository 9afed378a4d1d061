//! The priority policy for GPU time, as a pure function.
//!
//! An account's launches are delayed while one of higher priority has work. Weights apply among accounts of one priority.

use std::collections::BTreeMap;

use super::fair_share::{SchedulerState, advance_schedule};

/// In seconds: how long an account may be preempted, and how long it then runs regardless.
const MAX_PREEMPTED_TIME: f64 = 0.45;
const GUARANTEED_TIME: f64 = 0.05;

/// Like [`advance_schedule`], with a `current_weight` for each priority. `states` must be sorted by priority.
pub fn advance_priorities(
    states: &mut [SchedulerState],
    current_weights: &mut BTreeMap<u32, Option<f64>>,
    elapsed: f64,
) -> Vec<f64> {
    let total_contexts = states.iter().map(|state| state.busy_contexts).sum::<f64>().max(1.0);
    let charged = states.iter().map(|state| elapsed * state.busy_contexts / total_contexts).collect();
    let has_work = |state: &&SchedulerState| state.busy_contexts > 0.0 || (state.is_waiting && state.is_throttled);
    let highest_priority = states.iter().filter(has_work).map(|state| state.priority).max().unwrap_or(0);
    for class in states.chunk_by_mut(|a, b| a.priority == b.priority) {
        advance_schedule(class, current_weights.entry(class[0].priority).or_default(), elapsed);
    }
    for state in states {
        // The elapsed time passed in the previous state.
        let change = if state.is_preempted { elapsed } else { -elapsed * MAX_PREEMPTED_TIME / GUARANTEED_TIME };
        state.preempted_time = (state.preempted_time + change).clamp(0.0, MAX_PREEMPTED_TIME);
        state.is_exempt = state.preempted_time >= MAX_PREEMPTED_TIME || (state.is_exempt && state.preempted_time > 0.0);
        state.is_preempted = state.priority < highest_priority && !state.is_exempt;
        state.is_throttled |= state.is_preempted;
    }
    charged
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the fraction of 10 s in which each account is not throttled. The first always has work, with priority 0 and
    /// weight 100. The second has priority 1, and work in `busy_percent` of the time.
    fn simulate_run_times(busy_percent: u32) -> [f64; 2] {
        let mut states =
            [(0, 100.0), (1, 1.0)].map(|(priority, weight)| SchedulerState { priority, weight, ..Default::default() });
        let (mut current_weights, mut run_times) = (BTreeMap::new(), [0.0; 2]);
        for step in 0..10_000 {
            for (state, has_work) in states.iter_mut().zip([true, step % 100 < busy_percent]) {
                (state.busy_contexts, state.is_waiting) = (u8::from(has_work && !state.is_throttled).into(), has_work);
            }
            advance_priorities(&mut states, &mut current_weights, 0.001);
            run_times
                .iter_mut()
                .zip(&states)
                .for_each(|(time, state)| *time += if state.is_throttled { 0.0 } else { 1e-4 });
        }
        run_times
    }

    #[test]
    fn lower_priority_fills_the_gaps() {
        let [low, high] = simulate_run_times(30);
        assert!((low - 0.7).abs() < 0.01 && high > 0.999, "{low} {high}");
    }

    #[test]
    fn lower_priority_is_not_starved() {
        let [low, high] = simulate_run_times(100);
        assert!((low - 0.1).abs() < 0.01 && high > 0.999, "{low} {high}");
    }
}
