//! Keeps the CPU's atomic instructions on managed memory exact.
//!
//! Two copies of a word cannot be updated atomically. So the instruction waits in its page fault until the submitted work
//! has finished, which is one of the orders that are possible natively.

use std::{
    io::IoSliceMut,
    time::{Duration, Instant},
};

use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};
use parking_lot::{Condvar, Mutex, MutexGuard};

/// The wait is bounded, because a kernel may be waiting for the instruction's result.
const GPU_WAIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Whether the thread `thread_id` of this process is blocked in a page fault of an instruction with the LOCK prefix.
pub fn is_at_atomic_instruction(thread_id: u32) -> bool {
    // Outside a system call, the file holds -1, the stack pointer and the program counter. See proc_pid_syscall(5).
    let registers = std::fs::read_to_string(format!("/proc/self/task/{thread_id}/syscall")).unwrap_or_default();
    let ["-1", _, program_counter] = registers.split_whitespace().collect::<Vec<_>>()[..] else { return false };
    let Ok(base) = usize::from_str_radix(program_counter.trim_start_matches("0x"), 16) else { return false };
    let mut code = [0; 4];
    let source = RemoteIoVec { base, len: code.len() };
    process_vm_readv(Pid::this(), &mut [IoSliceMut::new(&mut code)], &[source]).is_ok() && has_lock_prefix(&code)
}

/// `xchg` is atomic without the prefix, but compilers mostly use it for a plain store.
fn has_lock_prefix(code: &[u8]) -> bool {
    const LOCK: u8 = 0xf0;
    const OTHER_PREFIXES: [u8; 10] = [0x26, 0x2e, 0x36, 0x3e, 0x64, 0x65, 0x66, 0x67, 0xf2, 0xf3];
    code.iter().find(|byte| !OTHER_PREFIXES.contains(byte)) == Some(&LOCK)
}

/// Runs at most one wait for the GPU at a time, so that a kernel that never ends costs only one timeout.
#[derive(Default)]
pub struct GpuWaiter {
    /// When the wait in progress started.
    start: Mutex<Option<Instant>>,
    finished: Condvar,
}

impl GpuWaiter {
    /// Returns once a `wait_for_gpu` that started after this call has returned, or a wait has exceeded its timeout.
    pub fn wait(&'static self, wait_for_gpu: impl FnOnce() + Send + 'static) {
        let mut start = self.start.lock();
        if !self.join_current(&mut start) {
            return;
        }
        if start.is_none() {
            let run = move || {
                wait_for_gpu();
                *self.start.lock() = None;
                self.finished.notify_all();
            };
            *start = outboard_link::spawn_thread("outboard-wait", run).ok().map(|_| Instant::now());
        }
        self.join_current(&mut start);
    }

    /// Returns `false` if the wait in progress exceeds its timeout.
    fn join_current(&self, start: &mut MutexGuard<Option<Instant>>) -> bool {
        let Some(current) = **start else { return true };
        !self.finished.wait_while_until(start, |start| *start == Some(current), current + GPU_WAIT_TIMEOUT).timed_out()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lock_prefix_may_follow_other_prefixes() {
        let (lock_xadd, lock_add_16_bit, mov_with_0xf0) =
            ([0xf0, 0x0f, 0xc1, 0x07], [0x66, 0xf0, 0x01, 0x07], [0x89, 0x47, 0xf0, 0x90]);
        assert_eq!([lock_xadd, lock_add_16_bit, mov_with_0xf0].map(|code| has_lock_prefix(&code)), [true, true, false]);
    }
}
