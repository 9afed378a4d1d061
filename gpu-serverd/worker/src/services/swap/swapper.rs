//! The thread that executes the daemon's commands, and reports when the worker was last active.

use std::{
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use outboard_calls::Status;
use outboard_protocol::{accounting::get_monotonic_microseconds, lease::SwapBlocker, swap::SwapCommand};

use super::{Swap, allocator::DEVICE, freed_memory::FREED_MEMORY_TTL};
use crate::{
    daemon::swap_account::{ALLOWANCE_POLL_INTERVAL, SwapAccount},
    process::exit_with_error,
    services::{quota::Quota, throttle::Throttle},
};

const ACTIVITY_POLL_INTERVAL: Duration = Duration::from_millis(20);
const PAUSE_POLL_INTERVAL: Duration = Duration::from_micros(500);
/// The delay after a failure, and the interval at which a paused worker checks for a new daemon.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// How often fixed memory is measured while calls run.
const MEASUREMENT_INTERVAL: Duration = Duration::from_millis(500);

pub struct Swapper<'a> {
    swap: &'a Swap,
    account: &'a SwapAccount,
    quota: &'a Quota,
    throttle: &'a Throttle,
    /// The gate's call count at the last poll.
    polled_call_count: u64,
    /// The call count at which the GPU was last found idle.
    idle_call_count: Option<u64>,
    /// The call count at which fixed memory was last measured while no call ran.
    measured_call_count: Option<u64>,
    measured_at: Instant,
}

fn to_blocker(status: Status) -> SwapBlocker {
    match status {
        Status::NOT_READY => SwapBlocker::Work,
        Status::OUT_OF_MEMORY | Status::OPERATING_SYSTEM => SwapBlocker::HostMemory,
        _ => SwapBlocker::Driver,
    }
}

impl<'a> Swapper<'a> {
    pub fn new(swap: &'a Swap, quota: &'a Quota, throttle: &'a Throttle) -> Self {
        let account = swap.allocator.swap_account();
        Self {
            swap,
            account,
            quota,
            throttle,
            polled_call_count: 0,
            idle_call_count: None,
            measured_call_count: None,
            measured_at: Instant::now(),
        }
    }

    pub fn run(mut self) -> ! {
        let (page, mut command) = (&self.account.page, None);
        self.record_activity();
        loop {
            let command_word = page.command.get();
            // A restarted daemon's page has no command at first.
            command = page.get_command().or(command);
            self.swap.gate.publish_waiters(&self.account.counters().is_waiting);
            let delay = match command {
                None => PAUSE_POLL_INTERVAL,
                Some(SwapCommand::SwapOut) => self.pause(true),
                Some(SwapCommand::Pause) if page.heartbeat.is_active() => self.pause(false),
                Some(_) => self.resume(),
            };
            page.command.wait_while(command_word, delay);
        }
    }

    fn record_activity(&self) {
        self.account.counters().last_active_micros.store(get_monotonic_microseconds(), SeqCst);
    }

    /// Closes the gate, and succeeds if no call and no GPU work is running.
    fn try_quiesce(&mut self) -> Result<(), SwapBlocker> {
        let Swap { gate, allocator, idle_detector, .. } = self.swap;
        gate.close();
        let is_empty = gate.is_empty();
        if self.throttle.is_capturing() {
            // Synchronizing would invalidate the capture, which only further calls can end.
            gate.open();
            return Err(SwapBlocker::Capture);
        }
        if !is_empty {
            return Err(SwapBlocker::Work);
        }
        let call_count = gate.get_call_count();
        if self.idle_call_count != Some(call_count) {
            idle_detector.lock().query_contexts(&allocator.list_contexts(), call_count).map_err(to_blocker)?;
            self.idle_call_count = Some(call_count);
        }
        Ok(())
    }

    fn measure_fixed_memory(&mut self) {
        let (gate, mut is_idle) = (&self.swap.gate, false);
        let call_count = gate.get_call_count();
        let was_empty = gate.is_empty();
        self.quota.limiter.measure_fixed_memory(|| {
            is_idle = was_empty && gate.get_call_count() == call_count;
            is_idle
        });
        (self.measured_call_count, self.measured_at) = (is_idle.then_some(call_count), Instant::now());
    }

