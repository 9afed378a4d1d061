//! Keeps an emulated machine's clock correct on a loaded host.
//!
//! Linux calibrates the time-stamp counter (TSC) and checks the timer interrupt early in boot. If the host preempts
//! QEMU at that moment, the guest's clock runs many times too fast, and all its watchdogs expire.

use std::{
    arch::x86_64::_rdtsc,
    thread,
    time::{Duration, Instant},
};

/// Returns kernel arguments that skip both measurements. An emulated guest reads the host's TSC.
pub fn get_clock_kernel_args() -> [String; 2] {
    let (start_time, start_cycles) = sample_time_and_tsc();
    thread::sleep(Duration::from_millis(50));
    let (end_time, end_cycles) = sample_time_and_tsc();
    let kilohertz = u128::from(end_cycles - start_cycles) * 1_000_000 / (end_time - start_time).as_nanos();
    [format!("tsc_early_khz={kilohertz}"), "no_timer_check".to_owned()]
}

/// Takes several samples, and returns the one that was interrupted least.
fn sample_time_and_tsc() -> (Instant, u64) {
    // SAFETY: every x86-64 processor has this instruction, and it accesses no memory.
    let samples = (0..16).map(|_| (Instant::now(), unsafe { _rdtsc() }, Instant::now()));
    samples.min_by_key(|&(before, _, after)| after - before).map(|(time, cycles, _)| (time, cycles)).unwrap()
}
