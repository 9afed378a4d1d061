//! Measures the workers' memory from outside, and kills workers that stay over a limit. A worker that runs its own
//! quota checks fails allocations long before that.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpu_worker::driver::NvmlDevice;
use outboard_protocol::daemon::QUOTA_MARGIN_BYTES;

use super::account::DeviceAccounts;
use super::process::Process;

/// How long usage may exceed a limit.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The allowance for the driver, its compilers and module images.
const HOST_BYTES_PER_WORKER: u64 = 8 << 30;

/// Returns the worker to kill if the sum of `usage` exceeds `limit_bytes`: the newest one that holds at least the
/// excess, or else the largest.
fn select_victim<T: Copy + Ord>(usage: &[(T, u64)], limit_bytes: u64) -> Option<T> {
    let total_bytes: u64 = usage.iter().map(|(_, bytes)| bytes).sum();
    let excess_bytes = total_bytes.checked_sub(limit_bytes).filter(|&excess| excess > 0)?;
    let newest_sufficient = usage.iter().filter(|&&(_, bytes)| bytes >= excess_bytes).max();
    newest_sufficient.or_else(|| usage.iter().max_by_key(|(_, bytes)| bytes)).map(|&(worker, _)| worker)
}

/// Pinned memory counts twice, because it may have a shadow copy. Workers report `pinned_bytes` themselves, so the
/// value is capped at `pinned_limit`.
fn compute_host_limit(worker_count: usize, pinned_bytes: u64, pinned_limit: Option<u64>) -> u64 {
    let pinned_bytes = pinned_bytes.min(pinned_limit.unwrap_or(u64::MAX));
    pinned_bytes.saturating_mul(2).saturating_add(worker_count as u64 * HOST_BYTES_PER_WORKER)
}

/// Records each account's GPU memory. Returns the worker to kill for each exceeded limit, keyed by the limit's name.
fn find_violations(device: &DeviceAccounts, gpu_bytes_by_pid: &BTreeMap<u32, u64>) -> BTreeMap<String, Process> {
    let mut violations = BTreeMap::new();
    let mut check_limit = |limit_name: String, usage: &[(Process, u64)], limit_bytes: Option<u64>| {
        let victim = limit_bytes.and_then(|limit| select_victim(usage, limit.saturating_add(QUOTA_MARGIN_BYTES)));
        violations.extend(victim.map(|victim| (limit_name, victim)));
    };
    let (mut unleased_usage, mut swappable_usage) = (Vec::new(), Vec::new());
    for account in &device.accounts {
        let (spec, processes) = (account.spec(), account.list_processes());
        let get_gpu_bytes = |process: Process| gpu_bytes_by_pid.get(&process.pid).copied().unwrap_or(0);
        let gpu_usage: Vec<_> = processes.iter().map(|&process| (process, get_gpu_bytes(process))).collect();
        account.state.lock().record_memory(gpu_usage.iter().map(|&(process, bytes)| (process.pid, bytes)).collect());
        swappable_usage.extend(account.state.lock().swap_limit.map(|limit| (limit, spec.clone(), gpu_usage.clone())));
        match &spec.lease_id {
            Some(lease_id) => {
                check_limit(format!("the memory limit of lease {lease_id}"), &gpu_usage, spec.limit_bytes)
            }
            None => unleased_usage.extend(gpu_usage),
        }
        let host_usage: Vec<_> = processes.iter().map(|&process| (process, process.read_host_memory())).collect();
        let host_limit = compute_host_limit(processes.len(), account.sum_pinned_bytes(), spec.limit_bytes);
        // A worker frees its swap buffer only when it is idle, so another may have needed the same reservation meanwhile.
        let swap_bytes = spec.limit_bytes.filter(|_| spec.is_swappable).unwrap_or(0) * processes.len().min(2) as u64;
        check_limit(
            format!("the host memory limit of {}", spec.tenant),
            &host_usage,
            Some(host_limit.saturating_add(swap_bytes)),
        );
    }
    let swappable_bytes: u64 = swappable_usage.iter().flat_map(|(.., usage)| usage).map(|(_, bytes)| bytes).sum();
    for (limit, spec, usage) in
        swappable_usage.into_iter().filter(|(limit, ..)| swappable_bytes > limit.device_capacity)
    {
        let limit_name = format!("the resident memory of lease {}", spec.lease_id.unwrap_or_default());
        check_limit(limit_name, &usage, Some(limit.allowed_bytes));
    }
    check_limit("the limit on unleased memory".into(), &unleased_usage, device.unleased_limit_bytes);
    violations
}

/// Polls the device with UUID `uuid` until `snapshots` ends.
pub(super) fn enforce_memory_limits(uuid: &str, snapshots: impl Iterator<Item = DeviceAccounts>) {
    let (mut nvml, mut has_warned, mut violation_starts) = (None, false, BTreeMap::new());
    // Initializing NVML immediately would slow down the program that has just started.
    std::thread::sleep(POLL_INTERVAL);
    for device in snapshots {
        nvml = nvml.or_else(|| NvmlDevice::open(uuid).ok());
        let gpu_usage = nvml.and_then(|nvml| nvml.get_process_memory().ok());
        if gpu_usage.is_none() && !std::mem::replace(&mut has_warned, true) {
            log::warn!("NVML does not report per-process memory for {uuid}; check nvidia-smi");
        }
        let violations = find_violations(&device, &gpu_usage.into_iter().flatten().collect());
        violation_starts.retain(|limit_name, _| violations.contains_key(limit_name));
        for (limit_name, victim) in violations {
            if violation_starts.entry(limit_name.clone()).or_insert_with(Instant::now).elapsed() > GRACE_PERIOD {
                log::warn!("killing worker {} for exceeding {limit_name} on {uuid}", victim.pid);
                victim.kill();
                violation_starts.remove(&limit_name);
            }
        }
        // Workers report busy time only while the device is shared, so a sole account is charged NVML's utilization.
        if let [sole_account] = device.iter_active().collect::<Vec<_>>()[..] {
            let busy_time = POLL_INTERVAL.mul_f64(nvml.map_or(0.0, NvmlDevice::get_utilization));
            sole_account.state.lock().add_busy_time(busy_time);
        }
        drop(device);
        std::thread::sleep(POLL_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn victim_is_newest_worker_that_covers_excess() {
        let usage = [(1, 50), (2, 30), (3, 5)];
        let victims = [85, 80, 79, 54, 10].map(|limit| select_victim(&usage, limit));
        assert_eq!(victims, [None, Some(3), Some(2), Some(1), Some(1)]);
    }

    #[test]
    fn reported_pinned_bytes_are_capped() {
        assert_eq!(compute_host_limit(2, u64::MAX, Some(1 << 30)), 18 << 30);
        assert_eq!(compute_host_limit(1, 3 << 30, None), 14 << 30);
    }
}
