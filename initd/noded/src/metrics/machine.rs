//! The metrics of the processors, the memory and the file systems.

use nix::sys::statvfs::{Statvfs, statvfs};
use outboard_appliance::paths::STATE_MOUNT;
use outboard_metrics::Value::{Float, Integer};
use outboard_metrics::{Counter, Gauge, Metric, MetricSet};
use procfs::{Current, CurrentSI, KernelStats, Meminfo};

const CPU_METRICS: &[Metric<(&str, u64)>] =
    &[("node_cpu_seconds", Counter, "Time of all CPUs in each mode.", |&(_, ticks)| {
        Some(Float(ticks as f64 / procfs::ticks_per_second() as f64))
    })];

const BOOT_METRICS: &[Metric<KernelStats>] =
    &[("node_boot_time_seconds", Gauge, "The Unix time of the boot.", |stats| Some(Integer(stats.btime)))];

const MEMORY_METRICS: &[Metric<Meminfo>] = &[
    ("node_memory_bytes", Gauge, "Total memory.", |info| Some(Integer(info.mem_total))),
    ("node_memory_available_bytes", Gauge, "Memory that can be allocated.", |info| info.mem_available.map(Integer)),
];

const FILE_SYSTEM_METRICS: &[Metric<(String, Statvfs)>] = &[
    ("node_filesystem_bytes", Gauge, "The file system's size.", |(_, status)| {
        Some(Integer(status.blocks() * status.fragment_size()))
    }),
    ("node_filesystem_available_bytes", Gauge, "Free space.", |(_, status)| {
        Some(Integer(status.blocks_available() * status.fragment_size()))
    }),
];

pub fn add_machine_metrics(metrics: &mut MetricSet) {
    if let Ok(stats) = KernelStats::current() {
        let time = &stats.total;
        let interrupt_ticks = time.irq.unwrap_or(0) + time.softirq.unwrap_or(0);
        let modes = [
            ("user", time.user + time.nice),
            ("system", time.system + interrupt_ticks),
            ("iowait", time.iowait.unwrap_or(0)),
            ("steal", time.steal.unwrap_or(0)),
            ("idle", time.idle),
        ];
        metrics.add(CPU_METRICS, &modes, |&(mode, _)| vec![("mode", mode.into())]);
        metrics.add(BOOT_METRICS, &[stats], |_| Vec::new());
    }
    metrics.add(MEMORY_METRICS, Meminfo::current().ok().as_slice(), |_| Vec::new());

    let mounts = procfs::mounts().unwrap_or_default().into_iter();
    let paths =
        mounts.filter(|mount| mount.fs_vfstype == "ext4" || mount.fs_file == STATE_MOUNT).map(|mount| mount.fs_file);
    let file_systems: Vec<_> = std::collections::BTreeSet::from_iter(paths)
        .into_iter()
        .filter_map(|path| statvfs(path.as_str()).ok().map(|status| (path, status)))
        .collect();
    metrics.add(FILE_SYSTEM_METRICS, &file_systems, |(path, _)| vec![("mount", path.clone())]);
}
