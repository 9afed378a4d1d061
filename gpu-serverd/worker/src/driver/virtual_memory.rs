//! Safe wrappers for the driver's virtual memory management.

use std::{
    ops::Range,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use outboard_calls::table::{prelude::*, *};

use super::library::{call, query};
use crate::error::CudaResult;

pub const LOCATION_DEVICE: Enum = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as Enum;
pub const READ_WRITE: Enum = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as Enum;
const HANDLE_TYPE_FD: Enum = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR.0;

/// `CUmemAllocationProp`, with integers in place of cudarc's enums.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Properties {
    kind: Enum,
    handle_types: Enum,
    pub location: Location,
    win32_metadata: usize,
    compression_and_rdma: [u8; 2],
    /// Not 0 for memory that backs sparse arrays.
    pub usage: u16,
    reserved: [u8; 4],
}

const _: () = assert!(size_of::<Properties>() == size_of::<sys::CUmemAllocationProp>());

impl Properties {
    /// Describes memory on `device` that can be exported as a file descriptor.
    pub fn new_exportable(device: Device) -> Self {
        let kind = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as Enum;
        Self {
            kind,
            handle_types: HANDLE_TYPE_FD,
            location: Location { kind: LOCATION_DEVICE, id: device },
            ..Self::default()
        }
    }

    pub fn is_exportable(&self) -> bool {
        self.handle_types != 0
    }
}

pub fn create_memory(size: usize, properties: &Properties) -> CudaResult<Handle> {
    let properties = In(std::ptr::from_ref(properties).cast_mut().cast());
    // SAFETY: `properties` has the driver's layout, and `handle` is the only output.
    unsafe { query(|handle| cuMemCreate { handle, size, properties, flags: 0 }) }
}

pub fn release_memory(handle: Handle) -> CudaResult {
    // SAFETY: the call takes no pointers.
    unsafe { call(cuMemRelease { handle }) }
}

pub fn map_memory(addresses: Range<Address>, offset: usize, handle: Handle) -> CudaResult {
    // SAFETY: the call takes no pointers.
    unsafe { call(cuMemMap { address: addresses.start, size: addresses.len(), offset, handle, flags: 0 }) }
}

pub fn unmap_memory(addresses: Range<Address>) -> CudaResult {
    // SAFETY: the call takes no pointers.
    unsafe { call(cuMemUnmap { address: addresses.start, size: addresses.len() }) }
}

pub fn set_access(addresses: Range<Address>, device: Device, flags: Enum) -> CudaResult {
    let access = [LOCATION_DEVICE, device.cast_unsigned(), flags];
    // SAFETY: the pointer refers to one descriptor.
    unsafe {
        call(cuMemSetAccess { address: addresses.start, size: addresses.len(), access: (&access).into(), count: 1 })
    }
}

/// Maps all `size` bytes of `handle` at new addresses, which `device` can read and write.
pub fn map_at_new_addresses(handle: Handle, size: usize, device: Device) -> CudaResult<Range<Address>> {
    // SAFETY: `address` is the only pointer.
    let start =
        unsafe { query(|address| cuMemAddressReserve { address, size, alignment: 0, address_hint: 0, flags: 0 }) }?;
    let addresses = start..start + size;
    let result =
        map_memory(addresses.clone(), 0, handle).and_then(|()| set_access(addresses.clone(), device, READ_WRITE));
    result.inspect_err(|_| unmap_and_free_addresses(addresses.clone())).map(|()| addresses)
}

/// Reverses [`map_at_new_addresses`].
pub fn unmap_and_free_addresses(addresses: Range<Address>) {
    let _ = unmap_memory(addresses.clone());
    // SAFETY: the call takes no pointers.
    let _ = unsafe { call(cuMemAddressFree { address: addresses.start, size: addresses.len() }) };
}

pub fn export_memory(handle: Handle) -> CudaResult<OwnedFd> {
    let build_call = |fd: Out<i32>| cuMemExportToShareableHandle {
        shared: Raw(fd.0.cast()),
        handle,
        kind: HANDLE_TYPE_FD,
        flags: 0,
    };
    // SAFETY: the driver writes a new descriptor, which the caller owns.
    unsafe { query(build_call).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn import_memory(fd: &OwnedFd) -> CudaResult<Handle> {
    let shared = fd.as_raw_fd().unsigned_abs() as usize;
    // SAFETY: `handle` is the only pointer.
    unsafe { query(|handle| cuMemImportFromShareableHandle { handle, shared, kind: HANDLE_TYPE_FD }) }
}
