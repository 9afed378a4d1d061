//! The large allocations of stream-ordered pools. The driver's pools cannot be moved, so they keep only the small ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use outboard_calls::table::{prelude::*, *};
use parking_lot::Mutex;
use sys::CUmemPool_attribute::*;

use super::{
    allocator::Allocator,
    free_list::{FreeList, StreamId},
};
use crate::{
    driver::{self, with_relaxed_capture},
    error::CudaResult,
};

const ALIGNMENT: usize = 512;
/// The driver's pools grow in steps of this size too.
const MIN_SEGMENT_BYTES: usize = 32 << 20;

#[derive(Default)]
struct Pool {
    free_list: FreeList,
    release_threshold: usize,
    used_bytes: usize,
    peak_used_bytes: usize,
    peak_reserved_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct PoolAllocation {
    pub size: usize,
    pub pool: Handle,
}

#[derive(Default)]
struct State {
    pools: BTreeMap<Handle, Pool>,
    /// Pools that can be exported or have a maximum size, which only the driver can implement.
    excluded_pools: BTreeSet<Handle>,
    allocations: BTreeMap<Address, PoolAllocation>,
    /// For each stream with pending frees, an event that was recorded after the last one.
    free_events: BTreeMap<StreamId, Event>,
}

impl State {
    /// Makes memory available to all streams if `is_complete` holds for the event after its free.
    fn complete_frees(&mut self, is_complete: impl Fn(Event) -> bool) {
        for (stream, event) in self.free_events.extract_if(.., |_, event| is_complete(*event)) {
            driver::destroy_event(event);
            self.pools.values_mut().for_each(|pool| pool.free_list.complete_frees(stream));
        }
    }

    fn poll_frees(&mut self) {
        with_relaxed_capture(|| self.complete_frees(|event| driver::query_event(event) != Err(Status::NOT_READY)));
    }

    fn wait_for_frees(&mut self) {
        // SAFETY: the call takes no pointers.
        let wait = |event| unsafe { driver::call(cuEventSynchronize { event }) } != Err(Status::NOT_READY);
        with_relaxed_capture(|| self.complete_frees(wait));
    }

    fn remove_allocation(&mut self, address: Address, stream: Option<StreamId>) {
        if let Some(PoolAllocation { size, pool }) = self.allocations.remove(&address) {
            let pool = self.pools.entry(pool).or_default();
            pool.used_bytes -= size;
            pool.free_list.free(address..address + size.next_multiple_of(ALIGNMENT), stream);
        }
    }
}

fn get_stream_id(stream: Stream) -> CudaResult<StreamId> {
    // SAFETY: `id` is the only pointer.
    unsafe { driver::query(|id| cuStreamGetId { stream, id }) }
}

pub struct Pools {
    allocator: Arc<Allocator>,
    state: Mutex<State>,
}

impl Pools {
    pub fn new(allocator: Arc<Allocator>) -> Self {
        Self { allocator, state: Mutex::default() }
    }

    pub fn exclude_pool(&self, pool: Handle) {
        self.state.lock().excluded_pools.insert(pool);
    }

    pub fn is_excluded(&self, pool: Handle) -> bool {
        self.state.lock().excluded_pools.contains(&pool)
    }

    /// The pool's allocations outlive it.
    pub fn remove_pool(&self, pool: Handle) {
        let mut state = self.state.lock();
        state.excluded_pools.remove(&pool);
        state.pools.entry(pool).and_modify(|pool| pool.release_threshold = 0);
        drop(state);
        self.apply_release_thresholds();
    }

    /// `stream` must not be capturing.
    pub fn allocate(&self, handle: Handle, size: usize, stream: Stream) -> CudaResult<Address> {
        let padded_size = size.checked_next_multiple_of(ALIGNMENT).ok_or(Status::OUT_OF_MEMORY)?;
        let (stream, mut state) = (get_stream_id(stream)?, self.state.lock());
        let reuse = |state: &mut State| state.pools.entry(handle).or_default().free_list.allocate(padded_size, stream);
        let reused = reuse(&mut state).or_else(|| {
            state.poll_frees();
            reuse(&mut state)
        });
        let address = reused.map(Ok).unwrap_or_else(|| {
            let allocate = |size| with_relaxed_capture(|| self.allocator.allocate_segment(size));
            let segment = match allocate(padded_size.max(MIN_SEGMENT_BYTES)) {
                Err(Status::OUT_OF_MEMORY) if padded_size < MIN_SEGMENT_BYTES => allocate(padded_size),
                result => result,
            };
            state.pools.entry(handle).or_default().free_list.add_segment(segment?);
            reuse(&mut state).ok_or(Status::OUT_OF_MEMORY)
        })?;
        state.allocations.insert(address, PoolAllocation { size, pool: handle });
        let pool = state.pools.entry(handle).or_default();
        pool.used_bytes += size;
        pool.peak_used_bytes = pool.peak_used_bytes.max(pool.used_bytes);
        pool.peak_reserved_bytes = pool.peak_reserved_bytes.max(pool.free_list.reserved_bytes());
        Ok(address)
    }

