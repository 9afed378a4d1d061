//! Classifies the addresses in copies and memsets.

use outboard_calls::{Status, table::cuMemGetAddressRange_v2, types::Address};

use crate::{
    call::call_context::CallContext,
    error::CudaResult,
    memory::regions::{RegionKind, Sharing},
    worker::WorkerConnection,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MemoryKind {
    /// The GPU can access it.
    Remote {
        /// The address in the worker.
        address: usize,
        /// The driver is certain to accept the range.
        is_valid: bool,
        /// The CPU can access it too.
        is_host: bool,
    },
    /// Pinned memory that is not mapped for the GPU. The worker's buffer for it is at this address.
    CopyOnly(usize),
    Pageable,
}

impl MemoryKind {
    /// Classifies `len` bytes at `address`. If `may_be_host` is false, the GPU is to access them directly: copy-only
    /// memory is mapped for it, and an unknown address is left for the driver to reject.
    #[inline]
    pub fn classify(cx: &CallContext, address: usize, len: usize, may_be_host: bool) -> CudaResult<Self> {
        Self::classify_all(cx, [address], len, [may_be_host]).map(|[kind]| kind)
    }

    /// Like [`Self::classify`], for several ranges with one lock acquisition.
    #[inline]
    pub fn classify_all<const N: usize>(
        cx: &CallContext,
        addresses: [usize; N],
        len: usize,
        may_be_host: [bool; N],
    ) -> CudaResult<[Self; N]> {
        let is_allocated = cx.worker.allocations.check_ranges(cx.context_handle(), addresses, len);
        let mut locations = addresses.map(|address| Self::Remote { address, is_valid: true, is_host: false });
        for index in (0..N).filter(|&index| !is_allocated[index]) {
            locations[index] = Self::classify_unallocated(cx, addresses[index], len, may_be_host[index])?;
        }
        Ok(locations)
    }

    fn classify_unallocated(cx: &CallContext, address: usize, len: usize, may_be_host: bool) -> CudaResult<Self> {
        let Some(region) = cx.worker.regions.get_for_copy(address) else {
            let is_pageable = may_be_host && address != 0 && !is_remote_address(cx, address);
            return Ok(if is_pageable {
                Self::Pageable
            } else {
                Self::Remote { address, is_valid: false, is_host: false }
            });
        };
        let offset = address - region.local;
        if region.kind == RegionKind::DriverHost {
            // A range may span several mappings, and the GPU may lack access to them.
            return Ok(Self::Remote { address, is_valid: false, is_host: true });
        }
        if len > region.len - offset {
            return Err(Status::INVALID_VALUE);
        }
        match region.sharing {
            Sharing::CopyOnly if may_be_host => return Ok(Self::CopyOnly(region.driver_address() + offset)),
            Sharing::CopyOnly => cx.worker.memory.map_for_kernels(region.local)?,
            Sharing::Coherent | Sharing::SamePages => {}
        }
        Ok(Self::Remote { address: region.remote + offset, is_valid: true, is_host: true })
    }

    /// Like [`Self::classify`] with `may_be_host`, for a copy in a graph. That runs at each launch with no call to
    /// intercept, so copy-only memory is mapped for the GPU.
    pub fn classify_for_graph(cx: &CallContext, address: usize, len: usize) -> CudaResult<Self> {
        match Self::classify(cx, address, len, true)? {
            Self::CopyOnly(_) => Self::classify(cx, address, len, false),
            kind => Ok(kind),
        }
    }
}

/// Whether `address` belongs to this call's worker or to another worker's device, and so cannot be application memory.
#[inline]
pub fn is_remote_address(cx: &CallContext, address: usize) -> bool {
    let is_device_address =
        |other: &WorkerConnection| !other.window.arena().contains(&address) && other.regions.get(address).is_none();
    cx.worker.window.addresses().contains(&address)
        || cx.worker.allocations.is_reserved(address)
        || cx.workers.find_by_window(address).is_some_and(is_device_address)
}

/// Fails unless the driver would accept `len` bytes of device memory at `address` in a copy.
pub fn validate_device_range(cx: &CallContext, address: Address, len: usize) -> CudaResult {
    if cx.worker.allocations.check_ranges(cx.context_handle(), [address], len) == [true] {
        return Ok(());
    }
    let (mut base, mut size) = (0, 0);
    // SAFETY: the pointers are to locals.
    match unsafe { cx.call(cuMemGetAddressRange_v2 { base: (&mut base).into(), size: (&mut size).into(), address }) } {
        Ok(()) if len <= base + size - address => Ok(()),
        Ok(()) | Err(Status::NOT_FOUND) => Err(Status::INVALID_VALUE),
        Err(status) => Err(status),
    }
}
