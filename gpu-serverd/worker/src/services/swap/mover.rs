//! Copies physical memory between the GPU and the host buffer, and replaces it behind its addresses.
//!
//! Except where noted, the gate is closed and the GPU is idle. Each direction can be interrupted between two
//! allocations, so the buffer is used as a stack.

use std::sync::Arc;

use outboard_calls::table::{prelude::*, *};

use super::{
    allocator::{Allocator, DEVICE},
    host_buffer::HostBuffer,
    inventory::Inventory,
};
use crate::{
    daemon::Reservation,
    driver::{self, virtual_memory},
    error::CudaResult,
    process::exit_with_error,
};

/// Memory is released in batches of at least this size, so that another lease can swap in while this one swaps out.
const BATCH_BYTES: usize = 256 << 20;

#[derive(Clone, Copy)]
enum Direction {
    ToHost,
    ToDevice,
}

#[derive(Clone, Copy)]
struct Resources {
    /// Also the context in which the buffer is pinned.
    context: Context,
    /// One batch is copied while the previous one is released.
    streams: [Stream; 2],
}

pub struct Mover {
    allocator: Arc<Allocator>,
    buffer: HostBuffer,
    resources: Option<Resources>,
    /// The swapped allocations, in the order of their data in the buffer.
    swapped_handles: Vec<Handle>,
}

impl Mover {
    pub fn new(allocator: Arc<Allocator>) -> Self {
        Self { allocator, buffer: HostBuffer::default(), resources: None, swapped_handles: Vec::new() }
    }

    fn get_required_bytes(&self) -> usize {
        self.allocator.swap_account().get_sizes().physical.try_into().unwrap_or(usize::MAX)
    }

    /// Also the offset in the buffer at which the next allocation is stored.
    fn get_swapped_bytes(&self) -> usize {
        self.allocator.swap_account().get_sizes().swapped_physical.try_into().unwrap_or(usize::MAX)
    }

    fn get_or_create_resources(&mut self) -> CudaResult<Resources> {
        if let Some(resources) = self.resources {
            return Ok(resources);
        }
        let context = *self.allocator.list_contexts().first().ok_or(Status::INVALID_CONTEXT)?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: `created` is the only pointer.
        let create_stream = || unsafe { driver::query(|created| cuStreamCreate { created, flags }) };
        let streams = driver::with_context(context, || Ok([create_stream()?, create_stream()?]))?;
        Ok(*self.resources.insert(Resources { context, streams }))
    }

    /// Must precede any call that can destroy a context. All memory is resident then, and the gate is open.
    pub fn release_driver_objects(&mut self) {
        let Some(Resources { context, streams }) = self.resources.take() else { return };
        let _ = driver::with_context(context, || {
            driver::with_relaxed_capture(|| self.buffer.shrink_to(0));
            // SAFETY: the call takes no pointers.
            streams.into_iter().try_for_each(|stream| unsafe { driver::call(cuStreamDestroy_v2 { stream }) })
        });
    }

    pub fn is_buffer_ready(&self) -> bool {
        self.buffer.pinned_bytes() >= self.get_required_bytes()
    }

    /// The gate may be open.
    pub fn allocate_buffer(&mut self) -> CudaResult {
        self.buffer.allocate_chunks(self.get_required_bytes())
    }

    /// Frees the part of the buffer that is no longer needed, or pins some more of it.
    pub fn adjust_buffer(&mut self) -> CudaResult {
        let required_bytes = self.get_required_bytes();
        if required_bytes == 0 && self.resources.is_none() {
            return Ok(());
        }
        driver::with_context(self.get_or_create_resources()?.context, || {
            self.buffer.shrink_to(required_bytes);
            self.buffer.pin_chunk()
        })
    }

    /// Enqueues the copy between the resident allocation `handle` and the buffer at `offset`.
    fn enqueue_copy(
        &self,
        inventory: &Inventory,
        handle: Handle,
        offset: usize,
        direction: Direction,
        stream: Stream,
    ) -> CudaResult {
        let memory = &inventory.physical[&handle];
        let copy_at = |mut address: Address| {
            self.buffer.iter_pieces(offset..offset + memory.size).try_for_each(|piece| {
                let (device, host, len) = (address, piece.start, piece.len());
                address += len;
                // SAFETY: the piece is pinned, and stays so until the stream has been synchronized.
                unsafe {
                    match direction {
                        Direction::ToHost => driver::call(cuMemcpyDtoHAsync_v2 { to: host, from: device, len, stream }),
                        Direction::ToDevice => {
                            driver::call(cuMemcpyHtoDAsync_v2 { to: device, from: host, len, stream })
                        }
                    }
                }
            })
        };
        if let Some(address) = inventory.find_copy_address(memory) {
            return copy_at(address);
        }
        let driver_handle = memory.driver_handle.ok_or(Status::INVALID_HANDLE)?;
        let addresses = virtual_memory::map_at_new_addresses(driver_handle, memory.size, DEVICE)?;
        let result = copy_at(addresses.start).and(driver::synchronize_stream(stream));
        virtual_memory::unmap_and_free_addresses(addresses);
        result
    }

    /// Swapped memory still counts against the lease's limit.
    fn publish_reservation(&self) {
        self.allocator.account().set_reserved_bytes(Reservation::Swapped, self.get_swapped_bytes() as u64);
    }

