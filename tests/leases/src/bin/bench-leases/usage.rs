//! The accuracy of usage records under faults, and the time to sum a year of them.

use std::error::Error;
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use outboard_identity::Role;
use outboard_lease::{DeviceRequest, Holder, LeaseClient, Servers};
use outboard_lease_tests::{Cluster, find_free_address};
use outboard_protocol::lease::{AcquireResponse, LeaseRequest, Request};
use outboard_test_support::{retry_until_ok, run_shell, wait_until};
use serde_json::json;

const JOB_COUNT: usize = 1000;
const THREAD_COUNT: usize = 32;
/// Each job leases an eighth of a GPU.
const JOB_BYTES: u64 = 10 << 30;
const TTL_SECONDS: u32 = 3600;
const GPU_BYTES: u64 = 80 << 30;
const MILLIS_PER_DAY: u64 = 86_400_000;
const MAX_QUERY_TIME: Duration = Duration::from_secs(2);

/// Returns the sum of `field` over the rows of a usage report.
fn sum_field(report: &serde_json::Value, field: &str) -> f64 {
    report["rows"].as_array().unwrap().iter().map(|row| row[field].as_f64().unwrap()).sum()
}

/// Retries `request` on a new connection. Returns when it was last sent, because the response waits for the disk.
fn send_until_ok(servers: &Servers, request: &Request, mut on_failure: impl FnMut()) -> Instant {
    retry_until_ok("the server", || {
        let (mut client, sent_at) = (LeaseClient::open(&servers.addresses[0], &servers.tls)?, Instant::now());
        let response: serde_json::Value = client.send_request(request).inspect_err(|_| on_failure())?;
        // A server has no capacity until its driver has initialized.
        match serde_json::from_value(response) {
            Ok(AcquireResponse::Full(status)) => Err(status.describe_free_capacity().into()),
            _ => Ok::<_, Box<dyn Error>>(sent_at),
        }
    })
}

/// Returns when the job's lease began and ended. Adds each lost response to `lost_count`.
fn run_job(servers: &Servers, index: usize, lost_count: &AtomicUsize) -> (Instant, Instant) {
    let (holder, devices) = (Holder::random(), vec![DeviceRequest::Share { memory: JOB_BYTES }]);
    let acquire = Request::Acquire(LeaseRequest::new(holder.clone(), devices, TTL_SECONDS));
    let release = Request::Release { holder, if_idle: None };
    // A grant whose response was lost is released before the next attempt.
    let start = send_until_ok(servers, &acquire, || {
        lost_count.fetch_add(1, Relaxed);
        send_until_ok(servers, &release, || {});
    });
    thread::sleep(Duration::from_millis(fastrand::Rng::with_seed(index as u64).u64(500..2500)));
    (start, send_until_ok(servers, &release, || {}))
}

/// Must run in a private mount namespace. The state is on a loop device, and a power cut continues from a copy of its
/// image, which lacks whatever the daemon had not synced. Returns whether the error is within 1%.
pub fn measure_accuracy() -> bool {
    let mut cluster = Cluster::new(&[find_free_address()], 8, "");
    let [state, image, boot_id] =
        ["cluster/state", "image", "boot_id"].map(|name| cluster.temp_path(name).display().to_string());
    run_shell(&format!("mkdir {state}; truncate -s 64M {image}; mkfs.ext4 -q {image}; mount -o loop {image} {state}"));
    cluster.restart_daemon(0);
    let (servers, next_index) = (cluster.load_servers(Role::Tenant), AtomicUsize::new(0));
    let lost_count = AtomicUsize::new(0);
    let run_jobs = || {
        let indices =
            std::iter::repeat_with(|| next_index.fetch_add(1, Relaxed)).take_while(|&index| index < JOB_COUNT);
        indices.map(|index| run_job(&servers, index, &lost_count)).collect::<Vec<_>>()
    };
    let mut outage = (Instant::now(), Instant::now());
    let jobs: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..THREAD_COUNT).map(|_| scope.spawn(run_jobs)).collect();
        for step in 1..=5 {
            wait_until("more jobs", || next_index.load(Relaxed) > step * JOB_COUNT / 6);
            cluster.kill_daemon(0);
            if step == 3 {
                outage.0 = Instant::now();
                run_shell(&format!(
                    "cp {image} {image}.copy; umount {state}; mount -o loop {image}.copy {state}; sleep 2
                     cat /proc/sys/kernel/random/uuid >{boot_id}; mount --bind {boot_id} /proc/sys/kernel/random/boot_id"
                ));
                outage.1 = Instant::now();
            }
            cluster.restart_daemon(0);
        }
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(cluster.list_leases(), [], "a released lease has returned");
    let get_powered_time =
        |&(start, end): &(Instant, Instant)| (end - start) - (end.min(outage.1) - start.max(outage.0));
    let held_seconds = jobs.iter().map(get_powered_time).sum::<Duration>().as_secs_f64();
    let (expected, report) = (held_seconds * JOB_BYTES as f64 / GPU_BYTES as f64, cluster.run_cli_json("usage"));
    let (actual, count) = (sum_field(&report, "gpu_seconds"), sum_field(&report, "count"));
    cluster.kill_daemon(0);
    run_shell(&format!("umount --lazy {state}"));
    let error_percent = (actual / expected - 1.0) * 100.0;
    println!(
        "{JOB_COUNT} jobs, 4 killed daemons and a power cut: {count} leases and {actual:.1} GPU-seconds recorded, \
         {expected:.1} expected ({error_percent:+.2}%)."
    );
    // A request whose response was lost may have been granted.
    let expected_counts = 0.99 * JOB_COUNT as f64..=(JOB_COUNT + lost_count.into_inner()) as f64;
    error_percent.abs() < 1.0 && expected_counts.contains(&count)
}