    /// Returns the delay until the next attempt.
    fn pause(&mut self, must_swap_out: bool) -> Duration {
        let counters = self.account.counters();
        let was_paused = counters.is_paused.load(SeqCst) != 0;
        let quiesced = self.try_quiesce();
        if quiesced.is_ok() && !was_paused {
            self.release_unused_memory();
        }
        counters.is_paused.store(quiesced.is_ok().into(), SeqCst);
        counters.set_blocker(quiesced.err());
        if quiesced.is_err() {
            return PAUSE_POLL_INTERVAL;
        }
        if must_swap_out && let Err(status) = self.swap_out() {
            log::warn!("cannot swap out: {status}");
            counters.set_blocker(Some(to_blocker(status)));
        }
        RETRY_INTERVAL
    }

    fn release_unused_memory(&mut self) {
        let _ = self.swap.allocator.synchronize_contexts();
        let _ = self.swap.allocator.free_deferred();
        self.swap.release_unused_memory();
        self.quota.limiter.pools.trim_pools(DEVICE);
        self.measure_fixed_memory();
    }

    fn swap_out(&self) -> Result<(), Status> {
        let (mut mover, sizes) = (self.swap.mover.lock(), self.account.get_sizes());
        let should_continue = || self.account.page.get_command().is_none_or(|command| command == SwapCommand::SwapOut);
        while !mover.is_buffer_ready() {
            if !should_continue() {
                return Ok(());
            }
            mover.allocate_buffer().and_then(|()| mover.adjust_buffer())?;
        }
        if sizes.swapped_physical < sizes.physical {
            mover.swap_out(should_continue)?;
        }
        if !sizes.is_managed_swapped && sizes.managed > 0 && should_continue() {
            mover.evict_managed(&self.quota.managed.list_allocations())?;
            self.account.update_sizes(|sizes| sizes.is_managed_swapped = true);
        }
        Ok(())
    }

    /// Returns the delay until the next poll.
    fn resume(&mut self) -> Duration {
        let counters = self.account.counters();
        counters.set_blocker(None);
        if self.account.get_sizes().sum_swapped() > 0 {
            match self.swap_in() {
                Ok(()) if self.account.get_sizes().sum_swapped() > 0 => return ALLOWANCE_POLL_INTERVAL,
                Ok(()) => self.record_activity(),
                // A process that has exited may not have released its memory yet.
                Err(Status::OUT_OF_MEMORY) => return RETRY_INTERVAL,
                Err(status) => exit_with_error(format_args!("cannot swap in: {status}")),
            }
        }
        counters.is_paused.store(0, SeqCst);
        self.swap.gate.open();
        self.poll_activity()
    }

    fn swap_in(&self) -> Result<(), Status> {
        let claim = |bytes| loop {
            if self.account.page.get_command() != Some(SwapCommand::Run) {
                return false;
            } else if self.account.try_swap_in(|sizes| sizes.swapped_physical -= bytes) {
                return true;
            }
            std::thread::sleep(ALLOWANCE_POLL_INTERVAL);
        };
        self.swap.mover.lock().swap_in(claim)?;
        self.account.try_swap_in(|sizes| sizes.is_managed_swapped = false);
        Ok(())
    }

    /// While the GPU is oversubscribed, an idle worker also prepares its buffer. Returns the delay until the next poll.
    fn poll_activity(&mut self) -> Duration {
        let Swap { allocator, gate, mover, pools, .. } = self.swap;
        allocator.release_freed_memory(if self.account.is_only_worker() { FREED_MEMORY_TTL } else { Duration::ZERO });
        let call_count = gate.get_call_count();
        let mut is_active =
            std::mem::replace(&mut self.polled_call_count, call_count) != call_count || !gate.is_empty();
        let mut delay = ACTIVITY_POLL_INTERVAL;
        if !is_active && self.account.page.is_oversubscribed.load(SeqCst) != 0 {
            let is_newly_idle = self.idle_call_count != Some(call_count);
            if is_newly_idle {
                let result = self.try_quiesce();
                is_active = matches!(result, Err(SwapBlocker::Work | SwapBlocker::Capture));
                result.into_iter().for_each(|()| pools.apply_release_thresholds());
                gate.open();
            }
            let must_adjust =
                self.idle_call_count == Some(call_count) && (is_newly_idle || !mover.lock().is_buffer_ready());
            if must_adjust && mover.lock().allocate_buffer().is_ok() {
                if self.try_quiesce().is_ok() && mover.lock().adjust_buffer().is_ok() && !is_newly_idle {
                    delay = Duration::ZERO;
                }
                gate.open();
            }
        }
        if is_active {
            self.record_activity();
        }
        if self.measured_call_count != Some(call_count) && self.measured_at.elapsed() > MEASUREMENT_INTERVAL {
            self.measure_fixed_memory();
        }
        delay
    }
}
