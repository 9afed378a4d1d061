//! Busy waiting with a timeout, and adaptive polling intervals.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use nix::sys::resource::{UsageWho, getrusage};

pub(crate) static CORE_COUNT: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// Paces a polling loop. It yields the core periodically, and tells the caller when to block instead: after a timeout,
/// or earlier if other threads keep preempting this one, since spinning would only slow them down.
pub struct SpinWait {
    /// Set to zero once it has expired.
    timeout: Duration,
    iteration_count: u32,
    start_time: Option<Instant>,
    /// The elapsed time at which the thread next yields.
    next_yield: Duration,
    /// The first result of [`count_preemptions`].
    initial_preemptions: Option<i64>,
}

impl SpinWait {
    /// Yielding on every iteration would slow the sibling hyperthread more than `pause` instructions do.
    const YIELD_INTERVAL: Duration = Duration::from_micros(40);
    /// More preemptions than one wait sees on an otherwise idle core.
    const MAX_PREEMPTIONS: i64 = 4;

    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            iteration_count: 0,
            start_time: None,
            next_yield: Self::YIELD_INTERVAL,
            initial_preemptions: None,
        }
    }

    /// Spins or yields once. Returns `false` after the timeout or `MAX_PREEMPTIONS` preemptions.
    #[inline]
    pub fn spin_once(&mut self) -> bool {
        self.iteration_count = self.iteration_count.wrapping_add(1);
        // With few cores, the thread that the caller waits for probably needs this core.
        let always_yields = self.start_time.is_some() && *CORE_COUNT < 4;
        if !always_yields && !self.iteration_count.is_multiple_of(16) {
            std::hint::spin_loop();
            return !self.timeout.is_zero();
        }
        let elapsed = self.start_time.get_or_insert_with(Instant::now).elapsed();
        let is_check_due =
            if always_yields { self.iteration_count.is_multiple_of(8) } else { elapsed > self.next_yield };
        if always_yields || is_check_due {
            self.next_yield = elapsed + Self::YIELD_INTERVAL;
            std::thread::yield_now();
        }
        if elapsed >= self.timeout || is_check_due && self.is_core_contended() {
            self.timeout = Duration::ZERO;
        }
        !self.timeout.is_zero()
    }

    fn is_core_contended(&mut self) -> bool {
        let preemptions = count_preemptions();
        preemptions - *self.initial_preemptions.get_or_insert(preemptions) >= Self::MAX_PREEMPTIONS
    }
}

/// This thread's involuntary context switches, which include each yield that ran another thread.
fn count_preemptions() -> i64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.involuntary_context_switches())
}

/// The interval of a background check: short while the check finds work, and otherwise long enough to use under 0.5%
/// of a core.
#[derive(Default)]
pub struct PollBackoff {
    interval: Duration,
}

impl PollBackoff {
    /// Calls `check`, which returns whether it found work. Returns the delay before the next call.
    pub fn run(&mut self, check: impl FnOnce() -> bool) -> Duration {
        let start = Instant::now();
        let found_work = check();
        let check_duration = start.elapsed();
        let max_interval = Duration::from_millis(20).max(200 * check_duration);
        let interval = if found_work { Duration::ZERO } else { max_interval.min(self.interval * 5 / 4) };
        self.interval = interval.max(Duration::from_micros(100)).max(check_duration);
        self.interval
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};

    use super::*;

    #[test]
    fn spinning_stops_on_contended_core() {
        let mut core = CpuSet::new();
        core.set(sched_getcpu().unwrap()).unwrap();
        let pin_to_core = || sched_setaffinity(nix::unistd::Pid::from_raw(0), &core).unwrap();
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                pin_to_core();
                while !is_done.load(Relaxed) {
                    std::thread::yield_now();
                }
            });
            scope.spawn(|| {
                pin_to_core();
                let mut spin = SpinWait::new(Duration::MAX);
                let has_stopped = (0..10_000_000).any(|_| !spin.spin_once());
                is_done.store(true, Relaxed);
                assert!(has_stopped && !spin.spin_once());
            });
        });
    }
}
