//! Memory of executable graphs, including that of their allocation nodes.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use outboard_calls::{
    table::{prelude::*, *},
    wire::{RequestHeader, flag},
};
use parking_lot::Mutex;

use super::{limiter::MemoryLimiter, pools::get_graph_reserved_bytes};
use crate::{driver, error::CudaResult};

pub struct GraphMemory {
    limiter: Arc<MemoryLimiter>,
    /// The peak memory of each executable graph that has allocation nodes.
    peak_bytes: Mutex<BTreeMap<Handle, u64>>,
}

impl GraphMemory {
    pub fn new(limiter: Arc<MemoryLimiter>) -> Self {
        Self { limiter, peak_bytes: Mutex::default() }
    }

    /// Records that `exec` was instantiated from `graph`.
    pub fn add_exec(&self, exec: Handle, graph: Handle) {
        if let Ok(bytes @ 1..) = compute_peak_bytes(graph) {
            self.peak_bytes.lock().insert(exec, bytes);
        }
    }

    pub fn remove_exec(&self, exec: Handle) {
        self.peak_bytes.lock().remove(&exec);
    }

    /// Uploads `exec` under the limit. Returns `None`, without uploading, if it allocates nothing or there is no limit.
    pub fn upload_with_quota(&self, exec: Handle, stream: Stream) -> Option<CudaResult> {
        let peak_bytes = self.peak_bytes.lock().get(&exec).copied()?;
        let device =
            driver::get_stream_device(stream).ok().filter(|&device| self.limiter.get_limit(device).is_some())?;
        let reserved_bytes = || get_graph_reserved_bytes(device);
        let missing_bytes = || peak_bytes.saturating_sub(reserved_bytes());
        // SAFETY: the call takes no pointers.
        let upload = || unsafe { driver::call(cuGraphUpload { exec, stream }) };
        Some(self.limiter.run_with_pool(device, reserved_bytes, missing_bytes, upload, || Ok(())))
    }

    /// Allocates a graph's memory before its launch, which cannot be rolled back. The client never posts the launch of
    /// a graph that allocates.
    #[inline]
    pub fn prepare_launch(&self, header: &RequestHeader, exec: Handle, stream: Stream) -> CudaResult {
        header.has_flag(flag::REPLY).then(|| self.upload_with_quota(exec, stream)).flatten().unwrap_or(Ok(()))
    }
}

/// Allocations with disjoint lifetimes share addresses, so a graph's peak is the size of the union of their ranges.
fn compute_peak_bytes(graph: Handle) -> CudaResult<u64> {
    const ALLOCATION_NODE: Enum = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC as Enum;
    let (mut count, mut ranges) = (0, Vec::new());
    // SAFETY: `nodes` has `count` elements, the other pointers refer to locals, and a zeroed `AllocNode` is valid.
    unsafe {
        driver::call(cuGraphGetNodes { graph, nodes: InOut::NULL, count: (&mut count).into() })?;
        let mut nodes = vec![0; count];
        driver::call(cuGraphGetNodes { graph, nodes: InOut(nodes.as_mut_ptr()), count: (&mut count).into() })?;
        for node in nodes {
            if driver::query(|kind| cuGraphNodeGetType { node, kind })? == ALLOCATION_NODE {
                let mut allocation: AllocNode = std::mem::zeroed();
                driver::call(cuGraphMemAllocNodeGetParams { node, parameters: (&mut allocation).into() })?;
                ranges.push(allocation.address..allocation.address + allocation.size);
            }
        }
    }
    Ok(compute_union_size(ranges))
}

fn compute_union_size(mut ranges: Vec<Range<usize>>) -> u64 {
    ranges.sort_by_key(|range| range.start);
    let add_range = |(total, covered_end): (usize, usize), range: Range<usize>| {
        (total + range.end.saturating_sub(range.start.max(covered_end)), covered_end.max(range.end))
    };
    ranges.into_iter().fold((0, 0), add_range).0 as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_ranges_count_once() {
        assert_eq!(compute_union_size(vec![40..50, 0..10, 0..20, 5..8, 15..25]), 35);
    }
}
