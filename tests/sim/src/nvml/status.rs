//! NVML's initialization state and error codes. An `nvmlReturn_t` has the ABI of a `CUresult`, but its own values.

use std::ffi::c_char;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::abi::Out;
use crate::error::{Error, Status, require};

pub const UNINITIALIZED: Error = Error::new(1);
pub const INVALID_ARGUMENT: Error = Error::new(2);
pub const NOT_SUPPORTED: Error = Error::new(3);
pub const NOT_FOUND: Error = Error::new(6);
pub const INSUFFICIENT_SIZE: Error = Error::new(7);
pub const TIMEOUT: Error = Error::new(10);
pub const GPU_IS_LOST: Error = Error::new(15);
pub const IN_USE: Error = Error::new(19);
pub const INSUFFICIENT_RESOURCES: Error = Error::new(23);
pub const VERSION_MISMATCH: Error = Error::new(25);
pub const UNKNOWN: Error = Error::new(999);

static INIT_COUNT: AtomicUsize = AtomicUsize::new(0);

pub fn check_initialized() -> Status {
    require(INIT_COUNT.load(SeqCst) > 0, UNINITIALIZED)
}

pub fn write_output<T: Copy>(out: Out<T>, value: T) -> Status {
    check_initialized().and_then(|()| out.set(value).or(Err(INVALID_ARGUMENT)))
}

pub fn write_string(out: Out<u8>, capacity: u32, text: &str) -> Status {
    check_initialized().and(require(text.len() < capacity as usize, INSUFFICIENT_SIZE))?;
    out.set_string(text, capacity as usize).or(Err(INVALID_ARGUMENT))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> Status {
    increment_init_count()
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInitWithFlags(_flags: u32) -> Status {
    increment_init_count()
}

fn increment_init_count() -> Status {
    INIT_COUNT.fetch_add(1, SeqCst);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> Status {
    INIT_COUNT.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)).map(drop).or(Err(UNINITIALIZED))
}
#[unsafe(no_mangle)]
pub extern "C" fn nvmlErrorString(status: Status) -> *const c_char {
    let text = match status {
        Ok(()) => c"Success",
        Err(UNINITIALIZED) => c"Uninitialized",
        Err(INVALID_ARGUMENT) => c"Invalid Argument",
        Err(NOT_SUPPORTED) => c"Not Supported",
        Err(NOT_FOUND) => c"Not Found",
        Err(INSUFFICIENT_SIZE) => c"Insufficient Size",
        Err(VERSION_MISMATCH) => c"Argument Version Mismatch",
        Err(_) => c"Unknown Error",
    };
    text.as_ptr()
}
