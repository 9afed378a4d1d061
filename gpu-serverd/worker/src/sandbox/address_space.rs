//! Forces the driver's mappings into the worker's address window, by reserving every free address outside it.

use std::{ops::Range, os::unix::process::CommandExt, process::Command};

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use outboard_link::reserve_address_range;
use outboard_protocol::AddressWindow;
use procfs::{
    FromRead,
    process::{MMapPath, MemoryMaps},
};

/// Left free below the main thread's stack, for its growth.
const STACK_GROWTH_BYTES: usize = 64 << 20;
/// Left free above the heap, which may grow after the mappings have been read.
const HEAP_GROWTH_BYTES: usize = 1 << 20;
/// The driver maps its per-context data below this address.
const DRIVER_RESERVED_END: usize = 0x3_0200_0000;

/// Re-executes the worker with the default `RLIMIT_STACK` if the current limit is very large.
///
/// At `exec`, Linux places the mmap base below the range that the limit allows the stack. Under `ulimit -s unlimited`
/// that is below every window.
pub fn reexec_if_stack_is_unlimited() -> anyhow::Result<()> {
    const DEFAULT_STACK_LIMIT: u64 = 8 << 20;
    const MAX_STACK_LIMIT: u64 = 1 << 40;
    let (soft_limit, hard_limit) = getrlimit(Resource::RLIMIT_STACK)?;
    if soft_limit <= MAX_STACK_LIMIT {
        return Ok(());
    }
    setrlimit(Resource::RLIMIT_STACK, DEFAULT_STACK_LIMIT, hard_limit)?;
    let mut arguments = std::env::args_os();
    let error = Command::new("/proc/self/exe").arg0(arguments.next().unwrap_or_default()).args(arguments).exec();
    Err(error).context("cannot restart with a smaller stack; run gpu-serverd under `ulimit -s 8192`")
}

/// Reserves the arena and every free address above it. Linux allocates the highest free range, so later mappings,
/// including device pointers, start directly below the arena.
pub fn reserve_arena_and_above(window: AddressWindow) -> anyhow::Result<()> {
    // At malloc's default arena limit, threads start to share heaps, including the main heap outside the window.
    // SAFETY: `mallopt` has no preconditions.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, i32::MAX) };
    reserve_free_ranges(window.arena().start..usize::MAX)
}

/// Reserves the free addresses below `window`, unless it is the first window.
///
/// For pools and reserved ranges the driver takes the lowest free addresses, which would collide between the workers
/// of one client. Must run after `cuInit`, which maps some of them.
pub fn reserve_below_window(window: AddressWindow) -> anyhow::Result<()> {
    if window == AddressWindow::default() {
        return Ok(());
    }
    reserve_free_ranges(DRIVER_RESERVED_END..window.addresses().start)
}

fn reserve_free_ranges(bounds: Range<usize>) -> anyhow::Result<()> {
    // Parsing can itself create a mapping that the parsed text lacks. It builds a `HashMap`, whose first use calls
    // getrandom(3), and from version 2.41 glibc maps a page for the vDSO implementation of that function.
    read_memory_maps()?;
    for range in find_free_ranges(&read_memory_maps()?, bounds)? {
        reserve_address_range(range.clone()).with_context(|| {
            format!("cannot reserve addresses {range:x?}; raise the address space limit (ulimit -v)")
        })?;
    }
    Ok(())
}

fn read_memory_maps() -> anyhow::Result<MemoryMaps> {
    MemoryMaps::from_file("/proc/self/maps").context("cannot read /proc/self/maps")
}

/// Returns the unmapped ranges within `bounds` that lie below the main thread's stack.
fn find_free_ranges(maps: &MemoryMaps, bounds: Range<usize>) -> anyhow::Result<Vec<Range<usize>>> {
    let (mut ranges, mut free_start) = (Vec::with_capacity(maps.len()), bounds.start);
    for map in maps {
        let (start, end) = (usize::try_from(map.address.0)?, usize::try_from(map.address.1)?);
        let is_stack = map.pathname == MMapPath::Stack;
        ranges.push(free_start..bounds.end.min(if is_stack { start - STACK_GROWTH_BYTES } else { start }));
        free_start = free_start.max(if map.pathname == MMapPath::Heap { end + HEAP_GROWTH_BYTES } else { end });
        if is_stack {
            break;
        }
    }
    ranges.retain(|range| !range.is_empty());
    Ok(ranges)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_ranges_exclude_heap_and_stack_growth() {
        let text = "10000000-10001000 rw-p 00000000 00:00 0 [heap]\n\
                    20000000-20001000 rw-s 00000000 00:05 7 /dev/nvidiactl\n\
                    70000000-70001000 rw-p 00000000 00:00 0 [stack]\n\
                    80000000-80001000 r-xp 00000000 00:00 0 [vdso]\n";
        let ranges = find_free_ranges(&MemoryMaps::from_read(text.as_bytes()).unwrap(), 0x1000..usize::MAX).unwrap();
        assert_eq!(ranges, [0x1000..0x1000_0000, 0x1010_1000..0x2000_0000, 0x2000_1000..0x6c00_0000]);
    }
}
