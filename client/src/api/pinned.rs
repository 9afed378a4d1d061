//! Pinned host memory: allocated in the arena, or the application's own memory with a copy in the worker.

use std::ops::Range;

use outboard_calls::{Status, sys, table::*};

use crate::{
    call::call_context::CallContext,
    error::CudaResult,
    memory::regions::{HostRegion, RegionKind, Sharing},
    state::arena::{ArenaAllocation, PAGE_SIZE},
    transfer::buffers,
};

const ALLOCATION_FLAGS: u32 =
    sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP | sys::CU_MEMHOSTALLOC_WRITECOMBINED;
const REGISTRATION_FLAGS: u32 =
    sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP | sys::CU_MEMHOSTREGISTER_READ_ONLY;

/// Pinned memory of up to this size is always accessible to kernels. A larger buffer is usually only copied, which is
/// faster while it is not kept coherent.
const MAX_ALWAYS_MAPPED_BYTES: usize = 256 << 10;

fn should_map_for_kernels(len: usize, is_mapped: bool) -> bool {
    is_mapped
        || len <= MAX_ALWAYS_MAPPED_BYTES
        || std::env::var_os("OUTBOARD_MAP_PINNED").is_some_and(|value| value == "1")
}

/// Allocates and pins a buffer in the worker for `len` bytes that start at the page offset of `local`. Returns the
/// allocation and the address of the first byte.
fn allocate_worker_buffer(cx: &CallContext, local: usize, len: usize) -> CudaResult<(ArenaAllocation, usize)> {
    let allocation = cx.allocate_arena(len.saturating_add(local % PAGE_SIZE))?;
    let address = allocation.address + local % PAGE_SIZE;
    buffers::pin_memory(cx, address, len, false).map(|()| (allocation, address))
}

/// Allocates `len` bytes of pinned memory of `kind`, and returns their address. With `is_mapped`, kernels will use them.
pub fn allocate_region(
    cx: &CallContext,
    kind: RegionKind,
    len: usize,
    flags: u32,
    is_mapped: bool,
) -> CudaResult<usize> {
    let (context, memory) = (cx.require_context()?.handle, cx.allocate_arena(len)?);
    let (pages, shares_memory) = (memory.pages(), cx.worker.session.kind.shares_memory());
    let mut region = HostRegion { flags, ..HostRegion::new(kind, pages.start..pages.start + len, context) };
    let mut backing = vec![memory];
    region.is_for_kernels = should_map_for_kernels(len, is_mapped);
    if shares_memory || region.is_for_kernels {
        buffers::pin_memory(cx, region.remote, len, false)?;
        region.sharing = if shares_memory { Sharing::SamePages } else { Sharing::Coherent };
    } else {
        let (buffer, address) = allocate_worker_buffer(cx, region.local, len)?;
        backing.push(buffer);
        (region.sharing, region.copy_address) = (Sharing::CopyOnly, Some(address));
    }
    // SAFETY: the pages belong to the region, and the advice changes no contents.
    unsafe {
        if region.sharing != Sharing::Coherent {
            // Native pinned memory is populated from the start. A read fault maps 16 shared pages at a time. If the
            // advice fails, the pages are populated on first use.
            let advice = if shares_memory { libc::MADV_POPULATE_READ } else { libc::MADV_POPULATE_WRITE };
            libc::madvise(pages.start as _, pages.len(), advice);
        }
        cx.worker.memory.add_region(region, backing)?;
    }
    Ok(region.local)
}

/// Gives the application's memory at `addresses` a copy in the worker, at the same addresses if those are free there.
///
/// # Safety
/// The memory stays mapped until the region is freed, and overlaps no other region.
unsafe fn register_region(cx: &CallContext, addresses: Range<usize>, flags: u32) -> CudaResult {
    let mut region =
        HostRegion { flags, ..HostRegion::new(RegionKind::Registered, addresses, cx.require_context()?.handle) };
    let (HostRegion { local, len, .. }, is_mapped) = (region, flags & sys::CU_MEMHOSTREGISTER_DEVICEMAP != 0);
    let has_same_address =
        cx.wait(cx.build_request(outboardMapPages { address: local, len })?.without_pointer_scan()).is_ok();
    if has_same_address && should_map_for_kernels(len, is_mapped) {
        buffers::pin_memory(cx, local, len, false)?;
        return cx.worker.memory.add_region(region, Vec::new());
    }
    let (buffer, address) = allocate_worker_buffer(cx, local, len)?;
    if has_same_address {
        (region.sharing, region.copy_address) = (Sharing::CopyOnly, Some(address));
    } else {
        log::info!(
            "the worker uses the addresses of registered memory at {local:#x}, so kernels need its device pointer"
        );
        region.remote = address;
    }
    cx.worker.memory.add_region(region, vec![buffer])
}

