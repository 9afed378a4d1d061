//! Measures the latency and bandwidth of the link to the server in the client's settings. It makes no GPU calls.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use outboard_calls::table::outboardFence;
use outboard_link::{Direction, TransferRange};
use outboard_protocol::{AddressWindow, handshake::Library};
use outboard_session::{CallStats, Connector, WorkerAssignment};

const TRANSFER_BYTES: usize = 32 << 20;

static STATS: CallStats = CallStats::new();

/// Returns the median duration of `operation`, over at least one second and five runs, after one warm-up run.
fn measure_median(mut operation: impl FnMut()) -> Duration {
    operation();
    let (mut durations, start) = (Vec::new(), Instant::now());
    while durations.len() < 5 || start.elapsed() < Duration::from_secs(1) {
        let run_start = Instant::now();
        operation();
        durations.push(run_start.elapsed());
    }
    durations.sort();
    durations[durations.len() / 2]
}

fn main() -> ExitCode {
    let window = AddressWindow::default();
    // `open_session` logs the cause of a failure.
    let Ok(session) = Connector::new(&STATS).open_session(Library::Cuda, &WorkerAssignment::default(), window, None)
    else {
        return ExitCode::FAILURE;
    };
    println!("link: {}", session.kind);
    // SAFETY: the call takes no pointers.
    let round_trip = measure_median(|| unsafe { session.call(outboardFence {}) }.expect("the call failed"));
    println!("round trip, us: {:.2}", round_trip.as_secs_f64() * 1e6);

    let (remote, mut pageable) = (window.arena().start, vec![1u8; TRANSFER_BYTES]);
    let pinned = remote + TRANSFER_BYTES;
    // SAFETY: nothing else in this process uses the arena.
    unsafe { session.bulk.pin(remote..pinned + TRANSFER_BYTES) };
    for (memory_kind, local) in [("pinned", pinned), ("pageable", pageable.as_mut_ptr() as usize)] {
        for (label, direction) in [("download", Direction::ToClient), ("upload", Direction::ToWorker)] {
            let range = TransferRange { direction, local, remote, len: TRANSFER_BYTES };
            // SAFETY: this function owns both ranges.
            let transfer = || unsafe { session.bulk.transfer_blocking(range, None) }.expect("the transfer failed");
            let seconds = measure_median(transfer).as_secs_f64();
            println!("{memory_kind} {label}, MB/s: {:.1}", TRANSFER_BYTES as f64 / seconds / 1e6);
        }
    }
    ExitCode::SUCCESS
}
