//! NUMA placement and memory admission for guests.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sched::CpuSet;
use outboard_config::vm::Vm;

/// Memory that is reserved for the kernel and the node's services.
const HOST_RESERVE_BYTES: u64 = 512 << 20;
const HUGE_PAGE_LIMIT: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_overcommit_hugepages";

/// A NUMA node, and its processors.
#[derive(Debug, PartialEq, Eq)]
pub struct Placement {
    pub node: u32,
    cpus: Vec<usize>,
}

impl Placement {
    /// Returns a placement on `node` if the whole guest fits there. A guest confined to a smaller node would be slower
    /// than one that spans nodes.
    pub fn on_node(sys: &Path, node: u32, vm: &Vm) -> Option<Self> {
        let read = |file| fs::read_to_string(sys.join(format!("devices/system/node/node{node}/{file}"))).ok();
        let (cpus, memory) = (parse_cpu_list(&read("cpulist")?)?, parse_total_memory(&read("meminfo")?)?);
        (cpus.len() >= vm.cpus.into() && memory >= vm.memory.bytes()).then_some(Self { node, cpus })
    }

    pub fn to_cpu_set(&self) -> Result<CpuSet> {
        let mut set = CpuSet::new();
        self.cpus.iter().try_for_each(|&cpu| set.set(cpu)).context("the host has too many processors")?;
        Ok(set)
    }
}

/// Parses the kernel's list format, such as `0-3,8`.
fn parse_cpu_list(text: &str) -> Option<Vec<usize>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    Some(text.trim().split(',').map(range).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

/// Returns the total bytes from a NUMA node's `meminfo`, which `procfs` does not parse.
fn parse_total_memory(meminfo: &str) -> Option<u64> {
    Some(meminfo.split_once("MemTotal:")?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// Fails unless `vm` fits in `total_bytes` beside the `committed_bytes` of the other guests. The host has no swap, so
/// overcommitting would get a guest OOM-killed.
pub fn check_memory(total_bytes: u64, committed_bytes: u64, vm: &Vm) -> Result<()> {
    // A guest's page tables and QEMU's own data add about 1%.
    let available_bytes = (total_bytes.saturating_sub(HOST_RESERVE_BYTES) / 101 * 100).saturating_sub(committed_bytes);
    ensure!(
        vm.memory.bytes() <= available_bytes,
        "the VM needs {} of memory, but the host has {} MiB available; lower `memory`, or stop another VM",
        vm.memory,
        available_bytes >> 20
    );
    Ok(())
}

/// Lets the kernel allocate huge pages when QEMU requests them, and free them when QEMU exits.
pub fn allow_huge_pages() -> Result<()> {
    fs::write(HUGE_PAGE_LIMIT, u32::MAX.to_string()).with_context(|| format!("cannot write {HUGE_PAGE_LIMIT}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::parse_vm;

    #[test]
    fn placement_requires_large_enough_node() {
        let sys = tempfile::tempdir().unwrap();
        let directory = sys.path().join("devices/system/node/node1");
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("cpulist"), "2-3,8\n").unwrap();
        fs::write(directory.join("meminfo"), "Node 1 MemTotal:        8388608 kB\nNode 1 MemFree: 1 kB\n").unwrap();
        let find_placement = |node, keys| Placement::on_node(sys.path(), node, &parse_vm(keys));
        assert_eq!(find_placement(1, "cpus = 3"), Some(Placement { node: 1, cpus: vec![2, 3, 8] }));
        assert_eq!(
            [find_placement(1, "cpus = 4"), find_placement(1, "memory = '9GiB'"), find_placement(0, "")],
            [None, None, None]
        );
    }

    #[test]
    fn memory_is_not_overcommitted() {
        let (total_bytes, vm) = (10 << 30, parse_vm("memory = '4GiB'"));
        assert!(check_memory(total_bytes, 4 << 30, &vm).is_ok());
        assert!(check_memory(total_bytes, 6 << 30, &vm).unwrap_err().to_string().contains("needs 4GiB"));
    }
}
