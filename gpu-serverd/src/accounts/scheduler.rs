//! The thread that applies the priority and fair-share policies to one device, through the accounting pages.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use outboard_protocol::accounting::{OUTRANKED, OUTRANKING, WorkerCounters};

use super::account::{Account, DeviceAccounts};
use super::fair_share::SchedulerState;
use super::priorities::advance_priorities;

const CONTENDED_INTERVAL: Duration = Duration::from_millis(1);
/// Bounds the load that a worker can cause by ringing its doorbell.
const MIN_INTERVAL: Duration = Duration::from_micros(50);
const IDLE_INTERVAL: Duration = Duration::from_millis(25);

/// Returns the scheduler state of `account`, with its inputs updated from the accounting page.
fn sample_account(account: &Account) -> SchedulerState {
    let state = account.state.lock();
    let count_flags = |get_flag: fn(&WorkerCounters) -> &AtomicU32| {
        state.workers.keys().map(|&index| get_flag(&account.page.workers[index]).load(Relaxed).min(1)).sum::<u32>()
    };
    SchedulerState {
        priority: state.spec.priority,
        weight: state.spec.weight.max(1).into(),
        busy_contexts: count_flags(|counters| &counters.busy).into(),
        is_waiting: count_flags(|counters| &counters.waiting) > 0,
        ..state.scheduler
    }
}

/// Schedules a device until `snapshots` ends.
pub(super) fn run_scheduler(snapshots: impl Iterator<Item = DeviceAccounts>) {
    let (mut last_tick, mut current_weights) = (Instant::now(), BTreeMap::new());
    for DeviceAccounts { mut accounts, .. } in snapshots {
        accounts.retain(|account| account.process_count() > 0);
        accounts.sort_by_cached_key(|account| account.state.lock().spec.priority);
        let is_shared = accounts.len() > 1;
        let doorbell_value = accounts.last().map_or(0, |account| account.page.doorbell.get());
        let mut states: Vec<_> = accounts.iter().map(|account| sample_account(account)).collect();
        let elapsed = std::mem::replace(&mut last_tick, Instant::now()).elapsed();
        let charged_seconds = advance_priorities(&mut states, &mut current_weights, elapsed.as_secs_f64());
        let active_count = states.iter().filter(|state| state.is_active()).count();
        let [lowest, highest] = [states.first(), states.last()].map(|state| state.map_or(0, |state| state.priority));
        for ((account, scheduler_state), seconds) in accounts.iter().zip(states).zip(charged_seconds) {
            account.page.throttled_until.set_active(scheduler_state.is_throttled);
            let (is_outranked, is_outranking) = (scheduler_state.priority < highest, scheduler_state.priority > lowest);
            account
                .page
                .contended_until
                .set_active(is_outranked || active_count > usize::from(scheduler_state.is_active()));
            account
                .page
                .priority_flags
                .store((u32::from(is_outranked) * OUTRANKED) | (u32::from(is_outranking) * OUTRANKING), Relaxed);
            let mut state = account.state.lock();
            state.scheduler = scheduler_state;
            if is_shared {
                state.add_busy_time(Duration::from_secs_f64(seconds));
            }
        }
        let interval = if is_shared && active_count > 0 { CONTENDED_INTERVAL } else { IDLE_INTERVAL };
        let urgent_account = accounts.into_iter().next_back().filter(|_| highest > lowest);
        match urgent_account {
            Some(account) if elapsed > MIN_INTERVAL => account.page.doorbell.wait_while(doorbell_value, interval),
            Some(_) => std::thread::sleep(MIN_INTERVAL),
            None => std::thread::sleep(interval),
        }
    }
}