/// Unpins and frees the region of `kind` that starts at `address`.
pub unsafe fn free_region(cx: &CallContext, address: usize, kind: RegionKind) -> CudaResult {
    let region =
        cx.worker.regions.get_by_start(address).filter(|region| region.kind == kind).ok_or(Status::INVALID_VALUE)?;
    for address in region.copy_address.into_iter().chain((region.sharing != Sharing::CopyOnly).then_some(region.remote))
    {
        // This waits for the GPU, and makes its writes visible.
        cx.wait(cx.build_request(cuMemHostUnregister { address })?.without_pointer_scan())?;
    }
    cx.worker.remove_region(&region)
}

pub unsafe fn allocate(cx: &CallContext, call: cuMemHostAlloc) -> CudaResult {
    cx.require_context()?;
    if call.flags & !ALLOCATION_FLAGS != 0 || call.address.0.is_null() {
        return Err(Status::INVALID_VALUE);
    }
    let is_mapped = call.flags & sys::CU_MEMHOSTALLOC_DEVICEMAP != 0;
    call.address.write(if call.size == 0 {
        0
    } else {
        allocate_region(cx, RegionKind::Pinned, call.size, call.flags, is_mapped)?
    })
}

pub unsafe fn allocate_default(cx: &CallContext, cuMemAllocHost_v2 { address, size }: cuMemAllocHost_v2) -> CudaResult {
    allocate(cx, cuMemHostAlloc { address, size, flags: 0 })
}

pub unsafe fn free(cx: &CallContext, call: cuMemFreeHost) -> CudaResult {
    if call.address == 0 { Ok(()) } else { free_region(cx, call.address, RegionKind::Pinned) }
}

/// Whether this process can read `len` bytes at `address`, and write them if `needs_write`. It never faults.
fn is_accessible(address: usize, len: usize, needs_write: bool) -> bool {
    let start = address / PAGE_SIZE * PAGE_SIZE;
    let advice = if needs_write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: neither call changes the memory's contents. Kernels before 5.14 reject the advice, so `msync` is used there.
    unsafe {
        libc::madvise(start as _, address + len - start, advice) == 0
            || (libc::madvise(std::ptr::null_mut(), 0, advice) != 0
                && libc::msync(start as _, address + len - start, libc::MS_ASYNC) == 0)
    }
}

pub unsafe fn register(
    cx: &CallContext,
    cuMemHostRegister_v2 { address, size, flags }: cuMemHostRegister_v2,
) -> CudaResult {
    cx.require_context()?;
    if flags & sys::CU_MEMHOSTREGISTER_IOMEMORY != 0 {
        return Err(cx.report_unsupported("registering I/O memory", "the GPU is in another machine"));
    }
    let end = address.checked_add(size).filter(|_| address != 0 && size != 0 && flags & !REGISTRATION_FLAGS == 0);
    match cx.worker.regions.find_overlapping(address..end.ok_or(Status::INVALID_VALUE)?) {
        Some(other) if other.kind == RegionKind::Registered => Err(Status::ALREADY_REGISTERED),
        None if is_accessible(address, size, flags & sys::CU_MEMHOSTREGISTER_READ_ONLY == 0) => {
            register_region(cx, address..address + size, flags)
        }
        _ => Err(Status::INVALID_VALUE),
    }
}

pub unsafe fn unregister(cx: &CallContext, call: cuMemHostUnregister) -> CudaResult {
    if call.address != 0 && cx.worker.regions.get(call.address).is_none() {
        return Err(Status::NOT_REGISTERED);
    }
    free_region(cx, call.address, RegionKind::Registered)
}

pub unsafe fn get_device_pointer(cx: &CallContext, call: cuMemHostGetDevicePointer_v2) -> CudaResult {
    cx.require_context()?;
    let region = cx.worker.regions.get(call.host).filter(|_| call.flags == 0).ok_or(Status::INVALID_VALUE)?;
    cx.worker.memory.map_for_kernels(region.local)?;
    call.device.write(region.remote + (call.host - region.local))
}

pub unsafe fn get_flags(cx: &CallContext, call: cuMemHostGetFlags) -> CudaResult {
    cx.require_context()?;
    let region = cx.worker.regions.get(call.host).filter(|region| !region.is_managed()).ok_or(Status::INVALID_VALUE)?;
    // With unified addressing, all pinned memory is mapped.
    call.flags.write(region.flags | sys::CU_MEMHOSTALLOC_DEVICEMAP)
}
