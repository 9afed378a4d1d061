//! Excludes the client's calls while the worker's memory is being moved.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use parking_lot::{Condvar, Mutex};

// The fields of `Gate::state`: a flag, the number of running calls, and a wrapping count of all calls.
const CLOSED: u64 = 1;
const RUNNING_UNIT: u64 = 1 << 1;
const CALL_UNIT: u64 = 1 << 24;

pub struct Gate {
    state: AtomicU64,
    waiter_count: Mutex<u32>,
    opened: Condvar,
}

impl Default for Gate {
    /// A gate starts closed, because the lease may be swapped out.
    fn default() -> Self {
        Self { state: CLOSED.into(), waiter_count: Mutex::default(), opened: Condvar::new() }
    }
}

impl Gate {
    /// Runs `call` once the gate is open. `is_waiting` is 1 while any caller waits.
    #[inline]
    pub fn run_inside<T>(&self, is_waiting: &AtomicU32, call: impl FnOnce() -> T) -> T {
        if !self.try_enter() {
            self.wait_and_enter(is_waiting);
        }
        let result = call();
        self.state.fetch_sub(RUNNING_UNIT, SeqCst);
        result
    }

    #[inline]
    fn try_enter(&self) -> bool {
        let enter = |state: u64| (state & CLOSED == 0).then(|| state.wrapping_add(RUNNING_UNIT + CALL_UNIT));
        self.state.fetch_update(SeqCst, SeqCst, enter).is_ok()
    }

    #[cold]
    fn wait_and_enter(&self, is_waiting: &AtomicU32) {
        let mut waiter_count = self.waiter_count.lock();
        *waiter_count += 1;
        is_waiting.store(1, SeqCst);
        while !self.try_enter() {
            self.opened.wait(&mut waiter_count);
        }
        *waiter_count -= 1;
        is_waiting.store((*waiter_count > 0).into(), SeqCst);
    }

    /// Sets `is_waiting` again, in a restarted daemon's page.
    pub fn publish_waiters(&self, is_waiting: &AtomicU32) {
        let waiter_count = self.waiter_count.lock();
        is_waiting.store((*waiter_count > 0).into(), SeqCst);
    }

    /// Blocks new calls. Those that are running continue.
    pub fn close(&self) {
        self.state.fetch_or(CLOSED, SeqCst);
    }

    pub fn open(&self) {
        if self.state.load(SeqCst) & CLOSED != 0 {
            let _waiter_count = self.waiter_count.lock();
            self.state.fetch_and(!CLOSED, SeqCst);
            self.opened.notify_all();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.state.load(SeqCst) % CALL_UNIT < RUNNING_UNIT
    }

    pub fn get_call_count(&self) -> u64 {
        self.state.load(SeqCst) / CALL_UNIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn closed_gate_delays_calls() {
        let (gate, is_waiting) = (Gate::default(), AtomicU32::new(0));
        std::thread::scope(|scope| {
            let caller = scope.spawn(|| gate.run_inside(&is_waiting, || gate.is_empty()));
            while is_waiting.load(SeqCst) == 0 {
                std::thread::yield_now();
            }
            assert_eq!((gate.is_empty(), gate.get_call_count()), (true, 0));
            gate.open();
            assert!(!caller.join().unwrap());
        });
        assert_eq!((gate.is_empty(), gate.get_call_count(), is_waiting.load(SeqCst)), (true, 1, 0));
    }
}
