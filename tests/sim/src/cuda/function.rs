//! `CUkernel` and `CUfunction`: their names, parameters, attributes and occupancy.

use std::ffi::c_char;

use crate::abi::{Handle, Out};
use crate::attributes::*;
use crate::error::*;
use crate::kernels::KernelCode;
use crate::state::*;

// Values of `CUfunction_attribute`.
pub const MAX_DYNAMIC_SHARED_BYTES: u32 = 8;
const SHARED_MEMORY_CARVEOUT: u32 = 9;

fn set_override(overrides: &mut AttributeOverrides, attribute: u32, value: i32) -> Status {
    let valid_values = match attribute {
        MAX_DYNAMIC_SHARED_BYTES => 0..=SHARED_PER_BLOCK_OPT_IN,
        SHARED_MEMORY_CARVEOUT => -1..=100,
        11..=13 => 0..=16, // required cluster size
        14 => 0..=1,       // non-portable cluster sizes
        15 => 0..=2,       // cluster scheduling policy
        _ => return Err(INVALID_VALUE),
    };
    require(valid_values.contains(&value), INVALID_VALUE)?;
    overrides.insert(attribute, value);
    Ok(())
}

fn get_override_or_default(overrides: &AttributeOverrides, attribute: u32) -> Result<i32> {
    let default = match attribute {
        0 => MAX_THREADS_PER_BLOCK,
        4 => 16, // registers
        5 | 6 => COMPUTE_CAPABILITY.0 * 10 + COMPUTE_CAPABILITY.1,
        MAX_DYNAMIC_SHARED_BYTES => SHARED_PER_BLOCK,
        SHARED_MEMORY_CARVEOUT => -1,
        1..=3 | 7 | 10..=15 => 0,
        _ => return Err(INVALID_VALUE),
    };
    Ok(overrides.get(&attribute).copied().unwrap_or(default))
}

impl Driver {
    /// Returns the function for `context`, in a call whose `handle` can be a `CUfunction` or a `CUkernel`.
    pub fn resolve_function(&mut self, handle: Handle, context: Handle) -> Result<Handle> {
        match self.get_function(handle) {
            Ok(function) => require(self.modules[&function.module].context == context, INVALID_HANDLE).and(Ok(handle)),
            Err(_) => self.load_kernel_function(handle, context),
        }
    }

    /// A value set on the function overrides one set on its kernel, in either order.
    pub fn get_function_attribute(&self, function: Handle, attribute: u32) -> Result<i32> {
        let function = self.get_function(function)?;
        let overrides = match function.kernel {
            Some(kernel) if !function.attributes.contains_key(&attribute) => &self.get_kernel(kernel)?.attributes,
            _ => &function.attributes,
        };
        get_override_or_default(overrides, attribute)
    }

    /// Returns the number of blocks that fit on one multiprocessor.
    pub fn compute_occupancy(&self, function: Handle, block_size: i32, shared_bytes: usize) -> Result<i32> {
        require(block_size > 0, INVALID_VALUE)?;
        let shared_bytes = i32::try_from(shared_bytes).unwrap_or(i32::MAX);
        if block_size > MAX_THREADS_PER_BLOCK
            || shared_bytes > self.get_function_attribute(function, MAX_DYNAMIC_SHARED_BYTES)?
        {
            return Ok(0);
        }
        let thread_limit = THREADS_PER_MULTIPROCESSOR / WARP_SIZE / ((block_size + WARP_SIZE - 1) / WARP_SIZE);
        let memory_limit = SHARED_PER_MULTIPROCESSOR / (shared_bytes + SHARED_RESERVED_PER_BLOCK);
        Ok(thread_limit.min(memory_limit).min(BLOCKS_PER_MULTIPROCESSOR))
    }
}

fn write_parameter_info(code: &KernelCode, index: usize, offset: Out<usize>, size: Out<usize>) -> Status {
    let parameter = code.parameters().get(index).ok_or(INVALID_VALUE)?;
    size.set_if_non_null(parameter.size);
    offset.set(parameter.offset)
}

fn write_occupancy(blocks: Out<i32>, handle: Handle, block_size: i32, shared_bytes: usize) -> Status {
    let mut driver = lock_driver()?;
    let context = driver.get_current_context()?;
    let function = driver.resolve_function(handle, context)?;
    blocks.set(driver.compute_occupancy(function, block_size, shared_bytes)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuKernelGetFunction(function: Out<Handle>, kernel: Handle) -> Status {
    let mut driver = lock_driver()?;
    let context = driver.get_current_context()?;
    function.set(driver.load_kernel_function(kernel, context)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuKernelGetLibrary(library: Out<Handle>, kernel: Handle) -> Status {
    library.set(lock_driver()?.get_kernel(kernel)?.library)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFuncGetModule(module: Out<Handle>, function: Handle) -> Status {
    module.set(lock_driver()?.get_function(function)?.module)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuKernelGetName(name: Out<*const c_char>, kernel: Handle) -> Status {
    name.set(lock_driver()?.get_kernel(kernel)?.code.name.get().as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFuncGetName(name: Out<*const c_char>, function: Handle) -> Status {
    name.set(lock_driver()?.get_function(function)?.code.name.get().as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuKernelGetParamInfo(kernel: Handle, index: usize, offset: Out<usize>, size: Out<usize>) -> Status {
    write_parameter_info(lock_driver()?.get_kernel(kernel)?.code, index, offset, size)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFuncGetParamInfo(function: Handle, index: usize, offset: Out<usize>, size: Out<usize>) -> Status {
    write_parameter_info(lock_driver()?.get_function(function)?.code, index, offset, size)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuKernelGetAttribute(value: Out<i32>, attribute: u32, kernel: Handle, device: i32) -> Status {
    value.set(get_override_or_default(&lock_driver_for_device(device)?.get_kernel(kernel)?.attributes, attribute)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFuncGetAttribute(value: Out<i32>, attribute: u32, function: Handle) -> Status {
    value.set(lock_driver()?.get_function_attribute(function, attribute)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuKernelSetAttribute(attribute: u32, value: i32, kernel: Handle, device: i32) -> Status {
    set_override(
        &mut lock_driver_for_device(device)?.kernels.get_mut(&kernel).ok_or(INVALID_HANDLE)?.attributes,
        attribute,
        value,
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> Status {
    set_override(&mut lock_driver()?.functions.get_mut(&function).ok_or(INVALID_HANDLE)?.attributes, attribute, value)
}

/// A cache configuration is a preference, which a device may ignore.
#[unsafe(no_mangle)]
pub extern "C" fn cuKernelSetCacheConfig(kernel: Handle, config: u32, device: i32) -> Status {
    lock_driver_for_device(device)?.get_kernel(kernel).and(require(config <= 3, INVALID_VALUE))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFuncSetCacheConfig(function: Handle, config: u32) -> Status {
    lock_driver()?.get_function(function).and(require(config <= 3, INVALID_VALUE))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: Out<i32>,
    function: Handle,
    block_size: i32,
    shared_bytes: usize,
) -> Status {
    write_occupancy(blocks, function, block_size, shared_bytes)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    blocks: Out<i32>,
    function: Handle,
    block_size: i32,
    shared_bytes: usize,
    flags: u32,
) -> Status {
    require(flags <= 1, INVALID_VALUE)?;
    write_occupancy(blocks, function, block_size, shared_bytes)
}
