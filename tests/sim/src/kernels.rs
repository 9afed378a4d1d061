//! The CPU builds of the test kernels, which `cpu/registry.cpp` lists.

use std::ffi::{CStr, c_char};

use crate::abi::Address;
use crate::error::{LAUNCH_FAILED, Status, require};

#[repr(C)]
pub struct Parameter {
    pub offset: usize,
    pub size: usize,
}

#[repr(transparent)]
pub struct StaticName(*const c_char);

// SAFETY: a name points to a string literal.
unsafe impl Sync for StaticName {}

impl StaticName {
    pub fn get(&self) -> &'static CStr {
        // SAFETY: a name points to a string literal.
        unsafe { CStr::from_ptr(self.0) }
    }
}

#[repr(C)]
pub struct KernelCode {
    pub name: StaticName,
    parameters: Address,
    parameter_count: usize,
    run_thread: Address,
}

#[repr(C)]
pub struct Global {
    pub name: StaticName,
    pub bytes: usize,
}

unsafe extern "C" {
    safe fn sim_get_kernel(index: usize) -> Option<&'static KernelCode>;
    safe fn sim_get_global(index: usize) -> Option<&'static Global>;
    fn sim_run_kernel(
        code: &KernelCode,
        grid: &[u32; 3],
        block: &[u32; 3],
        arguments: *const u8,
        globals: *const Address,
    ) -> bool;
}

pub fn list_kernels() -> impl Iterator<Item = &'static KernelCode> {
    (0..).map_while(|index| sim_get_kernel(index))
}

pub fn list_globals() -> impl Iterator<Item = &'static Global> {
    (0..).map_while(|index| sim_get_global(index))
}

impl KernelCode {
    pub fn parameters(&self) -> &'static [Parameter] {
        // SAFETY: the registry points to a constant array of this length.
        unsafe { std::slice::from_raw_parts(self.parameters as *const Parameter, self.parameter_count) }
    }

    pub fn argument_bytes(&self) -> usize {
        self.parameters().last().map_or(0, |last| last.offset + last.size)
    }

    pub fn run(&self, grid: [u32; 3], block: [u32; 3], arguments: &[u8], global_addresses: &[Address]) -> Status {
        assert!(arguments.len() >= self.argument_bytes() && global_addresses.len() == list_globals().count());
        // SAFETY: both arrays are long enough, and the launching program guarantees the pointers among the arguments.
        require(
            unsafe { sim_run_kernel(self, &grid, &block, arguments.as_ptr(), global_addresses.as_ptr()) },
            LAUNCH_FAILED,
        )
    }
}