    /// Swaps out all physical memory, while `should_continue` holds. The buffer must be ready.
    pub fn swap_out(&mut self, should_continue: impl Fn() -> bool) -> CudaResult {
        let allocator = self.allocator.clone();
        let mut inventory = allocator.inventory.lock();
        let movable =
            inventory.physical.iter().filter(|(_, memory)| memory.driver_handle.is_some() && !memory.is_exported);
        let remaining: Vec<_> = movable.map(|(&handle, memory)| (handle, memory.size)).collect();
        let Some(Resources { context, mut streams }) = self.resources.filter(|_| !remaining.is_empty()) else {
            return Ok(());
        };
        let (mut remaining, mut offset, mut previous_batch) =
            (remaining.into_iter(), self.get_swapped_bytes(), Vec::new());
        driver::with_context(context, || {
            let result = (|| loop {
                let (mut batch, batch_end) = (Vec::new(), offset + BATCH_BYTES);
                while let Some((handle, size)) =
                    (offset < batch_end && should_continue()).then(|| remaining.next()).flatten()
                {
                    self.enqueue_copy(&inventory, handle, offset, Direction::ToHost, streams[0])?;
                    batch.push(handle);
                    offset += size;
                }
                driver::synchronize_stream(streams[1])?;
                previous_batch.iter().for_each(|&handle| self.release_allocation(&mut inventory, handle));
                if batch.is_empty() {
                    return Ok(());
                }
                previous_batch = batch;
                streams.reverse();
            })();
            streams.into_iter().for_each(|stream| _ = driver::synchronize_stream(stream));
            result
        })
    }

    /// Frees the GPU memory of `handle`, whose data is at the top of the buffer. The driver clears it before reuse.
    fn release_allocation(&mut self, inventory: &mut Inventory, handle: Handle) {
        let mappings = inventory.list_mappings(&inventory.physical[&handle]);
        let memory = inventory.physical.get_mut(&handle).expect("the gate is closed");
        let driver_handle = memory.driver_handle.take().expect("the allocation is resident");
        let result = mappings.into_iter().try_for_each(|(addresses, _)| virtual_memory::unmap_memory(addresses));
        if let Err(status) = result.and_then(|()| virtual_memory::release_memory(driver_handle)) {
            exit_with_error(format_args!("cannot release swapped memory: {status}"));
        }
        self.swapped_handles.push(handle);
        self.allocator.swap_account().update_sizes(|sizes| sizes.swapped_physical += memory.size as u64);
        self.publish_reservation();
    }

    /// Swaps in physical memory for as long as `claim` grants the size of the next allocation. Returns `OUT_OF_MEMORY` if
    /// the GPU is full, which leaves the remainder swapped out.
    pub fn swap_in(&mut self, claim: impl Fn(u64) -> bool) -> CudaResult {
        let Some(Resources { context, streams: [stream, _] }) = self.resources else { return Ok(()) };
        let allocator = self.allocator.clone();
        let mut inventory = allocator.inventory.lock();
        driver::with_context(context, || {
            let mut result = Ok(());
            while let Some(&handle) = self.swapped_handles.last()
                && result.is_ok()
                && claim(inventory.physical[&handle].size as u64)
            {
                result = self.restore_allocation(&mut inventory, handle, stream);
                self.publish_reservation();
            }
            driver::synchronize_stream(stream).and(result)
        })
    }

    /// The allocation has already been subtracted from the swapped bytes. On failure it is added again.
    fn restore_allocation(&mut self, inventory: &mut Inventory, handle: Handle, stream: Stream) -> CudaResult {
        let (mappings, offset) = (inventory.list_mappings(&inventory.physical[&handle]), self.get_swapped_bytes());
        let memory = inventory.physical.get_mut(&handle).expect("the gate is closed");
        let size = memory.size as u64;
        let result = virtual_memory::create_memory(memory.size, &memory.properties).and_then(|driver_handle| {
            inventory.physical.entry(handle).and_modify(|memory| memory.driver_handle = Some(driver_handle));
            for (addresses, offset) in mappings.iter().cloned() {
                virtual_memory::map_memory(addresses.clone(), offset, driver_handle)?;
                for (run, &flags) in inventory.access.overlapping(&addresses).filter(|&(_, &flags)| flags != 0) {
                    virtual_memory::set_access(
                        run.start.max(addresses.start)..run.end.min(addresses.end),
                        DEVICE,
                        flags,
                    )?;
                }
            }
            self.enqueue_copy(inventory, handle, offset, Direction::ToDevice, stream)
        });
        if result.is_ok() {
            self.swapped_handles.pop();
            return result;
        }
        if let Some(driver_handle) = inventory.physical.get_mut(&handle).and_then(|memory| memory.driver_handle.take())
        {
            let _ = driver::synchronize_stream(stream);
            mappings.into_iter().for_each(|(addresses, _)| _ = virtual_memory::unmap_memory(addresses));
            let _ = virtual_memory::release_memory(driver_handle);
        }
        self.allocator.swap_account().update_sizes(|sizes| sizes.swapped_physical += size);
        result
    }

    /// Migrates managed `allocations` to the host. The GPU's page faults bring them back.
    pub fn evict_managed(&mut self, allocations: &[(Address, u64)]) -> CudaResult {
        // A context's managed memory ends with it, without being freed.
        if allocations.is_empty() || self.allocator.list_contexts().is_empty() {
            return Ok(());
        }
        let Resources { context, streams: [stream, _] } = self.get_or_create_resources()?;
        let location = Location { kind: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST as Enum, id: 0 };
        driver::with_context(context, || {
            for &(address, bytes) in allocations {
                let size = bytes.try_into().unwrap_or(usize::MAX);
                // SAFETY: the call takes no pointers.
                match unsafe { driver::call(cuMemPrefetchAsync_v2 { address, size, location, flags: 0, stream }) } {
                    Ok(()) | Err(Status::INVALID_VALUE) => {}
                    error => return error,
                }
            }
            driver::synchronize_stream(stream)
        })
    }
}
