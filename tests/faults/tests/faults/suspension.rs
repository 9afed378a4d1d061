//! Swaps a client's lease out and in while a fault is injected.

use std::{thread, time::Duration};

use nix::unistd::Pid;
use outboard_test_support::wait_until;

use crate::server::run_gpu_command;

fn find_holder(worker: Pid) -> String {
    let mut holder = None;
    wait_until("the worker's lease to be listed", || {
        let programs = run_gpu_command(&["programs"]).unwrap_or_default();
        let row = programs.lines().find(|line| line.contains(&format!(":{worker} ")));
        holder = row.and_then(|row| row.split_whitespace().nth(2)).map(String::from);
        holder.is_some()
    });
    holder.unwrap()
}

/// Runs `inject` after `delay`, while the lease of `worker` is suspended and then resumed. Either request may fail
/// because of a fault, so the second is repeated until it succeeds or the lease has ended.
pub fn run_during_swap<T>(worker: Pid, delay: Duration, inject: impl FnOnce() -> T) -> T {
    let holder = find_holder(worker);
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = run_gpu_command(&["suspend", &holder]);
            let has_ended = || run_gpu_command(&["leases"]).is_ok_and(|leases| !leases.contains(&holder));
            wait_until("the lease to resume", || run_gpu_command(&["resume", &holder]).is_ok() || has_ended());
        });
        thread::sleep(delay);
        inject()
    })
}