    /// Returns the start of the allocation that contains `address`, and the allocation.
    pub fn find_allocation(&self, address: Address) -> Option<(Address, PoolAllocation)> {
        let state = self.state.lock();
        let (&start, &allocation) = state.allocations.range(..=address).next_back()?;
        (address - start < allocation.size).then_some((start, allocation))
    }

    pub fn contains(&self, address: Address) -> bool {
        self.state.lock().allocations.contains_key(&address)
    }

    /// Frees the allocation at `address` after the pending work of `stream`, which must not be capturing.
    pub fn free_in_stream(&self, address: Address, stream: Stream) -> CudaResult {
        let id = get_stream_id(stream)?;
        // Recording can block, so the lock is not held meanwhile. Each free therefore has an event of its own.
        // SAFETY: `context` is the only pointer.
        let event = unsafe {
            let context = driver::query(|context| cuStreamGetCtx { stream, context })?;
            let event = driver::with_context(context, driver::create_event)?;
            driver::call(cuEventRecord { event, stream }).inspect_err(|_| driver::destroy_event(event)).map(|()| event)
        }?;
        let mut state = self.state.lock();
        state.free_events.insert(id, event).into_iter().for_each(driver::destroy_event);
        state.remove_allocation(address, Some(id));
        Ok(())
    }

    /// No work may still use the allocation at `address`.
    pub fn free_now(&self, address: Address) {
        self.state.lock().remove_allocation(address, None);
    }

    pub fn wait_for_frees(&self) {
        self.state.lock().wait_for_frees();
    }

    /// Releases unused segments, down to the bytes that `get_keep_bytes` returns for each pool.
    fn trim_pools(&self, get_keep_bytes: impl Fn(Handle, &Pool) -> usize) {
        let mut state = self.state.lock();
        state.poll_frees();
        for (&handle, pool) in &mut state.pools {
            let keep_bytes = get_keep_bytes(handle, pool);
            while let Some(address) = pool.free_list.remove_unused_segment(keep_bytes) {
                with_relaxed_capture(|| self.allocator.free_segment(address));
            }
        }
    }

    pub fn trim_pool(&self, handle: Handle, keep_bytes: usize) {
        self.trim_pools(|other, _| if other == handle { keep_bytes } else { usize::MAX });
    }

    /// The driver does this at every synchronization. Here it waits until the difference could be observed.
    pub fn apply_release_thresholds(&self) {
        self.trim_pools(|_, pool| pool.release_threshold);
    }

    /// Waits for pending frees, and releases all unused segments. Returns `false` if nothing has changed.
    pub fn release_unused_memory(&self) -> bool {
        let summarize = |state: &State| {
            (state.free_events.len(), state.pools.values().map(|pool| pool.free_list.reserved_bytes()).sum::<usize>())
        };
        let previous = summarize(&self.state.lock());
        self.wait_for_frees();
        self.trim_pools(|_, _| 0);
        summarize(&self.state.lock()) != previous
    }

    /// Returns the amount to add to the driver's value of a 64-bit `attribute`, or `None` for other attributes.
    pub fn get_attribute(&self, handle: Handle, attribute: Enum) -> Option<usize> {
        self.apply_release_thresholds();
        let state = self.state.lock();
        let pool = state.pools.get(&handle)?;
        let values = [
            (CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, pool.free_list.reserved_bytes()),
            (CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, pool.peak_reserved_bytes),
            (CU_MEMPOOL_ATTR_USED_MEM_CURRENT, pool.used_bytes),
            (CU_MEMPOOL_ATTR_USED_MEM_HIGH, pool.peak_used_bytes),
        ];
        values.into_iter().find(|&(known, _)| known as Enum == attribute).map(|(_, value)| value)
    }

    /// Applies an `attribute` that the driver has accepted. `read_value` returns its value if that has 64 bits.
    pub fn set_attribute(&self, handle: Handle, attribute: Enum, read_value: impl FnOnce() -> usize) {
        let mut state = self.state.lock();
        let pool = state.pools.entry(handle).or_default();
        if attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD as Enum {
            pool.release_threshold = read_value();
        } else if attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH as Enum {
            pool.peak_reserved_bytes = pool.free_list.reserved_bytes();
        } else if attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH as Enum {
            pool.peak_used_bytes = pool.used_bytes;
        }
    }
}
