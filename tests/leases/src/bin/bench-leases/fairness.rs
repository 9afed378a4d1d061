//! A request for four GPUs beside a steady stream of requests for one.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use outboard_identity::Role;
use outboard_lease::{AcquireOptions, DeviceRequest, Holder, Servers};
use outboard_lease_tests::Cluster;
use outboard_test_support::wait_until;

const CONTESTED_GPU_COUNT: usize = 6;
/// More than there are contested GPUs, so that a small request is always waiting.
const STREAM_THREAD_COUNT: usize = 8;
const HOLD_TIME: Duration = Duration::from_secs(2);
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Returns the holder, and the servers of its leases.
fn acquire_gpus(servers: &Servers, gpu_count: usize) -> (Holder, Servers) {
    let options = AcquireOptions {
        ttl: Duration::from_secs(3600),
        wait_timeout: WAIT_TIMEOUT,
        ..AcquireOptions::new(Holder::random(), vec![DeviceRequest::Whole; gpu_count])
    };
    let leases = servers.acquire(&options).unwrap();
    (options.holder, servers.filter_by_leases(&leases))
}

fn release_gpus((holder, servers): (Holder, Servers)) {
    servers.release(&holder).unwrap();
}

/// Leases all but a few of the cluster's `gpu_count` GPUs first.
pub fn measure_large_request(cluster: &Cluster, gpu_count: usize) {
    let servers = cluster.load_servers(Role::Tenant);
    let blocked_gpus: Vec<_> = (CONTESTED_GPU_COUNT..gpu_count).collect();
    let blockers: Vec<_> = blocked_gpus.chunks(16).map(|chunk| acquire_gpus(&servers, chunk.len())).collect();
    let (grant_count, is_finished) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        for _ in 0..STREAM_THREAD_COUNT {
            scope.spawn(|| {
                while !is_finished.load(Relaxed) {
                    let grant = acquire_gpus(&servers, 1);
                    grant_count.fetch_add(1, Relaxed);
                    thread::sleep(HOLD_TIME.mul_f64(0.5 + fastrand::f64()));
                    release_gpus(grant);
                }
            });
        }
        scopeguard::defer! { is_finished.store(true, Relaxed); }
        wait_until("a steady stream", || grant_count.load(Relaxed) >= 2 * STREAM_THREAD_COUNT);
        let (start, initial_count) = (Instant::now(), grant_count.load(Relaxed));
        let grant = acquire_gpus(&servers, 4);
        println!(
            "A request for 4 of {CONTESTED_GPU_COUNT} contested GPUs waited {:.1} s, and for {} requests for one, which \
             hold it for {HOLD_TIME:?} on average.",
            start.elapsed().as_secs_f64(),
            grant_count.load(Relaxed) - initial_count
        );
        release_gpus(grant);
    });
    blockers.into_iter().for_each(release_gpus);
}
