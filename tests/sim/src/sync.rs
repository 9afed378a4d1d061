//! Locking and polling.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

/// The interval at which a wait on shared memory polls.
pub const POLL_INTERVAL: Duration = Duration::from_micros(100);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic aborts at the C boundary")
}
