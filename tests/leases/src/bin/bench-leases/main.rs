//! The benchmarks of leases. The argument selects one: `leases`, `quotas` or `usage`.
//!
//! The first two run each server in its own network namespace, on one bridge. The program must be started in new network
//! and mount namespaces, as the make targets do.

mod fairness;
mod usage;

use std::net::{IpAddr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitCode, Stdio};
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::time::ClockId;
use nix::unistd::Pid;
use outboard_lease_tests::Cluster;
use outboard_lease_tests::load::{LoadResult, run_load};
use outboard_test_support::run_shell;

const REQUEST_COUNT: usize = 1000;
const STEADY_THREAD_COUNT: usize = 4;
const GPUS_PER_SERVER: usize = 8;
const QUOTA_GPUS: usize = 64;
const MAX_MEDIAN_LATENCY: Duration = Duration::from_millis(20);

/// Makes `command` run in a new network namespace, and die with this process.
fn isolate_network(command: &mut Command) -> &mut Command {
    // SAFETY: both calls are async-signal-safe.
    unsafe { command.pre_exec(|| Ok(unshare(CloneFlags::CLONE_NEWNET).and_then(|()| set_pdeathsig(Signal::SIGKILL))?)) }
}

/// Connects the network namespace of `pid` to the bridge in that of `bridge_pid`, with the address `ip`.
fn attach_to_bridge(bridge_pid: u32, pid: u32, ip: IpAddr) {
    run_shell(&format!(
        "nsenter -t {bridge_pid} -n ip link add name port{pid} master br0 up type veth peer name eth0 netns {pid}
         nsenter -t {pid} -n sh -ec 'ip address add {ip}/16 dev eth0; ip link set eth0 up'"
    ));
}

/// Returns the cluster and the PIDs of its daemons.
fn start_cluster(bridge_pid: u32, server_count: u8) -> (Cluster, Vec<u32>) {
    // Each cluster has its own addresses, because the kernel removes a namespace asynchronously.
    let addresses: Vec<SocketAddr> =
        (1..=server_count).map(|host| ([10, 77, server_count, host], 7470).into()).collect();
    let (mut cluster, mut pids) = (Cluster::new(&addresses, GPUS_PER_SERVER, ""), Vec::new());
    for (index, address) in addresses.iter().enumerate() {
        pids.push(cluster.spawn_daemon(index, |command| _ = isolate_network(command)));
        attach_to_bridge(bridge_pid, pids[index], address.ip());
    }
    cluster.wait_for_servers();
    (cluster, pids)
}

/// Returns the total CPU time of `daemon_pids` and this process.
fn read_cpu_time(daemon_pids: &[u32]) -> Duration {
    let read_clock = |&pid: &u32| ClockId::pid_cpu_clock_id(Pid::from_raw(pid.cast_signed())).unwrap().now().unwrap();
    daemon_pids.iter().chain([&process::id()]).map(read_clock).map(Duration::from).sum()
}

/// Keeps `limit_gpus` leased. Prints a table row, and returns the median latency and the most GPUs that were leased.
fn measure_load((cluster, pids): &(Cluster, Vec<u32>), thread_count: usize, limit_gpus: usize) -> (Duration, f64) {
    let (server_count, initial_cpu_time) = (pids.len(), read_cpu_time(pids));
    let LoadResult { grant_latencies, refused_count, leased_gpus, peak_leased_gpus, used_gpu_count } =
        run_load(cluster, REQUEST_COUNT, thread_count, limit_gpus as u64);
    let granted_count = grant_latencies.len();
    let [median, p99] = [50, 99].map(|percentile| grant_latencies[granted_count * percentile / 100]);
    let [median_ms, p99_ms, cpu_ms] =
        [median, p99, read_cpu_time(pids) - initial_cpu_time].map(|duration| duration.as_secs_f64() * 1e3);
    println!(
        "| {server_count} | {thread_count} | {granted_count} | {refused_count} | {median_ms:.1} | {p99_ms:.1} \
         | {:.1} | {leased_gpus:.0} on {used_gpu_count} |",
        cpu_ms / REQUEST_COUNT as f64
    );
    (median, peak_leased_gpus)
}

/// Returns the median latency with 100 servers.
fn measure_placement(bridge_pid: u32) -> Duration {
    let mut median = Duration::MAX;
    for server_count in [10, 30, 100] {
        let (cluster, gpu_count) =
            (start_cluster(bridge_pid, server_count), usize::from(server_count) * GPUS_PER_SERVER);
        median = measure_load(&cluster, STEADY_THREAD_COUNT, gpu_count * 67 / 100).0;
        if server_count != 30 {
            measure_load(&cluster, REQUEST_COUNT, gpu_count);
        }
    }
    median
}

/// Returns the median latency of a tenant that stays close to its quota.
fn measure_quota(bridge_pid: u32) -> Duration {
    let mut cluster = start_cluster(bridge_pid, 100);
    let (original_text, gpu_count) = (cluster.0.file.text.clone(), cluster.1.len() * GPUS_PER_SERVER);
    cluster
        .0
        .edit_config(|text| format!("{text}[[tenant]]\nname = 'tenant'\nmax_gpu_memory = '{}GiB'\n", QUOTA_GPUS * 80));
    let (median, steady_peak) = measure_load(&cluster, STEADY_THREAD_COUNT, QUOTA_GPUS - 2);
    let peak = measure_load(&cluster, REQUEST_COUNT, gpu_count).1.max(steady_peak);
    println!("\nThe tenant held at most {peak:.2} GPUs, with a quota of {QUOTA_GPUS}.");
    assert!(peak <= QUOTA_GPUS as f64);
    cluster.0.edit_config(|_| original_text);
    fairness::measure_large_request(&cluster.0, gpu_count);
    median
}

/// Runs `measure` with the PID of the bridge's process. Returns whether the median latency that it returns is low enough.
fn run_on_bridge(measure: fn(u32) -> Duration) -> bool {
    let mut bridge_process = isolate_network(Command::new("cat").stdin(Stdio::piped())).spawn().unwrap();
    run_shell(&format!("nsenter -t {} -n ip link add name br0 up type bridge", bridge_process.id()));
    attach_to_bridge(bridge_process.id(), process::id(), [10, 77, 0, 1].into());

    let processor_count = std::thread::available_parallelism().unwrap();
    println!("{GPUS_PER_SERVER} simulated GPUs per server; {processor_count} processors.\n");
    println!(
        "| Servers | Concurrency | Granted | Refused | Median, ms | 99%, ms | CPU per request, ms | GPUs leased |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let median = measure(bridge_process.id());
    bridge_process.wait().unwrap();
    println!("\nNo GPU was overcommitted, and no lease was lost or leaked.");
    median < MAX_MEDIAN_LATENCY
}

fn main() -> ExitCode {
    let is_isolated = nix::net::if_::if_nameindex().unwrap().iter().all(|interface| interface.name() == c"lo");
    assert!(is_isolated, "this program reconfigures its network namespace; use `make bench-leases`");
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit).unwrap();
    let is_on_target = match std::env::args().nth(1).as_deref() {
        Some("leases") => run_on_bridge(measure_placement),
        Some("quotas") => run_on_bridge(measure_quota),
        Some("usage") => {
            run_shell("ip link set lo up");
            usage::measure_accuracy() & usage::measure_query_time()
        }
        other => panic!("unknown benchmark {other:?}; pass leases, quotas or usage"),
    };
    if is_on_target {
        return ExitCode::SUCCESS;
    }
    eprintln!("A result misses its target in docs/development/benchmarks.md.");
    ExitCode::FAILURE
}
