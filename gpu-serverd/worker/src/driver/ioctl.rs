//! Interposes the C library's `ioctl`, through which NVIDIA's libraries call their kernel driver.
//!
//! The linker exports this definition because the C library has one too. Other programs in the same executable set no
//! hook, so their calls only reach the kernel.

use std::{
    ffi::{c_int, c_ulong, c_void},
    sync::OnceLock,
};

use anyhow::ensure;

pub const CONTROL_REQUEST: c_ulong = nix::request_code_readwrite!(b'F', 0x2a, size_of::<ControlParameters>());

/// `NVOS54_PARAMETERS` in NVIDIA's open kernel modules.
#[repr(C)]
pub struct ControlParameters {
    pub client: u32,
    pub object: u32,
    pub command: u32,
    pub flags: u32,
    pub parameters: *mut u32,
    pub parameters_len: u32,
    pub status: u32,
}

pub type IoctlFunction = unsafe fn(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int;

static HOOK: OnceLock<IoctlFunction> = OnceLock::new();

/// Makes `hook` receive every later `ioctl` of this process.
pub fn set_hook(hook: IoctlFunction) -> anyhow::Result<()> {
    // SAFETY: the name is a C string, and the result is only compared.
    let resolved = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"ioctl".as_ptr()) };
    ensure!(resolved == ioctl as *mut c_void, "this executable was linked without exporting ioctl");
    HOOK.get_or_init(|| hook);
    Ok(())
}

/// Makes the system call.
///
/// # Safety
/// `argument` is valid for `request`.
pub unsafe fn call_kernel(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: guaranteed by the caller.
    unsafe { libc::syscall(libc::SYS_ioctl, fd, request, argument) }.try_into().unwrap_or(-1)
}

/// On x86-64, a variadic caller passes `argument` in the same register.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the caller meets the requirements of `ioctl`.
    unsafe { HOOK.get().copied().unwrap_or(call_kernel)(fd, request, argument) }
}
