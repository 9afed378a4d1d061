//! Internal calls that return driver data which no single driver call can put in a reply.

use std::{ffi::CStr, fs::File, hash::BuildHasher, os::fd::AsRawFd};

use nix::sys::memfd::{MFdFlags, memfd_create};
use outboard_calls::table::{prelude::*, *};

use crate::{driver, error::CudaResult, services::Services};

pub unsafe fn get_kernel_info(services: &Services, call: outboardGetKernelInfo) -> CudaResult {
    let function = call.function;
    // SAFETY: the driver returns NUL-terminated names, `call.parameters` has `call.capacity` elements, and the other
    // pointers refer to locals or to the request.
    unsafe {
        // A launch accepts a `CUfunction` or a `CUkernel`, and only the driver can distinguish them.
        let function_name = driver::query(|name| cuFuncGetName { name, function });
        let is_kernel = function_name.is_err();
        let name = function_name
            .or_else(|status| driver::query(|name| cuKernelGetName { name, kernel: function }).map_err(|_| status))?;
        let mut parameter_count = 0;
        while let Some(parameter) = get_parameter(function, is_kernel, parameter_count)? {
            if parameter_count < call.capacity {
                call.parameters.0.add(parameter_count).write(parameter);
            }
            parameter_count += 1;
        }
        call.description.write(KernelInfo {
            family: rustc_hash::FxBuildHasher.hash_one(CStr::from_ptr(name as _)),
            parameters: parameter_count,
            cluster: get_required_cluster_size(function, is_kernel),
        })?;
    }
    services.quota.kernels.check_after_lazy_load()
}

/// Returns `None` if `index` is past the last parameter.
fn get_parameter(function: Function, is_kernel: bool, index: usize) -> CudaResult<Option<Parameter>> {
    let mut parameter = Parameter::default();
    let (offset, size) = ((&mut parameter.offset).into(), (&mut parameter.size).into());
    // SAFETY: both pointers refer to a local.
    let result = unsafe {
        if is_kernel {
            driver::call(cuKernelGetParamInfo { kernel: function, index, offset, size })
        } else {
            driver::call(cuFuncGetParamInfo { function, index, offset, size })
        }
    };
    match result {
        Err(Status::INVALID_VALUE) => Ok(None),
        result => result.map(|()| Some(parameter)),
    }
}

fn get_required_cluster_size(function: Function, is_kernel: bool) -> [u32; 3] {
    [0, 1, 2].map(|axis| {
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH as Enum + axis;
        let size = match driver::get_current_device() {
            Ok(device) if is_kernel => driver::get_kernel_attribute(function, attribute, device),
            _ => driver::get_function_attribute(function, attribute),
        };
        size.map_or(0, i32::cast_unsigned)
    })
}

pub unsafe fn get_string_length(_: &Services, call: outboardGetStringLength) -> CudaResult {
    // SAFETY: the client passes a string that the driver returned, and the output is part of the request.
    unsafe { call.len.write(CStrPtr(call.text as _).read()?.count_bytes()) }
}

pub unsafe fn print_graph(_: &Services, call: outboardPrintGraph) -> CudaResult {
    // The driver prints only to a path, and the sandbox has no general-purpose directory.
    let file = memfd_create("graph", MFdFlags::empty()).map_err(|_| Status::OPERATING_SYSTEM)?;
    let path = format!("/proc/self/fd/{}\0", file.as_raw_fd());
    // SAFETY: `path` is NUL-terminated, and the client has allocated `call.capacity` bytes at `call.to`.
    unsafe {
        driver::call(cuGraphDebugDotPrint {
            graph: call.graph,
            path: CStrPtr(path.as_ptr().cast()),
            flags: call.flags,
        })?;
        let text = std::io::read_to_string(File::from(file)).map_err(|_| Status::OPERATING_SYSTEM)?;
        text.as_ptr().copy_to(call.to as _, text.len().min(call.capacity));
        call.len.write(text.len())
    }
}

pub unsafe fn call_export_table(_: &Services, call: outboardExportCall) -> CudaResult {
    type ExportedFunction = unsafe extern "C" fn(*mut u8, *mut u8, *mut u8) -> Status;
    // SAFETY: an export table starts with its size in bytes, and the client knows the signature of the slot.
    unsafe {
        // A worker has resolved only one of these two calls.
        let table = driver::query(|table| nvmlInternalGetExportTable { table, id: call.table })
            .or_else(|_| driver::query(|table| cuGetExportTable { table, id: call.table }))?
            as *const usize;
        if call.slot >= table.read() / size_of::<usize>() {
            return Err(Status::NOT_SUPPORTED);
        }
        let function = table.add(call.slot).cast::<Option<ExportedFunction>>().read().ok_or(Status::NOT_SUPPORTED)?;
        function(call.first.0, call.second.0, call.third.0).into_result()
    }
}