/// Writes the files of a server with 50 tenants and 8 GPUs that has granted 10,000 leases a day for a year: daily
/// summaries, and as many individual records as it keeps. Returns whether every query was fast enough.
pub fn measure_query_time() -> bool {
    const LOG_COUNT: u64 = 8;
    const RECORDS_PER_LOG: u64 = 8000;
    const SUMMARY_COUNT: u64 = 359;
    let mut cluster = Cluster::new(&[find_free_address()], 8, "");
    let (directory, today) =
        (cluster.state_directory(0).join("usage"), UNIX_EPOCH.elapsed().unwrap().as_secs() / 86400);
    fs::create_dir_all(&directory).unwrap();
    let get_tenant = |index: u64| format!("tenant-{}", index / 8 % 50);
    let get_device = |index: u64| format!("GPU-{:036}", index % 8);
    for day in (today - 365..).take(SUMMARY_COUNT.try_into().unwrap()) {
        let totals = [25, 1_500_000, 120_000_000, 1_000_000_000, 5_000_000_000, 5_000_000_000u64];
        let rows: Vec<_> = (0..400).map(|index| json!([get_tenant(index), get_device(index), totals])).collect();
        fs::write(directory.join(format!("{day}.sum")), json!({ "last_log": 0, "rows": rows }).to_string()).unwrap();
    }
    for log in 0..LOG_COUNT {
        let format_record = |index: u64| {
            let start = (today - 7) * MILLIS_PER_DAY + index * MILLIS_PER_DAY / 10_000;
            let record = json!({
                "id": format!("{index:012}"), "part": 0, "tenant": get_tenant(index), "holder": format!("run-{index:012}"),
                "device": get_device(index), "memory": GPU_BYTES, "device_memory": GPU_BYTES, "start": start,
                "end": start + 60_000, "busy_micros": 40_000_000, "received": 200_000_000, "sent": 200_000_000,
            });
            format!("\n{record}")
        };
        let text: String = (log * RECORDS_PER_LOG..(log + 1) * RECORDS_PER_LOG).map(format_record).collect();
        fs::write(directory.join(format!("{}.log", log + 1)), text).unwrap();
    }
    cluster.restart_daemon(0);
    let lease_count = SUMMARY_COUNT * 10_000 + LOG_COUNT * RECORDS_PER_LOG;
    let query_times = ["tenant", "gpu", "day"].map(|key| {
        let start = Instant::now();
        let report = cluster.run_cli_json(&format!("usage --since 366d --by {key}"));
        assert_eq!(sum_field(&report, "gpu_seconds").round(), lease_count as f64 * 60.0);
        start.elapsed()
    });
    println!("Summing a year of {lease_count} leases by tenant, GPU and day took {query_times:.2?}.");
    query_times.iter().all(|&time| time < MAX_QUERY_TIME)
}
